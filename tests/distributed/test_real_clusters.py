"""Slow networks, queues, and workers that come, go and differ."""

import operator
import pickle
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from unittest.mock import patch

import dask
import numpy as np
import pytest
import torch

import scalerfm
from distributed import Client, LocalCluster, get_task_stream
from scalerfm import RFMGPRegressor, RFMRegressor
from scalerfm._runtime import LIBRARY_BYTES, Workspace
from scalerfm_solvers._shards import Folder, Rows, Runner, Shards, in_blocks
from servers import slow_proxy
from synthetic import PLAIN, trips

# distributed leaves some of its sockets to the garbage collector.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)

SMALL = {"n_rounds": 0, "n_centres": 20, "kernel": "laplace", "random_state": 0}


@contextmanager
def cluster_of(n_workers):
    """The workers are threads, which start at once, but they talk over TCP as any others do."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with (
        dask.config.set({"distributed.worker.memory.pause": False}),
        LocalCluster(
            n_workers=n_workers, threads_per_worker=1, processes=False, memory_limit=0, **options
        ) as cluster,
        closing(Client(cluster, set_as_default=False)) as client,
    ):
        yield client


def test_a_result_that_takes_seconds_to_arrive_does():
    with cluster_of(1) as direct:
        port = int(direct.scheduler.address.rpartition(":")[2])
        with slow_proxy(port, bytes_a_second=1e6) as proxy:
            address = f"tcp://127.0.0.1:{proxy.server_address[1]}"
            with (
                closing(Client(address, set_as_default=False, direct_to_workers=False)) as client,
                Workspace(client) as workspace,
            ):
                result = workspace.runner.call(lambda: np.random.default_rng(0).bytes(2_500_000))
    assert result == np.random.default_rng(0).bytes(2_500_000)


def test_an_adaptive_cluster_starts_a_worker_and_the_wait_is_shown(capsys):
    table = trips(100, seed=0)
    expected = RFMRegressor(**SMALL).fit(table, "minutes").predict(table)
    with cluster_of(0) as client:
        queue = {"minimum": 0, "maximum": 1, "interval": "1500ms", "wait_count": 100}
        client.cluster.adapt(**queue)
        model = RFMRegressor(**SMALL, client=client, verbose=1).fit(table, "minutes")
    np.testing.assert_allclose(model.predict(table), expected, rtol=1e-5)
    assert "Waiting for the cluster to start a worker" in capsys.readouterr().err


def test_the_wait_for_workers_ends_when_the_user_says():
    table = trips(100, seed=0)
    with cluster_of(0) as client:
        with pytest.raises(ConnectionError, match=r"no workers for 0\.2 s.*worker_timeout"):
            RFMRegressor(client=client, worker_timeout="200ms").fit(table, "minutes")
        threading.Timer(1, client.close).start()
        with pytest.raises(ConnectionError, match="client is closed"):
            RFMRegressor(client=client, worker_timeout=None).fit(table, "minutes")
    for timeout in -1, "soon", True:
        with pytest.raises(ValueError, match=f"worker_timeout={timeout!r} is not valid"):
            RFMRegressor(worker_timeout=timeout).fit(table, "minutes")


def test_workers_that_join_in_mid_pass_get_work_and_those_that_leave_lose_none():
    def slowly(number):
        time.sleep(0.05)
        return number

    with cluster_of(1) as client, Workspace(client) as workspace, get_task_stream(client) as tasks:
        numbers = []
        for number in Shards.of(range(150), workspace.runner).map(slowly):
            numbers.append(number)
            if number in (2, 120):
                client.cluster.scale(5 if number == 2 else 1)
    assert numbers == list(range(150))
    assert len({task["worker"] for task in tasks.data}) == 5


def test_a_task_is_sized_by_its_own_workers_memory(monkeypatch):
    def set_limit(limit, dask_worker):
        dask_worker.memory_manager.memory_limit = limit

    monkeypatch.setattr("scalerfm._runtime.memory._free_bytes", lambda: 1e12)
    with cluster_of(1) as client, Workspace(client) as workspace:
        client.run(set_limit, 50e9)
        runner = workspace.sized(on_disk=True, working_bytes=0)
        assert runner.spare_bytes == 40e9 - LIBRARY_BYTES
        for limit in 20e9, 100e9:  # as if other workers had taken its place
            client.run(set_limit, limit)
            assert runner.call(lambda: runner.spare_bytes) == 0.8 * limit - LIBRARY_BYTES


@pytest.mark.parametrize(
    ("package", "found"),
    [("__version__ = '0.0.9'", "scalerfm 0.0.9"), ("raise ImportError", "no scalerfm")],
)
def test_a_worker_with_another_release_or_none_is_refused_early_or_late(package, found, tmp_path):
    (tmp_path / "scalerfm.py").write_text(package)
    for name in "scalerfm_dask", "scalerfm_solvers":
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    refusal = f"The worker tcp://.* has {found}, but the driver has scalerfm {scalerfm.__version__}"
    with cluster_of(1) as client, Workspace(client) as workspace:
        shards = Shards.of(range(3), workspace.runner)
        client.retire_workers(list(client.nthreads()))
        options = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0 --no-nanny"
        command = [sys.executable, "-m", "distributed.cli.dask_worker", client.scheduler.address]
        with subprocess.Popen(
            [*command, *options.split()], cwd=tmp_path, stderr=subprocess.DEVNULL
        ) as worker:
            try:
                with pytest.raises(ImportError, match=refusal):
                    shards.reduce(int, operator.add)
                with pytest.raises(ImportError, match=refusal):
                    RFMRegressor(client=client).fit("a table that is never opened", "y")
            finally:
                worker.kill()


@pytest.mark.parametrize("handler", ["ncores", "get_task_status", "who_has"])
def test_a_dask_that_lacks_what_is_used_is_named_before_any_work(handler):
    with cluster_of(1) as client:
        del client.cluster.scheduler.handlers[handler]
        with pytest.raises(ImportError, match=f"does not support Dask {dask.__version__},"):
            RFMRegressor(client=client).fit("a table that is never opened", "y")


def test_a_model_predicts_on_a_cluster_that_has_forgotten_its_tasks(monkeypatch, tmp_path):
    monkeypatch.setattr("scalerfm_dask._workers.Workers.are_local", lambda _: False)
    monkeypatch.setattr("scalerfm_solvers._neighbours.building.SMALL_BYTES", 0)
    monkeypatch.setattr("scalerfm_dask._runner.SMALL_BYTES", 0)
    trips(2_000, seed=0).to_parquet(file := tmp_path / "trips.parquet")
    with cluster_of(1) as client:
        model = RFMGPRegressor(**PLAIN | SMALL, posterior="vecchia", client=client)
        expected = model.fit(file, "minutes").predict(file)
        for _ in range(2):  # its replica goes first, and then the copy that was sent in its place
            client.restart(wait_for_workers=False)
            client.cluster.scale(len(client.cluster.worker_spec) + 1)
            np.testing.assert_array_equal(model.predict(file), expected)


def test_a_worker_with_less_memory_than_was_planned_regroups_in_shares(tmp_path):
    class Shrinking(Runner):
        def __reduce__(self):
            return Runner, (self.scratch, 1e5)

    rows = Rows.of(torch.rand(5_000, 3), torch.rand(5_000))
    shards = in_blocks(rows, 2_000).on(Shrinking(Folder(tmp_path)))
    planned = shards.partition(lambda rows: rows.position * 7 % 50, 50)
    small = pickle.loads(pickle.dumps(planned))
    with patch.object(Rows, "concatenate", wraps=Rows.concatenate) as joined:
        blocks = list(small)
    assert max(sum(map(len, call.args[0])) for call in joined.call_args_list) <= 200
    assert [block.position.tolist() for block in blocks] == [
        block.position.tolist() for block in planned
    ]
