"""A folder holds one whole model, whatever saves and loads overlap, and whichever of them dies.

Most tests fix the order of events, by running one call in the middle of another.
"""

import gc
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest

from scalerfm import RFMGPRegressor, load
from scalerfm_solvers._neighbours import sharing_files
from synthetic import PLAIN, wave

RELEASED = Path(__file__).parents[1] / "saved" / "format-1"
POSTERIORS = ("exact", "nystrom")
TIGHT = "1MB"  # which leaves an index on disk


@pytest.fixture(scope="module")
def exact():
    return load(RELEASED / "exact")


@pytest.fixture(scope="module")
def nystrom():
    return load(RELEASED / "nystrom")


@pytest.fixture(params=["new", "empty", "saved", "saved by 0.1.0"])
def path(request, tmp_path):
    path = tmp_path / "model"
    if request.param == "empty":
        path.mkdir()
    elif request.param == "saved":
        load(RELEASED / "vecchia").save(path)
    elif request.param == "saved by 0.1.0":
        shutil.copytree(RELEASED / "vecchia", path)
    return path


def interrupt(monkeypatch, owner, name, action, call=1):
    """Run the action just before that call of the function."""
    original = getattr(owner, name)
    calls = []

    def interrupted(*args, **kwargs):
        calls.append(args)
        if len(calls) == call:
            action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)


def assert_only(path, posterior):
    """That model is there, whole, with no leftovers in its folder or beside it."""
    assert load(path).posterior == posterior
    assert len(list(path.iterdir())) == 2
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "moment",
    [(np, "save", 1), (np, "save", 3), (os, "fsync", 1), (Path, "replace", 1)],
    ids=["first array", "third array", "flush", "rename"],
)
def test_of_two_saves_the_last_to_finish_wins(exact, nystrom, path, moment, monkeypatch):
    seen = []

    def save_another():
        nystrom.save(path)
        seen.append(load(path).posterior)

    owner, name, call = moment
    interrupt(monkeypatch, owner, name, save_another, call)
    exact.save(path)
    assert seen == ["nystrom"]
    assert_only(path, "exact")


def test_a_save_that_is_tidying_up_spares_a_later_one(exact, nystrom, tmp_path, monkeypatch):
    nystrom.save(path := tmp_path / "model")
    interrupt(monkeypatch, shutil, "rmtree", lambda: nystrom.save(path))
    exact.save(path)
    assert_only(path, "nystrom")


def test_a_save_that_fails_spares_the_one_that_it_overlaps(exact, nystrom, path, monkeypatch):
    def save_another_and_fail():
        nystrom.save(path)
        raise KeyboardInterrupt

    interrupt(monkeypatch, np, "save", save_another_and_fail, call=3)
    with pytest.raises(KeyboardInterrupt):
        exact.save(path)
    assert_only(path, "nystrom")


def test_threads_that_save_at_once_leave_one_model(exact, nystrom, path, monkeypatch):
    halfway = Barrier(2, timeout=60)
    save = np.save
    waited = []

    def save_in_step(file, *args, **kwargs):
        if file.name == "2.npy" and len(waited) < 2:
            waited.append(file)
            halfway.wait()
        save(file, *args, **kwargs)

    monkeypatch.setattr(np, "save", save_in_step)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda model: model.save(path), [exact, nystrom]))
    winner = load(path).posterior
    assert winner in POSTERIORS
    assert_only(path, winner)


def test_a_load_in_the_middle_of_a_save_gets_the_old_model(exact, nystrom, tmp_path, monkeypatch):
    exact.save(tmp_path)
    seen = []
    interrupt(monkeypatch, Path, "replace", lambda: seen.append(load(tmp_path).posterior))
    nystrom.save(tmp_path)
    assert seen == ["exact"]


@pytest.mark.parametrize("call", [1, 5])
def test_a_load_that_a_save_overtakes_gets_the_new_model(nystrom, call, tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "exact", path := tmp_path / "model")
    interrupt(monkeypatch, np, "load", lambda: nystrom.save(path), call)
    assert load(path).posterior == "nystrom"


@pytest.mark.parametrize("step", ["replace", "read_bytes"])
def test_a_manifest_that_is_busy_for_a_moment_is_waited_for(exact, step, tmp_path, monkeypatch):
    def refuse():
        raise PermissionError("as Windows does, while another process has the file open")

    interrupt(monkeypatch, Path, step, refuse)
    exact.save(tmp_path / "model")
    assert_only(tmp_path / "model", "exact")


SAVER = """
import sys, numpy, scalerfm
model = scalerfm.load(sys.argv[1])
print("ready", flush=True)
input()
for _ in range(15):
    model.save(sys.argv[2])

def stall(*_, **__):
    print("stalled", flush=True)
    input()

numpy.save = stall
model.save(sys.argv[2])
"""


@contextmanager
def saver(posterior, path):
    """A process that, when told, saves many times and then stalls in the middle of one more."""
    command = [sys.executable, "-c", SAVER, RELEASED / posterior, path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_processes_that_save_at_once_and_are_killed_leave_one_model(exact, tmp_path):
    path = tmp_path / "model"
    with (
        ThreadPoolExecutor(1) as pool,
        saver("exact", path) as first,
        saver("nystrom", path) as second,
    ):
        savers = [first, second]
        assert [process.stdout.readline() for process in savers] == ["ready\n"] * 2
        for process in savers:
            print(file=process.stdin, flush=True)
        stalled = pool.submit(lambda: [process.stdout.readline() for process in savers])
        while not stalled.done():
            assert not path.exists() or load(path).posterior in POSTERIORS
        assert stalled.result() == ["stalled\n"] * 2

        assert load(path).posterior in POSTERIORS
        exact.save(path)
        assert len(list(path.glob("arrays-*"))) == 3  # the living keep theirs
    assert load(path).posterior == "exact"
    exact.save(path)
    assert_only(path, "exact")


def test_what_a_killed_first_save_left_does_not_block_the_next(exact, tmp_path, monkeypatch):
    (empty := tmp_path / "empty").mkdir()
    path = tmp_path / "copy" / "model"
    interrupt(monkeypatch, Path, "replace", lambda: shutil.copytree(empty, path))
    exact.save(empty)
    with pytest.raises(FileNotFoundError, match=r"has no model\.json"):
        load(path)
    exact.save(path)
    assert_only(path, "exact")


@pytest.fixture(scope="module")
def indexed():
    """A model whose index is large enough to stay on disk, some queries, and their predictions."""
    x, y, *_ = wave(5_000, seed=0)
    model = RFMGPRegressor(**PLAIN, posterior="vecchia", n_neighbours=8)
    model.set_params(n_centres=20, n_rounds=0).fit(x, y)
    return model, x[:20], model.predict(x[:20])


@pytest.mark.parametrize("by_itself", [False, True])
def test_an_index_on_disk_survives_a_save_over_its_folder(indexed, exact, by_itself, tmp_path):
    model, x, expected = indexed
    model.save(path := tmp_path / "model")
    loaded = load(path, memory_limit=TIGHT)
    assert loaded._head.posterior.index_file.is_relative_to(path)
    for _ in range(2):
        (loaded if by_itself else exact).save(path)

    with sharing_files():  # as it travels to Dask's workers
        on_worker = pickle.loads(pickle.dumps(loaded))
    assert on_worker._head.posterior.index_file == loaded._head.posterior.index_file
    loaded.save(path)
    for each in loaded, on_worker, load(path):
        np.testing.assert_array_equal(each.predict(x), expected)

    del loaded, each
    gc.collect()
    assert_only(path, "vecchia")


@contextmanager
def read_only(folder):
    """Permissions do not bind root, who therefore becomes an ordinary user meanwhile."""
    user = os.geteuid()
    for entry in [folder, *folder.rglob("*")]:
        entry.chmod(0o555)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("limit", [None, TIGHT])
def test_a_read_only_model_loads(indexed, limit):
    model, x, expected = indexed
    with tempfile.TemporaryDirectory() as name:  # only its owner may enter tmp_path
        model.save(path := Path(name))
        with read_only(path):
            loaded = load(path, memory_limit=limit)
            with pytest.raises(PermissionError):
                (path / "proof").touch()
        assert (loaded._head.posterior.index_file is not None) == (limit == TIGHT)
        np.testing.assert_array_equal(loaded.predict(x), expected)
