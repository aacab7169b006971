"""Delta and Iceberg tables are their current rows, and not all the files in their folders."""

import datetime
import gzip
import json
import pickle
import struct
import sys
import zlib
from urllib.parse import quote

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
    for data in (
        tmp_path,
        partition,
        f"{root}/**/*.parquet",
        f"{tmp_path}/**/*.parquet",
        [root, root],
    ):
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


def delta_log(root, columns, adds, mode="none", partitions=()):
    """deltalake writes neither deletion vectors nor mapped columns, so this follows Delta's protocol."""

    def field(number, name, kind):
        mapping = {"id": number, "physicalName": f"col-{number}"} if mode != "none" else {}
        metadata = {f"delta.columnMapping.{key}": value for key, value in mapping.items()}
        return {"name": name, "type": kind, "nullable": True, "metadata": metadata}

    fields = [field(number, *column) for number, column in enumerate(columns.items(), 1)]
    features = ["deletionVectors", "columnMapping"]
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= {"readerFeatures": features, "writerFeatures": features}
    table = {
        "id": "table",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": list(partitions),
        "configuration": {"delta.columnMapping.mode": mode},
    }
    actions = [{"protocol": protocol}, {"metaData": table}, *({"add": add} for add in adds)]
    (log := root / "_delta_log").mkdir(parents=True)
    (log / f"{0:020}.json").write_text("\n".join(map(json.dumps, actions)))


def added(file, table, path=None, deleted=(), **partition):
    """Write a data file, and give its entry in the log."""
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, file, row_group_size=30)
    add = {"path": path or file.name, "partitionValues": partition, "size": file.stat().st_size}
    add |= {"modificationTime": 0, "dataChange": True}
    add["stats"] = json.dumps({"numRecords": len(table)})
    if deleted:
        roaring = struct.pack(f"<IIHHI{len(deleted)}H", 12346, 1, 0, len(deleted) - 1, 16, *deleted)
        bitmap = struct.pack("<IQI", 1681511377, 1, 0) + roaring
        framed = struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
        (vector := file.parent.parent / f"vector-{deleted[0]}.bin").write_bytes(b"\1" + framed)
        add["deletionVector"] = {
            "storageType": "p",
            "pathOrInlineDv": vector.as_uri(),
            "offset": 1,
            "sizeInBytes": len(bitmap),
            "cardinality": len(deleted),
        }
    return add


def with_ids(**columns):
    """Each is a field ID and the values."""
    fields = [
        pa.field(name, pa.int64(), metadata={"PARQUET:field_id": str(number)})
        for name, (number, _) in columns.items()
    ]
    return pa.table([values for _, values in columns.values()], schema=pa.schema(fields))


def test_deltas_deletion_vectors_and_mapped_columns(tmp_path):
    deleted = [0, 7, 29, 30, *range(60, 90), 99]  # a whole row group among them
    stored = pa.table({"col-1": np.arange(100), "col-2": np.arange(100) / 2})
    add = added(tmp_path / "t" / "part.parquet", stored, deleted=deleted)
    delta_log(tmp_path / "t", {"id": "long", "x": "double"}, [add], "name")
    kept = np.delete(np.arange(100), deleted)
    assert read(tmp_path / "t").to_pydict() == {"id": kept.tolist(), "x": (kept / 2).tolist()}


def test_deltas_columns_go_by_field_id_in_that_mode(tmp_path):
    swapped = with_ids(**{"col-1": (2, [10]), "col-2": (1, [1])})
    older = with_ids(id=(1, [2]), x=(9, [99]))  # whose x has since been dropped
    adds = [added(tmp_path / "t/a.parquet", swapped), added(tmp_path / "t/b.parquet", older)]
    delta_log(tmp_path / "t", {"id": "long", "x": "long"}, adds, "id")
    assert_rows(read(tmp_path / "t"), pa.table({"id": [1, 2], "x": [10, None]}))
    pq.write_table(pa.table({"col-1": [1], "col-2": [2]}), tmp_path / "t/a.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet has no field IDs"):
        read(tmp_path / "t")


@pytest.mark.parametrize(
    "reference",
    [
        lambda file: quote(f"{file.parent.name}/{file.name}", "/=+"),
        lambda file: quote(f"../{file.parent.parent.name}/./{file.parent.name}/{file.name}"),
        lambda file: quote(str(file)),
        lambda file: file.as_uri(),
        lambda file: file.as_uri().replace("///", "/"),
        lambda file: file.as_uri().replace("///", "//localhost/"),
    ],
    ids=["relative", "dots", "absolute", "URI", "Hadoop's URI", "with a host"],
)
def test_a_deletion_vector_stays_with_its_file_by_any_path(reference, tmp_path):
    root = tmp_path / "my trips.parquet"
    adds = []
    for first, zone, deleted in (0, "a%2Fb c+é", [0]), (10, "b", []), (20, "c", [1, 2]):
        file = root / f"zone={zone}" / "part-0.parquet"
        ids = pa.table({"ID": first + np.arange(3)})
        adds.append(added(file, ids, reference(file), deleted, zone=zone[0]))
    delta_log(root, {"id": "long", "zone": "string"}, adds, partitions=["zone"])
    for data in root, DeltaTable(root):
        assert_rows(read(data), pa.table({"id": [1, 2, 10, 11, 12, 20], "zone": list("aabbbc")}))


@pytest.mark.parametrize("partition", ["", "city=bern", "europe/2024/bern"])
def test_a_hudi_table_is_refused_from_above_and_from_within(partition, tmp_path):
    (folder := tmp_path / "trips" / partition).mkdir(parents=True)
    (log := tmp_path / "trips" / ".hoodie").mkdir()
    (log / "hoodie.properties").write_text("hoodie.table.name=trips")
    pq.write_table(CURRENT, file := folder / "group_0-1-1_20240101000000000.parquet")
    globs = f"{folder}/*.parquet", f"{tmp_path}/**/*.parquet"
    for data in tmp_path / "trips", tmp_path, folder, *globs, [folder, folder]:
        with pytest.raises(ValueError, match="trips is a Hudi table"):
            read(data)
    assert_rows(read(file), CURRENT)


def small_iceberg(folder, commits, **properties):
    """Its only row is the number of its commits. Gives its metadata files too, in order."""
    catalog = SqlCatalog("tests", uri="sqlite:///:memory:")
    catalog.create_namespace("city")
    schema = pa.schema({"id": pa.int64()})
    table = catalog.create_table("city.trips", schema, str(folder), properties=properties)
    table.append(pa.table({"id": [1]}))
    for commit in range(1, commits):
        table.overwrite(pa.table({"id": [commit + 1]}))
    return table, sorted(folder.glob("metadata/*.metadata.json"))


@pytest.mark.parametrize(("old", "new"), [(4, 1), (1, 4), (2, 2)])
def test_an_iceberg_folder_that_held_another_table_is_refused(old, new, tmp_path):
    pruned = {"write.metadata.previous-versions-max": "1"}
    pruned["write.metadata.delete-after-commit.enabled"] = "true"
    small_iceberg(tmp_path, old, **pruned)
    table, _ = small_iceberg(tmp_path, new, **pruned)
    with pytest.raises(ValueError, match=r"holds several Iceberg tables.*from its catalog"):
        read(tmp_path)
    for data in table, table.metadata_location:
        assert read(data)["id"].to_pylist() == [new]


def test_a_stale_or_damaged_hint_gives_icebergs_latest_snapshot(tmp_path):
    _, files = small_iceberg(tmp_path, 3)
    hint = tmp_path / "metadata" / "version-hint.text"
    for text in "1", files[1].name, files[1].name.partition(".")[0], "":
        hint.write_text(text)
        assert read(tmp_path)["id"].to_pylist() == [3]
    for number, file in enumerate(files, 1):  # as Hadoop names them, with either suffix for gzip
        suffix = ".metadata.json.gz" if number % 2 == 0 else ".gz.metadata.json"
        file.with_name(f"v{number}{suffix}").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    hint.write_text("2\n")
    assert read(tmp_path)["id"].to_pylist() == [3]
    hint.write_text("9")
    with pytest.raises(ValueError, match="does not show which Iceberg metadata is current"):
        read(tmp_path)


def test_icebergs_lineage_outranks_its_numbers(tmp_path):
    _, files = small_iceberg(tmp_path, 2)
    # A table that has moved from Hadoop's names to a catalog's counts from 0 again.
    files[-1].write_text(files[-1].read_text().replace(files[1].name, "v70.metadata.json"))
    files[1].rename(files[1].with_name("v70.metadata.json"))
    assert read(tmp_path)["id"].to_pylist() == [2]
    files[-1].with_name("00002-failed.metadata.json").write_text(files[-1].read_text())
    with pytest.raises(ValueError, match="does not show which"):
        read(tmp_path)


def test_lakes_in_an_object_store(monkeypatch, tmp_path):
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

        # A shallow clone names files that lie in another store.
        add = added(file := tmp_path / "a.parquet", CURRENT.select(["id"]), "s3a://lakes/a%20b")
        s3fs.S3FileSystem(**options).put(str(file), "lakes/a b")
        delta_log(tmp_path / "clone", {"id": "long"}, [add])
        assert_rows(read(tmp_path / "clone", options), CURRENT.select(["id"]))
        s3fs.S3FileSystem(**options).put(str(tmp_path / "clone"), "lakes/clone", recursive=True)
        assert_rows(read("s3://lakes/clone", {"s3": options}), CURRENT.select(["id"]))
