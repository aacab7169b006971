"""Permissions that outlast an overwrite, pickles without credentials, and a command that is stopped."""

import copy
import multiprocessing.reduction
import os
import pickle
import signal
import stat
import subprocess
import sys
import time

import cloudpickle
import pytest
from joblib.externals.loky import get_reusable_executor
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import GridSearchCV, cross_validate

from scalerfm import RFMRegressor
from scalerfm._cli.signals import Terminated, unwinding_on_signals
from scalerfm._io import staged
from synthetic import trips, wave

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and signals")

SECRET = "hunter2"
CREDENTIALS = {"storage_options": {"secret": SECRET}, "scratch_dir": f"memory://u:{SECRET}@h/tmp"}
POINT = {"n_rounds": 0, "kernel": "laplace", "n_jobs": 1, "random_state": 0}


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_a_file_of_predictions_keeps_its_mode(mode, model, test, tmp_path):
    model.predict_parquet(test[:5], file := tmp_path / "out.csv")
    file.chmod(mode)
    os.utime(file, (0, 0))
    model.predict_parquet(test[:5], file, overwrite=True)
    assert modes(file) == {mode}
    assert file.stat().st_mtime > 0


def test_a_folder_of_predictions_and_its_parts_keep_their_modes(model, test, tmp_path):
    (folder := tmp_path / "out").mkdir(0o750)
    model.predict_parquet(test[:5], folder)
    next(folder.iterdir()).chmod(0o600)
    model.predict_parquet(test[:5], folder, overwrite=True)
    assert (modes(folder), modes(*folder.iterdir())) == ({0o750}, {0o600})


def test_a_private_file_is_private_while_its_successor_is_written(tmp_path):
    (file := tmp_path / "out.csv").touch(0o600)
    with staged(file) as stage:
        stage.touch()
        assert modes(stage.parent) == {0o700}


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root gives files away")
def test_a_file_keeps_its_owners(tmp_path):
    (file := tmp_path / "out.csv").touch(0o640)
    os.chown(file, 1234, 5678)
    with staged(file) as stage:
        stage.touch()
    assert (file.stat().st_uid, file.stat().st_gid, modes(file)) == (1234, 5678, {0o640})


def test_a_group_that_cannot_be_kept_passes_no_rights_to_another(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    (file := tmp_path / "out.csv").touch(0o640)
    monkeypatch.setattr(os, "chown", refuse)
    with staged(file) as stage:
        stage.touch()
    assert modes(file) == {0o600}


def test_a_model_and_its_arrays_keep_their_modes(model, tmp_path):
    model = copy.copy(model)
    model.save(path := tmp_path / "model")
    for entry in path.rglob("*"):
        entry.chmod(0o750 if entry.is_dir() else 0o640)
    (path / "model.json").chmod(0o600)
    model.save(path)
    assert modes(path / "model.json") == {0o600}
    assert (modes(*path.glob("arrays-*")), modes(*path.rglob("*.npy"))) == ({0o750}, {0o640})


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_no_pickle_holds_credentials(dumps):
    x, y, *_ = wave(50, seed=0)
    estimator = RFMRegressor(**POINT, **CREDENTIALS)
    search = clone(GridSearchCV(estimator, {"ridge": [0.1]}, cv=2)).fit(x, y)
    for each in (
        estimator,
        clone(estimator),
        TransformedTargetRegressor(estimator).fit(x, y),
        search,
    ):
        assert SECRET.encode() not in dumps(each)
    assert pickle.loads(dumps(search)).estimator.storage_options is None
    assert pickle.loads(dumps(search)).predict(x).tolist() == search.predict(x).tolist()


def test_copies_and_child_processes_get_the_credentials():
    x, y, *_ = wave(50, seed=0)
    estimator = RFMRegressor(**POINT, **CREDENTIALS)
    try:
        results = cross_validate(estimator, x, y, cv=2, n_jobs=2, return_estimator=True)
    finally:
        get_reusable_executor().shutdown()
    piped = pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(estimator))
    for each in copy.deepcopy(estimator), piped, *results["estimator"]:
        assert {name: getattr(each, name) for name in CREDENTIALS} == CREDENTIALS


def test_a_terminated_command_leaves_no_scratch_files(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    trips(30_000, seed=0).to_csv(tmp_path / "trips.csv", index=False)
    command = "-m scalerfm fit trips.csv --target minutes --out model --scratch-dir scratch"
    with subprocess.Popen([sys.executable, *command.split()], cwd=tmp_path) as child:
        while not list(scratch.rglob("*.parquet")):
            assert child.poll() is None
            time.sleep(0.01)
        child.terminate()
    assert child.returncode == 128 + signal.SIGTERM
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["scratch", "trips.csv"]


def test_a_second_signal_does_not_cut_the_tidying_short():
    tidied = []
    with pytest.raises(Terminated), unwinding_on_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            tidied.append(True)
    assert tidied
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
