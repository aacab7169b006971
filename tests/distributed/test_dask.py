"""Real worker processes on loopback give the local fit's model, and survive what goes wrong."""

import gc
import operator
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.base import clone

import card
from distributed import get_task_stream
from isolation import forked_client
from scalerfm import ConvergenceWarning, RFMGPRegressor, RFMRegressor
from scalerfm._cli import main
from scalerfm._encoding import prepare
from scalerfm._runtime import Workspace
from scalerfm._tables import open_source, parquet
from scalerfm_dask import gpu_client, local_client
from scalerfm_solvers._kernels.keops import loading as keops_loading
from scalerfm_solvers._shards import BLOCK_ROWS, Shards
from synthetic import LIGHT, PLAIN, WITH_TREES_FLAGS, rmse, trips

# distributed leaves some of its sockets to the garbage collector.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture(scope="module")
def client():
    with forked_client(3) as client:
        yield client


def assert_same(actual, expected, table):
    assert np.abs(actual - expected).max() < 0.001 * table.minutes.std()


@pytest.mark.parametrize("posterior", ["exact", "nystrom", "vecchia"])
@pytest.mark.parametrize(
    ("solver", "backend"),
    [("direct", "cpu"), ("nystrom", "cpu"), ("cg", "cpu"), ("eigenpro", "torch")],
)
def test_every_solver_and_posterior_runs_on_the_workers(
    solver, backend, posterior, client, train, test, tmp_path
):
    check_on_workers(solver, backend, posterior, client, train, test, tmp_path)


def test_keops_runs_on_a_worker(train, test, tmp_path, monkeypatch):
    """Just one, since each would compile for itself. It gets the earlier tests' formulas, and adds the rest."""
    compiled = keops_loading._environment()["KEOPS_CACHE_FOLDER"]
    shutil.copytree(
        compiled, tmp_path / "keops" / "process-0", ignore=shutil.ignore_patterns("*.pkl")
    )
    monkeypatch.setenv("KEOPS_CACHE_FOLDER", str(tmp_path / "keops"))
    with local_client(1, threads=1) as client:
        for posterior in "exact", "nystrom", "vecchia":
            check_on_workers("nystrom", "keops", posterior, client, train, test, tmp_path)


def check_on_workers(solver, backend, posterior, client, train, test, tmp_path):
    train[:400].to_parquet(tmp_path / "train.parquet")
    test[:200].to_parquet(tmp_path / "test.parquet")
    options = PLAIN | {"n_rounds": 1, "features": ["km", "rain", "vehicle"], "max_round_rows": None}
    model = RFMGPRegressor(**options, solver=solver, backend=backend, posterior=posterior)
    expected = model.fit(train[:400], "minutes").predict_interval(test[:200], 0.8)
    with get_task_stream(client) as tasks:
        model.set_params(client=client).fit(tmp_path / "train.parquet", "minutes")
        assert_same(model.predict_interval(tmp_path / "test.parquet", 0.8), expected, train)
    assert len(tasks.data) > 20


def test_several_workers_and_ragged_row_groups_give_the_local_model(
    client, big, big_model, test, tmp_path
):
    big.to_parquet(tmp_path / "big.parquet", row_group_size=7_001)
    model = RFMGPRegressor(**LIGHT, client=client).fit(tmp_path / "big.parquet", "minutes")
    assert_same(model.predict_interval(test), big_model.predict_interval(test), big)


def test_one_worker_and_one_row_group_give_the_local_model_which_outlives_them(
    big, big_model, test, tmp_path, monkeypatch
):
    monkeypatch.setattr("scalerfm_solvers._neighbours.building.SMALL_BYTES", 0)
    big.to_parquet(tmp_path / "big.parquet", row_group_size=10**6)
    with forked_client(1) as client:
        model = RFMGPRegressor(**LIGHT, client=client).fit(tmp_path / "big.parquet", "minutes")
    assert_same(model.predict_interval(test), big_model.predict_interval(test), big)


def test_a_worker_that_is_killed_in_mid_pass_costs_only_time(
    client, big, big_model, test, tmp_path, monkeypatch
):
    def die_once(batch, marker=tmp_path / "killed"):
        if batch.position[0] > 0 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    def mined(table, *rest):
        return prepare(replace(table, batches=table.batches.map(die_once)), *rest)

    monkeypatch.setattr("scalerfm._fit.pipeline.prepare", mined)
    model = RFMGPRegressor(**LIGHT, client=client).fit(big, "minutes")
    assert (tmp_path / "killed").exists()
    assert_same(model.predict_interval(test), big_model.predict_interval(test), big)
    client.wait_for_workers(3)


def test_a_dask_frame_with_empty_partitions_fits_and_predicts_lazily(
    client, train, test, model, tmp_path
):
    def frame(table):
        parts = [table[:0], table[:1_000], table[:0], table[1_000:]]
        return dd.from_delayed(list(map(dask.delayed, parts)), meta=table[:0])

    lazy = frame(train)
    queries = frame(test)
    remote = (
        clone(model)
        .set_params(client=client, scratch_dir=tmp_path)
        .fit(lazy.drop(columns="minutes"), lazy.minutes)
    )
    with get_task_stream(client) as tasks:
        intervals = remote.predict_interval(queries)
        _, std = remote.predict(queries, return_std=True)
    assert dask.is_dask_collection(intervals)
    assert not tasks.data
    assert_same(intervals.compute(), model.predict_interval(test), train)
    assert_same(std.compute(), model.predict(test, return_std=True)[1], train)
    assert remote.calibrate(queries, "minutes").evaluate(
        queries, "minutes"
    ).coverage == pytest.approx(0.95, abs=0.001)
    with pytest.raises(ValueError, match="no column 'km'"):
        remote.predict(queries.drop(columns="km"))


def test_two_fits_share_one_client_and_leave_only_their_indexes(
    client, train, test, tmp_path, monkeypatch
):
    monkeypatch.setattr("scalerfm_solvers._neighbours.building.SMALL_BYTES", 0)
    models = [
        RFMGPRegressor(**PLAIN, client=client, scratch_dir=tmp_path),
        RFMRegressor(random_state=0, n_centres=99),
    ]
    models[1].set_params(client=client, scratch_dir=tmp_path)
    threads = [threading.Thread(target=model.fit, args=(train, "minutes")) for model in models]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    for model in models:
        assert_same(
            model.predict(test),
            clone(model).set_params(client=None).fit(train, "minutes").predict(test),
            train,
        )
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [
        models[0]._head.posterior.index_file
    ]
    copied = pickle.loads(pickle.dumps(models[0]))
    del models, threads
    gc.collect()
    assert list(tmp_path.iterdir()) == []
    assert copied.client is None
    assert copied.predict(test).shape == (len(test),)


def test_the_command_starts_or_joins_a_cluster_and_its_model_stands_alone(
    client, model, train, test, tmp_path
):
    train.to_parquet(data := tmp_path / "train.parquet")
    test.to_parquet(queries := tmp_path / "test.parquet")
    fit = f"fit {data} --target minutes --out {tmp_path}/a {WITH_TREES_FLAGS}"
    assert main([*fit.split(), "--scheduler", client.scheduler.address]) == 0
    data.unlink()
    for name, options in {"alone": "", "workers": "--workers 1"}.items():
        command = (
            f"-m scalerfm predict {tmp_path}/a {queries} --out {tmp_path}/{name}.parquet {options}"
        )
        result = subprocess.run(
            [sys.executable, *command.split()], capture_output=True, text=True, check=True
        )
        assert result.stderr == ""
        assert_same(
            pd.read_parquet(tmp_path / f"{name}.parquet")["mean"], model.predict(test), train
        )


def test_a_filter_holds_on_the_workers(client, big, tmp_path):
    big.to_parquet(tmp_path / "big.parquet", row_group_size=9_000)
    short = ds.dataset(tmp_path / "big.parquet").filter(ds.field("km") < 5)
    model = RFMRegressor(n_rounds=0, n_centres=50, random_state=0, features=["zone", "rain"])
    expected = model.fit(big[big.km < 5], "minutes").predict(big[big.km < 5])
    assert_same(model.set_params(client=client).fit(short, "minutes").predict(short), expected, big)


@pytest.mark.parametrize("count", [1, 9, 70])
def test_the_workers_combine_in_the_local_order(count, client):
    with Workspace(client) as workspace:
        local = Shards.of(range(count))
        remote = Shards.of(range(count), workspace.runner)
        assert remote.reduce(int, lambda a, b: (a, b)) == local.reduce(int, lambda a, b: (a, b))
        assert list(remote) == list(local)


def test_a_giant_row_group_is_shared_between_tasks(client, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MOST_BLOCKS_PER_TASK", 2)
    pq.write_table(
        table := pa.table({"a": np.arange(5 * BLOCK_ROWS + 7)}),
        tmp_path / "a.parquet",
        row_group_size=10**7,
    )
    with Workspace(client) as workspace:
        blocks = open_source(tmp_path, workspace).read(["a"], workspace.runner)
        assert [part.n_blocks for part in blocks.parts] == [2, 2, 2]
        assert pa.concat_tables(block for _, block in blocks).equals(table)


def test_a_workers_errors_and_warnings_reach_the_caller(client, big, train, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    big.to_parquet(path := tmp_path / "big.parquet", row_group_size=20_000)
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) * 9 // 10] = bytes(
        len(content) * 9 // 10 - len(content) // 2
    )
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"big\.parquet cannot be read"):
        RFMRegressor(client=client, scratch_dir=scratch).fit(path, "minutes")
    assert list(scratch.iterdir()) == []
    with pytest.warns(ConvergenceWarning):
        RFMRegressor(client=client, n_rounds=0, n_centres=50, max_steps=1).fit(train, "minutes")


def test_ctrl_c_stops_a_pass_and_leaves_the_cluster_usable(client, tmp_path, request):
    before = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt), Workspace(client, tmp_path) as workspace:
        Shards.of([1] * 300, workspace.runner).reduce(time.sleep, operator.is_)
    assert list(tmp_path.iterdir()) == []
    assert RFMRegressor(client=client, n_rounds=0).fit(trips(50, seed=0), "minutes").solves_


SCRIPT_THAT_STARTS_CUDA = """
import os, sys
AT_IMPORT = os.environ["CUDA_VISIBLE_DEVICES"]  # what CUDA would go by, if an import here started it

if __name__ == "__main__":
    from scalerfm_dask import gpu_client

    with gpu_client(threads=1) as client:
        def seen():
            return sorted(client.run(lambda: sys.modules["__mp_main__"].AT_IMPORT).values())

        first = seen()
        client.restart()
        print(first, seen(), os.environ["CUDA_VISIBLE_DEVICES"])
"""


def test_a_gpu_worker_has_its_card_before_it_imports_the_users_script_after_a_restart_too(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT_THAT_STARTS_CUDA)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "5,2"}
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert result.stdout == "['2', '5'] ['2', '5'] 5,2\n", result.stderr


def test_workers_and_a_driver_with_cards_of_their_own_give_the_hosts_model(train, test):
    def emulate(dask_worker):
        import card

        dask_worker.emulation = card.emulated()
        dask_worker.executor.submit(dask_worker.emulation.__enter__).result()

    options = PLAIN | {
        "n_rounds": 1,
        "n_centres": 40,
        "n_neighbours": 8,
        "features": ["km", "rain"],
        "tolerance": 1e-4,
    }
    cases = [
        {"posterior": "vecchia", "solver": "nystrom", "noise": "varying"},
        {"posterior": "nystrom", "solver": "eigenpro", "max_round_rows": None},
        {"posterior": "exact", "solver": "cg"},
    ]
    with forked_client(1) as client:
        client.run(emulate)
        for case in cases:
            model = RFMGPRegressor(**options | case, backend="torch")
            expected = model.fit(train[:300], "minutes").predict_interval(test[:50], 0.8)
            with card.emulated():
                model.set_params(client=client, device=card.NAME).fit(train[:300], "minutes")
                assert (
                    rmse(model.predict_interval(test[:50], 0.8), expected)
                    < 0.01 * train.minutes.std()
                )


def test_each_gpu_gets_a_worker_and_losing_them_all_is_an_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    before = dict(os.environ)
    with gpu_client(threads=1) as client:
        assert sorted(client.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"]).values()) == ["2", "5"]
        assert set(client.run(torch.get_num_threads).values()) == {1}
        assert all(
            "//127.0.0.1:" in each
            for each in (client.scheduler.address, client.dashboard_link, *client.nthreads())
        )

        threading.Timer(1, client.cluster.scale, [0]).start()
        with (
            pytest.raises(ConnectionError, match="no workers for 2 s"),
            Workspace(client, worker_timeout=2) as workspace,
        ):
            Shards.of([0.2] * 2_000, workspace.runner).reduce(time.sleep, operator.is_)
    assert os.environ == before
    with pytest.raises(ConnectionError, match="client is closed"):
        RFMRegressor(client=client).fit(trips(50, seed=0), "minutes")
