import asyncio
import os
import time
from contextlib import ExitStack

import dask
import pytest

from scalerfm_dask import local_client
from scalerfm_dask._cluster import _threads_each

# distributed leaves some of its sockets to the garbage collector.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


def test_overlapping_clusters_have_their_own_threads_and_leave_the_environment_alone(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.setenv("MKL_NUM_THREADS", "7")
    before = dict(os.environ)
    with ExitStack() as first, ExitStack() as second:
        clients = first.enter_context(local_client(1, -1)), second.enter_context(local_client(1, 3))
        threads = [list(client.run(os.getenv, "MKL_NUM_THREADS").values()) for client in clients]
        assert threads == [["1"], ["3"]]
        assert os.environ == before
        monkeypatch.setenv("SET_MEANWHILE", "kept")
        first.close()
    assert os.environ == before | {"SET_MEANWHILE": "kept"}
    assert dask.delayed(abs)(-1).compute() == 1  # no closed client is left as the default


def test_workers_share_the_cores_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    assert [_threads_each(threads, 2) for threads in (None, -1, -2, -99, 5)] == [4, 4, 3, 1, 5]
    with pytest.raises(ValueError, match="threads='2' is not valid"), local_client(1, "2"):
        pass


def test_a_worker_that_closes_during_its_heartbeat_prints_nothing(capfd):
    def never_answer(dask_scheduler):
        async def heartbeat(**_):
            dask_scheduler.log_event("unanswered", None)
            await asyncio.sleep(60)

        dask_scheduler.handlers["heartbeat_worker"] = heartbeat

    with local_client(1) as client:
        client.run_on_scheduler(never_answer)
        while not client.get_events("unanswered"):
            time.sleep(0.05)
    assert "heartbeat" not in capfd.readouterr().err
