"""Parquet as people have it."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from scalerfm import RFMGPRegressor
from scalerfm._runtime import Workspace
from scalerfm._tables import open_source
from scalerfm_solvers._shards import BLOCK_ROWS, Runner
from synthetic import LIGHT, PLAIN, covered


def read(data, columns=None):
    with Workspace() as workspace:
        source = open_source(data, workspace)
        return pa.concat_tables(
            table for _, table in source.read(columns or source.names, Runner())
        ).to_pydict()


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def test_globs_and_lists_keep_their_partitions_and_skip_side_files(tmp_path):
    root = tmp_path / "run=7"
    paths = [
        write(root / f"year={year}" / "part.parquet", a=[year - 2_000])
        for year in (2023, 2024, 2025)
    ]
    write(root / "_temporary" / "0" / "part.parquet", a=[-1])
    for name in "_SUCCESS", "year=2023/.part.parquet.crc":
        (root / name).write_text("not Parquet")
    assert (
        read(root)
        == read(f"{root}/*/*")
        == read(f"{root}/**/*.parquet")
        == {"a": [23, 24, 25], "year": [2023, 2024, 2025]}
    )
    assert read([paths[2], str(paths[0])], ["a", "year"]) == {"a": [25, 23], "year": [2025, 2023]}
    assert read(paths[0]) == {"a": [23]}
    with pytest.raises(FileNotFoundError, match=r"\*\.pq does not exist"):
        read(f"{root}/*.pq")


@pytest.mark.filterwarnings("ignore:.*seldom or never seen")
def test_a_new_partition_value_is_ordinary(train, test, tmp_path):
    train[:400].to_parquet(tmp_path / "train", partition_cols=["vehicle"])
    test[:50].assign(vehicle="tram").to_parquet(tmp_path / "new", partition_cols=["vehicle"])
    model = RFMGPRegressor(**PLAIN).fit(tmp_path / "train", "minutes")
    assert "vehicle=bike" in model.encoded_feature_names_
    np.testing.assert_array_equal(
        model.predict(tmp_path / "new"), model.predict(test[:50].assign(vehicle="tram"))
    )


def test_types_that_drift_are_widened_and_empty_files_have_no_say(tmp_path):
    write(tmp_path / "0.parquet", n=pa.array([], pa.string()))
    write(
        tmp_path / "1.parquet",
        n=[1],
        word=pa.array(["a"]).dictionary_encode(),
        price=[decimal.Decimal("1.5")],
    )
    write(
        tmp_path / "2.parquet",
        word=pa.array(["b"], pa.large_string()),
        n=[2.5],
        price=[decimal.Decimal("22.25")],
    )
    (tmp_path / "3.parquet").touch()
    with pytest.warns(
        UserWarning, match=r"Skipped 1 of 4 files that have no bytes, such as .*3\.parquet"
    ):
        assert read(tmp_path) == {"n": [1, 2.5], "word": ["a", "b"], "price": [1.5, 22.25]}
    write(tmp_path / "3.parquet", n=["three"])
    with pytest.raises(ValueError, match="disagree on a column's type"):
        read(tmp_path)


def test_sparks_times_do_not_overflow(tmp_path):
    times = [datetime.datetime(1, 1, 1), datetime.datetime(9999, 12, 31)]
    pq.write_table(
        pa.table({"t": times}), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True
    )
    assert read(tmp_path) == {"t": times}


@pytest.mark.parametrize("place", [0, 1])
def test_a_corrupt_file_is_named(place, tmp_path):
    paths = [write(tmp_path / f"{number}.parquet", a=np.arange(999)) for number in range(2)]
    paths[place].write_bytes(paths[place].read_bytes()[:-50])
    with pytest.raises(ValueError, match=rf"{place}\.parquet cannot be read as Parquet"):
        read(tmp_path)


def test_columns_and_filters_are_pushed_down(tmp_path):
    """What is not needed is destroyed, so reading it would fail."""
    n, path = 3 * BLOCK_ROWS, tmp_path / "a.parquet"
    pq.write_table(
        pa.table({"a": np.arange(n), "b": np.arange(n), "c": np.arange(n)}),
        path,
        row_group_size=BLOCK_ROWS,
    )
    metadata, content = pq.read_metadata(path), bytearray(path.read_bytes())
    for group, column in (0, 0), (0, 1), (1, 2), (2, 2):
        start = metadata.row_group(group).column(column).data_page_offset
        content[start : start + 99] = bytes(99)
    path.write_bytes(content)
    assert read(ds.dataset(path).filter(ds.field("a") > 70_000), ["b"]) == {
        "b": list(range(70_001, n))
    }
    with pytest.raises(ValueError, match="cannot be read"):
        read(path, ["b"])


def test_rows_sorted_by_their_target_fit_as_well(big, big_model, test):
    model = RFMGPRegressor(**LIGHT).fit(big.sort_values("minutes"), "minutes")
    assert model.evaluate(test).rmse < 1.03 * big_model.evaluate(test).rmse
    assert covered(model.predict_interval(test), test.minutes).mean() == pytest.approx(
        0.95, abs=0.02
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_s3(tmp_path, monkeypatch):
    import s3fs
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
            monkeypatch.setenv(name, "test")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        (s3 := s3fs.S3FileSystem()).mkdir("bucket")
        for year in 2023, 2024:
            s3.put(
                write(tmp_path / "part.parquet", a=[year - 2_000]),
                f"bucket/trips/year={year}/part.parquet",
            )
        assert (
            read("s3://bucket/trips")
            == read("s3://bucket/trips/*/*.parquet")
            == {"a": [23, 24], "year": [2023, 2024]}
        )
        with pytest.raises(FileNotFoundError, match="s3://bucket/absent does not exist"):
            read("s3://bucket/absent")
    finally:
        server.stop()


def test_nanoseconds_in_one_file_do_not_wrap_anothers_dates(tmp_path):
    times = [datetime.datetime(2024, 1, 1), datetime.datetime(9999, 12, 31)]
    write(tmp_path / "0.parquet", t=pa.array(times[:1], pa.timestamp("ns")))
    write(tmp_path / "1.parquet", t=times[1:])
    assert read(tmp_path) == {"t": times}


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_partition_keys_have_their_real_types(suffix, tmp_path):
    folders = [
        "day=2024-03-14/ok=true/rate=0.5/zip=01234",
        "day=2024-04-01/ok=false/rate=2/zip=99501",
    ]
    for folder, town in zip(folders, ["New%20York", "__HIVE_DEFAULT_PARTITION__"], strict=True):
        path = write(tmp_path / folder / f"town={town}" / f"part.{suffix}", a=[1])
        if suffix == "csv":
            path.write_text("a\n1\n")
    assert read(tmp_path) == {
        "a": [1, 1],
        "day": [datetime.datetime(2024, 3, 14), datetime.datetime(2024, 4, 1)],
        "ok": [True, False],
        "rate": [0.5, 2],
        "zip": ["01234", "99501"],
        "town": ["New York", None],
    }
