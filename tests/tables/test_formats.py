"""JSON Lines, Feather, ORC and pandas' sparse columns."""

import datetime
import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from scalerfm import RFMRegressor
from scalerfm._outputs import write_tables
from scalerfm._runtime import Workspace
from scalerfm._tables import Kind, copies, open_source

TABLE = pa.table({"a": [1.5, None, 3.0], "town": ["Zürich", "Bern", "Bâle"]})


def read(data):
    with Workspace() as workspace:
        source = open_source(data, workspace)
        blocks = source.expecting(Kind.ANY, source.names).read(source.names, workspace.runner)
        return pa.concat_tables(table for _, table in blocks).to_pydict()


@pytest.mark.parametrize(
    "name", ["a.JSONL", "a.jsonl.zst", "a.csv.lz4", "a.tab", "a.feather", "a.orc", "a.PQ"]
)
def test_what_is_written_can_be_read(name, tmp_path):
    write_tables([TABLE[:1], TABLE[1:]], tmp_path / name, False, [])
    assert read(tmp_path / name) == TABLE.to_pydict()


def test_later_lines_of_json_may_widen_and_add_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_JSON_CHARACTERS", 1)
    lines = [
        '{"n": 1, "note": null, "at": "2024-01-01T12:00:00+02:00", "code": "2024-01-01"}',
        "",
        '{"n": 2.5, "note": "é", "at": "2024-01-01T09:00:00.5Z", "code": "x", "list": [1.0]}',
    ]
    (path := tmp_path / "part.json.gz").write_bytes(
        gzip.compress("\r\n".join(lines).encode("utf-16"))
    )
    with pytest.raises(ValueError, match="would destroy the input"), Workspace() as workspace:
        write_tables([TABLE], path, True, open_source(path, workspace).files)
    assert read(path) == {
        "n": [1, 2.5],
        "note": [None, "é"],
        "at": [
            datetime.datetime(2024, 1, 1, 10, tzinfo=datetime.UTC),
            datetime.datetime(2024, 1, 1, 9, 0, 0, 500_000, tzinfo=datetime.UTC),
        ],
        "code": ["2024-01-01", "x"],
        "list": [None, [1.0]],
    }


def test_partition_folders_an_index_and_arrows_streams(tmp_path):
    ds.write_dataset(
        TABLE,
        tmp_path / "parts",
        format="feather",
        partitioning=["town"],
        partitioning_flavor="hive",
    )
    assert read(tmp_path / "parts") == TABLE.take([2, 1, 0]).to_pydict()
    indexed = pa.table(TABLE.to_pandas().set_index("town"))
    with pa.ipc.new_stream(str(tmp_path / "a.arrow"), indexed.schema) as writer:
        writer.write_table(indexed)
    assert read(tmp_path / "a.arrow") == TABLE.select(["a"]).to_pydict()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"a": 1}]', "cannot be read as JSON Lines, with one object a line"),
        ("a.jsonl", '{"a": 1}\n{"a": ', "cannot be read as JSON Lines"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.feather", "a,b\n1,2\n", "cannot be read as Feather"),
    ],
)
def test_a_damaged_file_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        read(tmp_path / name)


def test_files_of_two_formats_are_named(tmp_path):
    for name in "a.csv", "b.jsonl":
        write_tables([TABLE], tmp_path / name, False, [])
    with pytest.raises(ValueError, match=r"a\.csv and .*b\.jsonl are of different formats"):
        read(tmp_path)


def test_sparse_columns_give_the_dense_frames_model():
    rng = np.random.default_rng(0)
    x = np.where(rng.random(60) < 0.3, np.nan, rng.normal(size=60))
    dense = pd.DataFrame({"x": x, "n": rng.poisson(0.5, 60), "flag": x > 0, "y": rng.random(60)})
    dense["town"] = rng.choice(["Bern", "Chur"], 60).astype(object)
    fills = {"x": np.nan, "n": 0, "flag": False, "y": 0.0, "town": "Bern"}
    sparse = pd.DataFrame(
        {
            name: pd.arrays.SparseArray(dense[name].to_numpy(), fill_value=fills[name])
            for name in dense
        }
    )
    model = RFMRegressor(n_rounds=1, random_state=0)
    expected = model.fit(dense, "y").predict(dense)
    for data, y in (sparse, "y"), (sparse.drop(columns="y"), sparse.y):
        np.testing.assert_array_equal(model.fit(data, y).predict(sparse), expected)
