"""Rows on disk, plans, checkpoints, and what a failure leaves behind."""

import errno
import gc
import signal

import numpy as np
import pytest

from isolation import exit_code_of
from scalerfm import RFMGPRegressor, load
from scalerfm._cli import main
from scalerfm._runtime import LIBRARY_BYTES, budget
from synthetic import LIGHT, PLAIN, WITH_TREES

TIGHT = {"memory_limit": "400MB"}  # less than the libraries take, so that everything goes to disk
over_the_limit = pytest.mark.filterwarnings("ignore:The fit will keep what it can on disk")


def files(folder):
    return [path.name for path in folder.rglob("*") if path.is_file()]


def test_a_fit_on_disk_is_the_fit_in_memory(big, big_model, test, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with pytest.warns(UserWarning, match="above memory_limit='400MB'"):
        model = RFMGPRegressor(**LIGHT, **TIGHT, scratch_dir=scratch).fit(big, "minutes")
    expected = big_model.predict_interval(test)
    np.testing.assert_array_equal(model.predict_interval(test), expected)
    assert files(scratch) == ["index"]
    indexed = len(model._head.posterior.neighbours)
    assert indexed == len(big) - model.n_calibration_rows_

    model.save(tmp_path / "model")
    assert len(model.update(test)._head.posterior.neighbours) == indexed + len(test)
    del model
    gc.collect()
    assert list(scratch.iterdir()) == []
    for limit, on_disk in (None, True), ("20GB", False):
        loaded = load(tmp_path / "model", memory_limit=limit)
        assert (loaded._head.posterior.index_file is not None) == on_disk
        np.testing.assert_array_equal(loaded.predict_interval(test), expected)


@over_the_limit
@pytest.mark.parametrize("failure", [ValueError("no"), KeyboardInterrupt()])
def test_a_failure_removes_the_scratch_files(failure, big, tmp_path, monkeypatch):
    def fail(*_):
        assert files(tmp_path)
        raise failure

    monkeypatch.setattr("scalerfm._heads.base.learn_metric", fail)
    with pytest.raises(type(failure)):
        RFMGPRegressor(**LIGHT, **TIGHT, scratch_dir=tmp_path).fit(big, "minutes")
    assert list(tmp_path.iterdir()) == []


@over_the_limit
def test_a_disk_that_fills_up_is_named(big, tmp_path):
    """A limit on the size of files makes real writes fail."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, before[1]))
    try:
        with pytest.raises(
            OSError, match=f"Cannot write scratch files in {tmp_path}.*`scratch_dir`"
        ) as caught:
            RFMGPRegressor(**LIGHT, **TIGHT, scratch_dir=tmp_path).fit(big, "minutes")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.errno == errno.EFBIG
    assert list(tmp_path.iterdir()) == []


def test_the_budget_respects_a_container(tmp_path, monkeypatch):
    for name in "memory.max", "memory/memory.limit_in_bytes":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("1000\n")
    monkeypatch.setattr("scalerfm._runtime.memory._CGROUPS", tmp_path)
    assert budget("100GB") == budget(None) == LIBRARY_BYTES


def test_a_dry_run_prints_the_plan_and_writes_nothing(big, tmp_path, capsys):
    big.to_parquet(tmp_path / "big.parquet")
    assert (
        main(f"fit {tmp_path}/big.parquet --target minutes --dry-run --memory-limit 400MB".split())
        == 0
    )
    plan = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(plan) == [
        "rows",
        "coordinates",
        "solver",
        "posterior",
        "passes",
        "memory",
        "disk",
        "time",
    ]
    assert (plan["rows"], plan["solver"], plan["posterior"]) == (
        f"{len(big):,}",
        "nystrom",
        "vecchia",
    )
    assert plan["disk"] != "none"
    assert files(tmp_path) == ["big.parquet"]
    default, lifted = (
        RFMGPRegressor(max_round_rows=cap).plan(big, "minutes") for cap in (20_000, None)
    )
    assert not default.on_disk
    assert lifted.passes > default.passes
    assert lifted.seconds > default.seconds


KILLED_FIT = f"""
import os, signal, scalerfm._metric.refinement
scalerfm._metric.refinement._Pool.train = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
model = scalerfm.RFMGPRegressor(**{WITH_TREES}, checkpoint_dir=saved)
model.fit(data, "minutes")
"""


def test_a_killed_fit_resumes_from_its_last_stage(model, train, test, tmp_path, monkeypatch):
    train.to_parquet(data := tmp_path / "train.parquet", row_group_size=700)
    paths = {"data": data, "saved": tmp_path / "saved"}
    assert exit_code_of(exec, KILLED_FIT, paths) == -signal.SIGKILL

    def run_again(*_, **__):
        pytest.fail("A stage that had finished ran again.")

    for finished in (
        "scalerfm._metric.rounds.fit_ridge",
        "scalerfm._heads.regression.head.fit_posterior",
    ):
        monkeypatch.setattr(finished, run_again)
        resumed = RFMGPRegressor(**WITH_TREES, checkpoint_dir=tmp_path / "saved").fit(
            train, "minutes"
        )
        np.testing.assert_array_equal(resumed.predict_interval(test), model.predict_interval(test))


@pytest.mark.filterwarnings("ignore:.*seldom or never seen")  # a rare zone, under some seeds
def test_a_checkpoint_from_other_data_or_settings_is_refused(train, tmp_path):
    table = train[:300]
    options = PLAIN | {"random_state": None, "checkpoint_dir": tmp_path / "saved"}
    first, again = (
        RFMGPRegressor(**options, n_jobs=jobs).fit(table, "minutes") for jobs in (None, 1)
    )
    np.testing.assert_array_equal(first.predict(table), again.predict(table))
    edited = table.assign(zone=table.zone.where(table.index != 7, "z99"))
    with pytest.raises(ValueError, match="made with different data"):
        RFMGPRegressor(**options).fit(edited, "minutes")
    with pytest.raises(ValueError, match="made with different kernel"):
        RFMGPRegressor(**options, kernel="rbf").fit(table, "minutes")
    with pytest.raises(FileExistsError, match="holds other files"):
        RFMGPRegressor(**options | {"checkpoint_dir": tmp_path}).fit(table, "minutes")
