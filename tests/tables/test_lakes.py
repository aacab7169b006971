"""Delta and Iceberg tables are their current rows, and not all the files in their folders."""

import datetime
import json
import pickle
import struct
import sys
import zlib

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import s3fs
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.table import DataScan
from pyiceberg.types import DoubleType

from scalerfm import RFMRegressor
from scalerfm._runtime import Workspace
from scalerfm._tables import open_source
from scalerfm_solvers._shards import Runner
from servers import SECRET, s3_process

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")


def rows(first, count):
    rng = np.random.default_rng(first)
    x = rng.normal(size=count)
    days = [datetime.date(2024, 1, day) for day in rng.integers(1, 3, count)]
    columns = {"id": np.arange(first, first + count), "x": x, "day": days}
    return pa.table(columns | {"zone": rng.choice(["a b", "c/d"], count), "y": np.sin(x) + first})


CURRENT = pa.concat_tables([rows(100, 100), rows(200, 50)]).filter(pc.field("x") < 1)


def delta(location, **options):
    write_deltalake(location, rows(0, 100), partition_by=["zone", "day"], **options)
    write_deltalake(location, rows(100, 100), mode="overwrite", **options)
    write_deltalake(location, rows(200, 50), mode="append", **options)
    (table := DeltaTable(location, **options)).delete("x >= 1")
    return table


def iceberg(location, **properties):
    catalog = SqlCatalog("tests", uri="sqlite:///:memory:", **properties)
    catalog.create_namespace("city")
    table = catalog.create_table("city.trips", rows(0, 1).schema, location=str(location))
    table.update_spec().add_identity("zone").add_identity("day").commit()
    table.append(rows(0, 100))
    table.overwrite(rows(100, 100))
    table.append(rows(200, 50))
    table.delete("x >= 1")
    return table


def whole(source):
    """By way of a pickle, as a worker reads it."""
    blocks = pickle.loads(cloudpickle.dumps(source.read(source.names, Runner())))
    return pa.concat_tables(table for _, table in blocks)


def read(data, options=None):
    return whole(open_source(data, Workspace(storage_options=options)))


def assert_rows(actual, expected):
    assert actual.sort_by("id").to_pydict() == expected.sort_by("id").to_pydict()


@pytest.mark.parametrize("make", [delta, iceberg])
def test_a_lake_gives_the_model_of_its_current_rows(make, tmp_path):
    table = make(tmp_path)
    frame = table.to_pandas() if make is delta else table.scan().to_pandas()
    model = RFMRegressor(n_rounds=1, random_state=0, features=["x", "zone", "day"])
    expected = model.fit(frame, "y").predict(frame)
    for data in tmp_path, f"{tmp_path}/", table:
        assert_rows(read(data), CURRENT)
        np.testing.assert_array_equal(model.fit(data, "y").predict(frame), expected)


@pytest.mark.parametrize("make", [delta, iceberg])
def test_a_commit_during_a_call_is_not_seen(make, tmp_path):
    table = make(tmp_path)
    source = open_source(tmp_path, Workspace())
    table.delete("id < 220")
    assert_rows(whole(source), CURRENT)
    assert_rows(read(tmp_path), CURRENT.filter(pc.field("id") >= 220))


def test_an_earlier_version_can_be_named(tmp_path):
    delta(tmp_path / "delta")
    assert_rows(read(DeltaTable(tmp_path / "delta", version=0)), rows(0, 100))
    table = iceberg(tmp_path / "iceberg")
    before = table.metadata_location
    table.delete("id < 220")
    assert_rows(read(before), CURRENT)


@pytest.mark.parametrize(("make", "extra"), [(delta, "delta"), (iceberg, "iceberg")])
def test_a_lake_is_never_read_as_plain_parquet(make, extra, tmp_path, monkeypatch):
    make(root := tmp_path / "trips")
    partition = next(root.rglob("zone=*"))
    for data in tmp_path, partition, f"{root}/**/*.parquet", [root, root]:
        with pytest.raises(ValueError, match=f"trips is a {extra.title()} table"):
            read(data)
    monkeypatch.setitem(sys.modules, "deltalake" if make is delta else "pyiceberg", None)
    with pytest.raises(ImportError, match=f"`{extra}` extra"):
        read(root)


def test_iceberg_columns_are_known_by_their_ids(tmp_path):
    table = iceberg(tmp_path)
    table.update_schema().rename_column("x", "km").delete_column("y").commit()
    table.update_schema().add_column("y", DoubleType()).commit()
    expected = CURRENT.rename_columns({"x": "km"}).set_column(4, "y", pa.nulls(len(CURRENT)))
    assert_rows(read(tmp_path), expected)


def test_icebergs_delete_files_are_applied_or_refused(tmp_path, monkeypatch):
    """pyiceberg cannot commit one, so it joins the plan as another engine's would."""
    table = iceberg(tmp_path)
    tasks = list(table.scan().plan_files())
    path = tasks[0].file.file_path
    pq.write_table(pa.table({"file_path": [path] * 2, "pos": [0, 3]}), tmp_path / "deletes.parquet")
    monkeypatch.setattr(DataScan, "plan_files", lambda _: tasks)

    def delete_file(content):
        where = str(tmp_path / "deletes.parquet")
        return DataFile.from_args(content=content, file_path=where, file_format=FileFormat.PARQUET)

    tasks[0].delete_files = {delete_file(DataFileContent.POSITION_DELETES)}
    gone = pq.ParquetFile(path).read()["id"].take([0, 3])
    assert_rows(read(table), CURRENT.filter(~pc.field("id").isin(gone)))
    tasks[0].delete_files = {delete_file(DataFileContent.EQUALITY_DELETES)}
    with pytest.raises(ValueError, match="equality deletes"):
        read(table)


def test_deltas_deletion_vectors_and_mapped_columns(tmp_path):
    """deltalake writes neither, so the log is written here, by Delta's protocol."""
    deleted = [0, 7, 29, 30, *range(60, 90), 99]  # a whole row group among them
    stored = pa.table({"col-1": np.arange(100), "col-2": np.arange(100) / 2})
    pq.write_table(stored, file := tmp_path / "part.parquet", row_group_size=30)
    roaring = struct.pack(f"<IIHHI{len(deleted)}H", 12346, 1, 0, len(deleted) - 1, 16, *deleted)
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + roaring
    framed = struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (vector := tmp_path / "vector.bin").write_bytes(b"\1" + framed)

    def field(number, name, kind):
        mapping = {"id": number, "physicalName": f"col-{number}"}
        metadata = {f"delta.columnMapping.{key}": value for key, value in mapping.items()}
        return {"name": name, "type": kind, "nullable": True, "metadata": metadata}

    schema = {"type": "struct", "fields": [field(1, "id", "long"), field(2, "x", "double")]}
    features = ["deletionVectors", "columnMapping"]
    actions = {
        "protocol": {
            "minReaderVersion": 3,
            "minWriterVersion": 7,
            "readerFeatures": features,
            "writerFeatures": features,
        },
        "metaData": {
            "id": "table",
            "format": {"provider": "parquet", "options": {}},
            "schemaString": json.dumps(schema),
            "partitionColumns": [],
            "configuration": {"delta.columnMapping.mode": "name"},
        },
        "add": {
            "path": file.name,
            "partitionValues": {},
            "size": file.stat().st_size,
            "modificationTime": 0,
            "dataChange": True,
            "stats": json.dumps({"numRecords": 100}),
            "deletionVector": {
                "storageType": "p",
                "pathOrInlineDv": vector.as_uri(),
                "offset": 1,
                "sizeInBytes": len(bitmap),
                "cardinality": len(deleted),
            },
        },
    }
    (log := tmp_path / "_delta_log").mkdir()
    lines = (json.dumps({name: action}) for name, action in actions.items())
    (log / f"{0:020}.json").write_text("\n".join(lines))
    kept = np.delete(np.arange(100), deleted)
    assert read(tmp_path).to_pydict() == {"id": kept.tolist(), "x": (kept / 2).tolist()}


def test_lakes_in_an_object_store(monkeypatch):
    with s3_process() as endpoint:
        # Were any options lost, a client would still go nowhere but to this server.
        for name, value in {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setenv("AWS_REGION", "us-east-1")
        options = {"key": "test", "secret": SECRET, "endpoint_url": endpoint}
        s3fs.S3FileSystem(**options).mkdir("lakes")

        keys = {"aws_access_key_id": "test", "aws_secret_access_key": SECRET}
        where = {"aws_endpoint_url": endpoint, "allow_http": "true"}
        tables = {"delta": delta("s3://lakes/delta", storage_options=keys | where)}
        keys = {"s3.access-key-id": "test", "s3.secret-access-key": SECRET}
        where = {"s3.endpoint": endpoint, "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
        tables["iceberg"] = iceberg("s3://lakes/iceberg", **keys | where)
        for name, table in tables.items():
            assert_rows(read(f"s3://lakes/{name}", options), CURRENT)
            assert_rows(read(table), CURRENT)
