"""Workers that share no folder with each other or with the driver, and data in an object store."""

import copy
import errno
import gc
import os
import pickle
import tempfile
import time
from contextlib import contextmanager
from types import SimpleNamespace

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import isolation
from scalerfm import RFMGPClassifier, RFMGPRegressor, RFMRegressor, load
from scalerfm._io import Url
from scalerfm._runtime import Progress, Workspace
from scalerfm._tables import open_source
from scalerfm_dask import _uploads
from scalerfm_solvers._shards import Folder, Shards
from servers import SECRET, object_store
from synthetic import LIGHT, PLAIN, QUICK

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
    "ignore::DeprecationWarning",
)

OPTIONS = LIGHT | {"trees": False, "n_centres": 50, "max_calibration_rows": 1_000}
SMALL = OPTIONS | PLAIN | {"n_rounds": 0, "posterior": "vecchia"}
POINT = {"n_rounds": 0, "n_centres": 20, "kernel": "laplace", "random_state": 0}


@pytest.fixture(scope="module")
def patches():
    with pytest.MonkeyPatch.context() as patches:
        for module in "scalerfm_solvers._neighbours.building", "scalerfm_dask._runner":
            patches.setattr(f"{module}.SMALL_BYTES", 0)  # so that these indexes count as large
        yield patches


@pytest.fixture(scope="module")
def store(patches, big, test):
    with object_store(patches) as store:
        for name, table in {"big": big, "test": test[:500]}.items():
            store.files.pipe(f"{store.url}/{name}.parquet", table.to_parquet(row_group_size=30_000))
        yield store


@pytest.fixture(scope="module")
def workers(store, patches, tmp_path_factory):
    folder = tmp_path_factory.mktemp("machines")
    if not isolation.can_isolate(folder):
        pytest.skip("This system gives a process no namespaces of its own.")
    (folder / "driver").mkdir()
    patches.setattr(tempfile, "tempdir", str(folder / "driver"))
    with isolation.isolated_workers(2, folder) as workers:
        yield workers
        assert SECRET not in workers.logs()


@pytest.fixture(scope="module")
def local(big):
    return RFMGPRegressor(**OPTIONS).fit(big, "minutes")


@pytest.fixture(scope="class")
def remote(workers, store):
    """Shared: copy it before changing it. It goes before the tests that kill its workers."""
    return fitted(workers, store)


def fitted(workers, store, **options):
    model = RFMGPRegressor(**OPTIONS, client=workers.client, storage_options=store.options)
    return model.set_params(**options).fit(f"{store.url}/big.parquet", "minutes")


def assert_same(actual, expected, queries):
    np.testing.assert_array_equal(*(each.predict_interval(queries) for each in (actual, expected)))


def index_of(model):
    return model._head.posterior.neighbours


def test_the_workers_see_no_folder_but_their_own(workers):
    seen = workers.client.run(lambda folder=workers.folder: os.listdir(folder))  # noqa: PTH208
    assert len(seen) == 2
    assert all("log" in names and "driver" not in names for names in seen.values())


def spying(names):
    write = Url.write_bytes
    return lambda url, content: names.append(url.name) or write(url, content)


class TestAModelOnTheWorkers:
    def test_the_model_is_the_local_one_and_its_index_is_on_the_drivers_disk(
        self, remote, local, workers, test
    ):
        assert index_of(remote).file.is_relative_to(workers.folder / "driver")
        assert len(index_of(remote).records.shards) == 2
        assert_same(remote, local, test[:500])
        assert_same(pickle.loads(pickle.dumps(remote)), local, test[:500])

    def test_the_workers_keep_the_index_that_they_built(self, remote, store, monkeypatch):
        monkeypatch.setattr(_uploads, "_offered", Recording(sent := [], _uploads._offered))
        remote.predict(f"{store.url}/test.parquet")
        assert not {blob.size for blob in index_of(remote).records.blobs} & set(sent)

    def test_the_leaves_are_not_sent_again_with_each_pass(self, remote, workers):
        index = index_of(remote)
        with Workspace(workers.client) as workspace:
            assert workspace.runner.broadcast(index, 1).blob.size < index.leaves.tiles.nbytes / 5
            arrived = workspace.runner.call(lambda: index.leaves.tiles)
        np.testing.assert_array_equal(arrived, index.leaves.tiles)

    def test_workers_write_the_model_and_the_predictions(
        self, remote, local, workers, store, test, monkeypatch
    ):
        written = []  # by the driver
        monkeypatch.setattr("scalerfm._io.Url.write_bytes", spying(written))
        remote.save(url := f"{store.url}/model")
        remote.predict_parquet(f"{store.url}/test.parquet", out := f"{store.url}/out", keep=["km"])
        assert written == ["model.json"]
        assert len(store.files.glob(f"{url}/*/index-*")) == 2
        expected = local.predict_table(test[:500], keep=["km"]).to_pandas()
        pd.testing.assert_frame_equal(pd.read_parquet(out, storage_options=store.options), expected)

        # Loaded, the index goes from the store to the workers, and never to the driver.
        loaded = load(url, memory_limit="500MB", storage_options=store.options)
        monkeypatch.setattr("scalerfm._io.AtUrl.read", None)
        intervals = loaded.set_params(client=workers.client).predict_interval(
            f"{store.url}/test.parquet"
        )
        np.testing.assert_array_equal(intervals, local.predict_interval(test[:500]))

        remote.save(folder := workers.folder / "driver" / "model")
        assert_same(load(folder), local, test[:500])

    def test_calibrate_evaluate_and_update_give_what_they_do_locally(
        self, remote, local, store, big, test
    ):
        url = f"{store.url}/test.parquet"
        remote, local = copy.copy(remote), copy.copy(local)
        assert remote.evaluate(url).to_dict() == local.evaluate(test[:500]).to_dict()
        assert_same(remote.calibrate(url), local.calibrate(test[:500]), test[500:700])
        old = index_of(remote)
        assert_same(remote.update(url), local.update(test[:500]), test[500:700])
        assert index_of(remote).older is old

        more = big[:10_000].assign(km=big.km[:10_000] * 0.99)  # enough for the tiers to be merged
        store.files.pipe(url := f"{store.url}/more.parquet", more.to_parquet())
        assert_same(remote.update(url), local.update(more), test[500:700])
        assert index_of(remote).older is None
        assert index_of(remote).file is not None


def test_a_local_models_index_is_sent_once_and_a_frame_is_predicted_lazily(
    local, workers, store, test, monkeypatch
):
    sent = []
    monkeypatch.setattr(_uploads, "_offered", Recording(sent, _uploads._offered))
    model = copy.copy(local).set_params(client=workers.client, storage_options=store.options)
    expected = local.predict_interval(test[:500])
    lazy = model.predict_interval(dd.from_pandas(test[:500], npartitions=5))
    # By partition, since BLAS rounds a row according to the size of its batch.
    parts = [local.predict_interval(test[start : start + 100]) for start in range(0, 500, 100)]
    np.testing.assert_array_equal(lazy.compute(scheduler=workers.client), np.concatenate(parts))
    records, leaves, *_ = sent  # and then the nested samples, and the rest of the model
    np.testing.assert_array_equal(model.predict_interval(f"{store.url}/test.parquet"), expected)
    assert records == index_of(local).records.nbytes
    assert sent.count(records) == sent.count(leaves) == 1


class Recording:
    """The size of each blob that a worker asks the driver for."""

    def __init__(self, sizes, blobs):
        self.sizes = sizes
        self.blobs = blobs

    def __setitem__(self, name, blob):
        self.blobs[name] = blob

    def __getitem__(self, name):
        self.sizes.append(self.blobs[name].size)
        return self.blobs[name]


@pytest.mark.parametrize("form", ["frame", "csv", "parquet", "dask"])
def test_data_that_only_the_driver_has_outlasts_a_worker(form, workers, train, monkeypatch):
    data = {"frame": train, "dask": dd.from_pandas(train, npartitions=3)}.get(form)
    if data is None:
        data = workers.folder / "driver" / f"train.{form}"
        getattr(train, f"to_{form}")(data, index=False)
    with dask.config.set(scheduler="sync"):
        expected = RFMRegressor(**POINT).fit(data, "minutes").predict(train)
    with killing(workers, monkeypatch, only="Encoding") as lost:
        model = RFMRegressor(**POINT, client=workers.client).fit(data, "minutes")
    assert lost["Encoding"] > 0
    np.testing.assert_array_equal(model.predict(train), expected)


@contextmanager
def killing(workers, monkeypatch, only=None):
    """As each stage begins. Yields how many results were lost in each."""
    lost = {}
    stage = Progress.stage

    def deadly(progress, name, *arguments, **options):
        if name not in lost and only in (None, name):
            lost[name] = workers.replace_the_fullest()
        return stage(progress, name, *arguments, **options)

    workers.client.wait_for_workers(2)
    with monkeypatch.context() as patches:
        patches.setattr(Progress, "stage", deadly)
        yield lost


def test_a_worker_that_is_killed_in_each_stage_costs_only_time(
    local, workers, store, test, monkeypatch
):
    with killing(workers, monkeypatch) as lost:
        model = fitted(workers, store)
        intervals = model.predict_interval(f"{store.url}/test.parquet")
    np.testing.assert_array_equal(intervals, local.predict_interval(test[:500]))
    for stage in (
        "Refining",
        "Indexing",
        "Tuning",
        "Learning the spread",
        "Calibrating",
        "Predicting",
    ):
        assert lost[stage] > 0

    for name in list(workers.processes):  # all of them, once the fit's scratch files have gone
        workers.kill(name)
        workers.start()
    model.save(url := f"{store.url}/survivor")
    assert_same(load(url, storage_options=store.options), local, test[:500])


def test_a_partition_that_comes_back_different_is_an_error(workers):
    def random_rows(_):
        return pd.DataFrame({"a": np.random.default_rng().random(10)})

    frame = dd.from_map(random_rows, [0], meta=random_rows(0))
    with Workspace(workers.client) as workspace:
        blocks = open_source(frame, workspace).read(["a"], workspace.runner)
        assert blocks.reduce(lambda block: len(block[1])) == 10
        for name in list(workers.processes):
            workers.kill(name)
            workers.start()
        with pytest.raises(ValueError, match="had other rows when it was computed again"):
            list(blocks)


def test_blocks_that_cannot_be_recomputed_give_their_own_error_and_then_go(workers, store):
    store.files.pipe(url := f"{store.url}/brief.parquet", pd.DataFrame({"a": [1]}).to_parquet())
    before = set(workers.client.who_has())
    with Workspace(workers.client, storage_options=store.options) as workspace:
        blocks = open_source(url, workspace).read(["a"], workspace.runner).cache()
        asking = Shards.of([blocks], workspace.runner).map(lambda own: len(list(own)))
        assert list(asking) == [1]
        store.files.rm(url)
        for name in list(workers.processes):
            workers.kill(name)
            workers.start()
        with pytest.raises(FileNotFoundError, match=r"brief\.parquet has been removed"):
            list(asking)
    del blocks, asking
    deadline = time.monotonic() + 30
    while {key for key in workers.client.who_has() if "_hold" in key[0]} - before:
        assert time.monotonic() < deadline
        gc.collect()


def small_fit(workers, store, name="test", **options):
    model = RFMGPRegressor(**SMALL, client=workers.client, storage_options=store.options, **options)
    return model.fit(f"{store.url}/{name}.parquet", "minutes")


def test_a_model_outlasts_its_workers_and_its_data(workers, store, test):
    store.files.copy(f"{store.url}/test.parquet", url := f"{store.url}/gone.parquet")
    model = small_fit(workers, store, "gone")
    expected = model.predict(test[:500])
    store.files.rm(url)
    for name in list(workers.processes):
        workers.kill(name)
        workers.start()
    np.testing.assert_array_equal(model.predict(f"{store.url}/test.parquet"), expected)


def test_a_driver_without_room_for_the_index_says_so_first(workers, store, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10_000))
    problem = f"index needs about .* but {workers.folder / 'driver'} has .* `scratch_dir`"
    model = RFMGPRegressor(**SMALL, client=workers.client, storage_options=store.options)
    with pytest.warns(UserWarning, match=problem):
        model.plan(f"{store.url}/test.parquet", "minutes")
    with pytest.raises(OSError, match=problem):
        small_fit(workers, store)
    small_fit(workers, store, scratch_dir=f"{store.url}/elsewhere")


def test_a_disk_that_fills_during_the_fit_does_not_cost_it(workers, store, test, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Folder, "copy", no_room)
    with pytest.warns(UserWarning, match="save the model before the cluster closes. No space"):
        model = small_fit(workers, store)
    model.save(url := f"{store.url}/rescued")
    assert_same(load(url, storage_options=store.options), model, test[-10:])


def test_a_model_outlives_its_cluster(local, workers, store, test):
    """The last, since it closes the client."""
    model = fitted(workers, store, scratch_dir=f"{store.url}/scratch")
    (folder := workers.folder / "driver" / "named").mkdir()
    store.files.pipe(url := f"{store.url}/few.parquet", test[500:520].to_parquet())
    updated = small_fit(workers, store, scratch_dir=folder).update(url)
    assert len(index_of(updated).tiers) == 2
    classifier = RFMGPClassifier(**QUICK | POINT, refine=False, calibration_fraction=0.2)
    classifier.set_params(client=workers.client, storage_options=store.options)
    classifier.fit(f"{store.url}/test.parquet", "vehicle")
    chances = classifier.predict_proba(test[-10:])

    workers.client.close()
    assert_same(model, local, test[-500:])
    assert len(store.files.find(f"{store.url}/scratch")) == 2
    del model
    gc.collect()
    assert store.files.find(f"{store.url}/scratch") == []

    np.testing.assert_array_equal(classifier.predict_proba(test[-10:]), chances)
    expected = RFMGPRegressor(**SMALL).fit(test[:500], "minutes").update(test[500:520])
    assert_same(updated, expected, test[-10:])
    assert index_of(updated).file.is_relative_to(folder)
    del updated
    gc.collect()
    assert list(folder.iterdir()) == []
