"""Updates that overlap, and saves that run out of room."""

import copy
import errno
import os
import pickle
import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from scalerfm import RFMGPRegressor, load
from scalerfm._cli import main
from scalerfm._io import Url
from scalerfm._store.arrays import save_array
from servers import object_store
from synthetic import PLAIN, trips

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")

OVERTAKEN = "Load (it|the model) again and repeat the change"


@pytest.fixture(scope="module")
def small():
    model = RFMGPRegressor(**PLAIN, posterior="vecchia").set_params(n_rounds=0, n_centres=20)
    return model.fit(trips(500, seed=0), "minutes")


@pytest.fixture(scope="module")
def store():
    with pytest.MonkeyPatch.context() as patches, object_store(patches) as store:
        yield store


@pytest.fixture(params=["folder", "memory", "s3"])
def saved(request, small, tmp_path):
    """A model's location, and a function that loads it."""
    options = None
    location = tmp_path / "model"
    if request.param == "memory":
        location = f"memory://{tmp_path.name}/model"
    elif request.param == "s3":
        store = request.getfixturevalue("store")
        location, options = f"{store.url}/{tmp_path.name}", store.options
    copy.copy(small).set_params(storage_options=options).save(location)
    return location, lambda: load(location, storage_options=options)


def observed(model, n_rows):
    return model.observe(trips(n_rows, seed=n_rows))


def before_the_first(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, interrupted)


def test_an_update_that_is_overtaken_is_refused_and_can_be_repeated(saved, monkeypatch):
    location, reload = saved
    first, second = observed(reload(), 30), observed(reload(), 20)
    before_the_first(monkeypatch, np, "save", lambda: first.save(location))
    with pytest.raises(FileExistsError, match=OVERTAKEN):
        second.save(location)
    observed(reload(), 20).save(location)
    assert reload().running_coverage_.rows == 50


def test_of_two_updates_that_finish_together_one_is_refused(saved, monkeypatch):
    location, reload = saved
    first, second = observed(reload(), 30), observed(reload(), 20)

    def fail_to_save():
        with pytest.raises(FileExistsError, match=OVERTAKEN):
            second.save(location)

    last_step = (Path, "replace") if isinstance(location, Path) else (Url, "write_bytes")
    before_the_first(monkeypatch, *last_step, fail_to_save)
    first.save(location)
    assert reload().running_coverage_.rows == 30


def test_a_model_may_follow_its_own_saves_and_a_new_fit_replaces_any(small, tmp_path):
    model = copy.copy(small)
    for n_rows in 10, 20:
        observed(model, n_rows).save(path := tmp_path / "model")
        model.save(tmp_path / "backup")
    assert len(list(path.iterdir())) == 2
    assert os.fsencode(tmp_path) not in pickle.dumps(model)

    observed(load(path), 5).save(path)
    with pytest.raises(FileExistsError, match=OVERTAKEN):
        observed(model, 7).save(path)
    model.fit(trips(100, seed=1), "minutes").save(path)
    assert load(path).running_coverage_ is None


@pytest.mark.parametrize("command", ["observe", "calibrate"])
def test_a_command_that_is_overtaken_fails(command, small, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    copy.copy(small).save("model")
    trips(200, seed=1).to_parquet("new.parquet")
    before_the_first(
        monkeypatch, RFMGPRegressor, "save", lambda: observed(load("model"), 30).save("model")
    )
    assert main([command, "model", "new.parquet", "--out", str(tmp_path / "model")]) == 1
    assert "has been saved over" in capsys.readouterr().err
    assert load("model").running_coverage_.rows == 30


@contextmanager
def files_of_at_most(n_bytes):
    """It stands in for a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", ["old", "new", "out.csv", "out.parquet", "parts"])
def test_a_write_that_runs_out_of_room_names_its_path(name, small, tmp_path):
    model, rows = copy.copy(small), trips(500, seed=1)
    model.save(tmp_path / "old")
    expected = model.predict(rows)
    path = tmp_path / name
    with pytest.raises(OSError, match=f"Cannot write {path}: ") as caught, files_of_at_most(5_000):
        model.save(path) if name in ("old", "new") else model.predict_parquet(rows, path)
    assert caught.value.errno == errno.EFBIG
    assert [entry.name for entry in tmp_path.iterdir()] == ["old"]
    np.testing.assert_array_equal(load(tmp_path / "old").predict(rows), expected)


def test_an_array_whose_last_bytes_do_not_fit_is_an_error(tmp_path):
    with pytest.raises(OSError, match="too large"), files_of_at_most(200):
        save_array(np.arange(20), tmp_path / "0.npy")
