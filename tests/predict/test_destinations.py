"""Predictions replace only predictions, a model replaces only a model, and both find out first."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scalerfm import RFMRegressor, load
from scalerfm._outputs import check_output, prediction_columns, write_tables
from scalerfm._outputs.destination import checked_output
from synthetic import trips, wave

RELEASED = Path(__file__).parents[1] / "saved" / "format-1"
OUTPUTS = ["out.parquet", "out.csv", "out.tsv", "out", "out.txt", "OUT.CSV.GZ", "out.tsv.bz2"]
OUTPUTS += ["out.feather", "out.orc"]


@pytest.fixture(scope="module")
def released():
    return load(RELEASED / "exact")


@pytest.fixture(scope="module")
def predictions(released):
    awkward = 'a "b",\tc\nd'
    table = trips(5, seed=0).assign(**{awkward: "=1"})
    kept = ["zone", "start", awkward]
    predictions = released.predict_table(table, quantiles=[0.1, 0.5], keep=kept)
    return predictions.rename_columns(prediction_columns(kept, np.array([1e-5, 0.5])))


@pytest.fixture
def kept(tmp_path):
    """A folder with a model and a checkpoint."""
    shutil.copytree(RELEASED / "exact", tmp_path / "model")
    x, y, *_ = wave(60, seed=0)
    RFMRegressor(n_centres=10, n_rounds=1, checkpoint_dir=tmp_path / "checkpoint").fit(x, y)
    return tmp_path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def no_work():
    pytest.fail("The work began before the destination was checked.")
    yield


def assert_refused(out, message):
    for overwrite in False, True:
        with pytest.raises(FileExistsError, match=message):
            check_output(out, overwrite)
        with pytest.raises(FileExistsError, match=message):
            write_tables(no_work(), out, overwrite, [])


def read(path):
    suffix = next(iter(path.suffixes), "").lower()
    if suffix in (".csv", ".tsv", ".txt"):
        return pd.read_csv(path, sep="\t" if suffix == ".tsv" else ",")
    return {".feather": pd.read_feather, ".orc": pd.read_orc}.get(suffix, pd.read_parquet)(path)


@pytest.mark.parametrize("kind", ["model", "checkpoint"])
def test_predictions_stay_out_of_models_and_checkpoints(kept, kind):
    folder = kept / kind
    array = next(folder.rglob("0.npy"))
    (empty := folder / "empty").mkdir()
    (kept / "folder link").symlink_to(array.parent)
    (kept / "link.parquet").symlink_to(array)
    before = contents(kept)
    inside = [folder, folder / f"{kind}.json", array, array.parent, empty, folder / "new.csv"]
    linked = [kept / "link.parquet", kept / "folder link", kept / "folder link" / "1.npy"]
    for out in inside + linked:
        assert_refused(out, "is a scalerfm (model|checkpoint)")
    assert_refused(kept, "files that are not predictions")
    assert contents(kept) == before


def test_another_programs_model_json_is_no_obstacle(predictions, tmp_path):
    for name in "model.json", "checkpoint.json":
        (tmp_path / name).write_text('{"learner": {}}')
    write_tables([predictions], tmp_path / "out.parquet", False, [])
    assert pq.read_table(tmp_path / "out.parquet").equals(predictions)


def test_predictions_never_replace_other_tables(predictions, tmp_path):
    train = trips(5, seed=0)
    train.to_csv(tmp_path / "train.csv")
    train.to_csv(tmp_path / "train.csv.gz")
    train.to_parquet(tmp_path / "predictions.parquet")
    train.to_feather(tmp_path / "train.feather")
    train.to_json(tmp_path / "train.jsonl", orient="records", lines=True, date_format="iso")
    train.describe().T.to_csv(tmp_path / "summary.csv")  # which has a mean and a std too
    predictions.to_pandas().assign(outcome=1.0).to_parquet(tmp_path / "annotated.parquet")
    (tmp_path / "cut.parquet").write_bytes(b"PAR1 and no more")
    (tmp_path / "one long line").write_bytes(b"\xff" * 200_000)
    before = contents(tmp_path)
    for out in before:
        assert_refused(out, "does not hold predictions")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("intruder", ["table", "folder"])
def test_parts_are_not_told_by_their_names(predictions, intruder, tmp_path):
    pq.write_table(predictions, tmp_path / "part-000000.parquet")
    if intruder == "table":
        trips(5, seed=0).to_parquet(tmp_path / "part-000001.parquet")
    else:
        shutil.copytree(RELEASED / "exact", tmp_path / "part-000001.parquet")
    assert_refused(tmp_path, "files that are not predictions")


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_a_special_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe.csv")
    assert_refused(tmp_path / "pipe.csv", "does not hold predictions")


def test_a_mount_point_is_refused_before_its_rename_would_fail(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path == tmp_path)
    with pytest.raises(ValueError, match="is a mount point"):
        check_output(tmp_path, True)
    assert checked_output(tmp_path / "out", True, (), None) == tmp_path / "out"


def test_the_input_is_known_without_opening_it(predictions, tmp_path):
    pq.write_table(predictions, source := tmp_path / "in.parquet")
    for data in source, str(source), [source]:
        with pytest.raises(ValueError, match="would destroy the input"):
            check_output(source, True, data)
    for data in predictions, np.eye(2), [[1.0, 2.0]], tmp_path / "absent":
        assert checked_output(source, True, data, None) == source


def test_what_arrives_during_the_work_is_not_replaced(predictions, tmp_path):
    def work():
        yield predictions
        trips(5, seed=0).to_csv(tmp_path / "out.csv")

    with pytest.raises(FileExistsError, match="does not hold predictions"):
        write_tables(work(), tmp_path / "out.csv", True, [])
    assert "minutes" in read(tmp_path / "out.csv")
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("name", OUTPUTS)
def test_predictions_replace_predictions_even_of_no_rows(predictions, name, tmp_path):
    out = tmp_path / name
    no_chunks = pa.Table.from_batches([], predictions.schema)
    write_tables([predictions], out, False, [])
    for table in predictions.slice(0, 0), no_chunks, predictions:
        with pytest.raises(FileExistsError, match="overwrite=True"):
            check_output(out, False)
        write_tables([table], out, True, [])
        assert list(read(out)) == predictions.column_names
        assert len(read(out)) == len(table)


@pytest.mark.parametrize("name", ["out.jsonl", "out.ndjson.gz"])
def test_json_lines_are_valid_json_and_keep_text_as_it_is(predictions, name, tmp_path):
    out = tmp_path / name
    unbounded = predictions.set_column(0, "zone", [[np.inf, np.nan, None, 1.5, 2]])
    for table in predictions[:0], predictions, unbounded:
        write_tables([table[:2], table[2:]], out, True, [])
    with pa.input_stream(out) as stream:
        records = [json.loads(line) for line in stream.read().splitlines()]
    assert [record["zone"] for record in records] == [None, None, None, 1.5, 2]
    assert [record["mean"] for record in records] == predictions["mean"].to_pylist()
    assert records[0]["start"] == predictions["start"][0].as_py().isoformat()
    assert records[0][predictions.column_names[2]] == "=1"


@pytest.mark.parametrize("name", ["out.feather", "out.orc"])
def test_blocks_may_have_their_own_categories(name, tmp_path):
    blocks = [pa.table({"zone": pa.array([zone]).dictionary_encode()}) for zone in "ab"]
    write_tables(blocks, tmp_path / name, False, [])
    assert list(read(tmp_path / name).zone) == ["a", "b"]


@pytest.mark.parametrize("name", ["a.xlsx", "a.json", "a.csv.zip", "a.parquet.gz", "a.v2"])
def test_a_format_that_is_not_written_is_refused_before_the_work(name, predictions, tmp_path):
    for out in tmp_path / name, f"memory://predictions/{name}":
        with pytest.raises(ValueError, match=rf"{name}: scalerfm writes no .* files"):
            write_tables(no_work(), out, False, [])
    assert not list(tmp_path.iterdir())
    write_tables([predictions], f"{tmp_path}/{name}/", False, [])
    assert pq.read_table(tmp_path / name).equals(predictions)


def test_predictions_fill_a_file_that_only_reserves_its_name(predictions, tmp_path):
    (out := tmp_path / "out.parquet").touch()
    write_tables([predictions], out, True, [])
    assert pq.read_table(out).equals(predictions)


def test_a_model_replaces_no_part_of_another_or_of_a_checkpoint(released, kept):
    arrays = next(kept.glob("model/arrays-*"))
    stage = next(kept.glob("checkpoint/*/model.json")).parent
    (kept / "link").symlink_to(arrays)
    before = contents(kept)
    for path in arrays, arrays / "new", kept / "link" / "new", kept / "model" / f"arrays-{0:012}":
        with pytest.raises(ValueError, match="among the arrays of another model"):
            released.save(path)
    for path in kept / "checkpoint", stage, kept / "model" / "model.json":
        with pytest.raises(FileExistsError, match="is not a scalerfm model"):
            released.save(path)
    assert contents(kept) == before


def test_a_save_leaves_what_else_the_user_keeps_in_the_folder(released, tmp_path):
    released.save(tmp_path)
    (tmp_path / "README").write_text("mine")
    load(RELEASED / "point").save(tmp_path / "baseline")
    released.save(tmp_path)
    assert (tmp_path / "README").read_text() == "mine"
    assert isinstance(load(tmp_path / "baseline"), RFMRegressor)
