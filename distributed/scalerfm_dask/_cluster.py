"""Clusters on this machine, which listen on loopback only."""

import logging
import numbers
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import dask.config
import torch

from distributed import Client, Scheduler, SpecCluster, Worker, WorkerPlugin
from scalerfm_dask._internals import EnvironmentNanny, machine_memory
from scalerfm_solvers._machine import SharedSetting, thread_count

_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}  # or it binds every interface
_CARDS = "CUDA_VISIBLE_DEVICES"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

# A client sets this too. The last to close restores what it found, which may be another's setting.
_AS_DEFAULT = SharedSetting(lambda: dask.config.set(scheduler="dask.distributed"))


@contextmanager
def local_client(workers: int, threads: int | None = None) -> Iterator[Client]:
    """Start worker processes, each of which runs one task at a time on ``threads`` cores.

    By default, or with -1, the workers share the cores that this process's affinity and its
    container's CPU quota allow. With -2 they share all but one, and so on.

    Use it in a ``with`` block and, in a script, under ``if __name__ == "__main__"``.
    """
    if not isinstance(workers, int) or workers < 1:
        raise ValueError(f"workers={workers!r} is not valid. It must be a whole number, 1 or more.")
    with _client([{}] * workers, threads) as client:
        yield client


@contextmanager
def gpu_client(
    gpus: Sequence[int | str] | None = None, threads: int | None = None
) -> Iterator[Client]:
    """As `local_client`, with one worker for each GPU, which it sees as ``cuda:0``.

    ``gpus`` are entries for ``CUDA_VISIBLE_DEVICES``: by default, all that this process can see.
    """
    if gpus is None:
        gpus = _visible_gpus()
    if not gpus or "-1" in gpus:
        remedy = "Check CUDA_VISIBLE_DEVICES and torch's build, or use local_client."
        raise ValueError(f"No GPU is visible. {remedy}")
    with _client([{_CARDS: str(gpu).strip()} for gpu in gpus], threads) as client:
        yield client


def _visible_gpus() -> Sequence[int | str]:
    if _CARDS in os.environ:
        return [gpu for gpu in os.environ[_CARDS].split(",") if gpu]
    return range(torch.cuda.device_count())


def _threads_each(threads: int | None, workers: int) -> int:
    if threads is not None and not isinstance(threads, numbers.Integral):
        expected = "None, each worker's threads, or -1 to share all the cores"
        raise ValueError(f"threads={threads!r} is not valid. It must be {expected}.")
    if threads is not None and threads > 0:
        return threads
    return max(1, thread_count(threads or -1) // workers)


@contextmanager
def _client(environments: list[dict[str, str]], threads: int | None) -> Iterator[Client]:
    """A cluster with a worker for each environment, and an equal share of the memory for each."""
    n_workers = len(environments)
    thread_limits = dict.fromkeys(_THREAD_VARIABLES, str(_threads_each(threads, n_workers)))
    options = _LOOPBACK | {
        "nthreads": 1,
        "memory_limit": machine_memory() // n_workers,
        "silence_logs": logging.ERROR,
    }
    workers = {
        number: {"cls": EnvironmentNanny, "options": options | {"env": own | thread_limits}}
        for number, own in enumerate(environments)
    }
    scheduler = {"cls": Scheduler, "options": dict(_LOOPBACK)}
    with (
        _AS_DEFAULT,
        SpecCluster(workers, scheduler, silence_logs=logging.ERROR) as cluster,
        # A client's own `with` would leave a closed one current, if two closed out of order.
        closing(Client(cluster)) as client,
    ):
        client.wait_for_workers(n_workers)
        client.register_plugin(_QuietClosing())
        yield client


class _QuietClosing(WorkerPlugin):  # type: ignore[misc]
    """A worker that closes during its own heartbeat would print that as an error, with a traceback."""

    def teardown(self, worker: Worker) -> None:
        logging.getLogger("distributed.worker").setLevel(logging.CRITICAL)
