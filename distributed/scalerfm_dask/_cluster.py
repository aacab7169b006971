"""Clusters on this machine, which listen on loopback only."""

import asyncio
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import dask.system
import torch
from distributed.system import MEMORY_LIMIT

from distributed import Client, Nanny, Scheduler, SpecCluster

_LOOPBACK = "127.0.0.1"
_CARDS = "CUDA_VISIBLE_DEVICES"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@contextmanager
def local_client(workers: int, threads: int | None = None) -> Iterator[Client]:
    """Start worker processes, each of which runs one task at a time on ``threads`` cores (by default, its share).

    Use it in a ``with`` block and, in a script, under ``if __name__ == "__main__"``.
    """
    if not isinstance(workers, int) or workers < 1:
        raise ValueError(f"workers={workers!r} is not valid. It must be a whole number, 1 or more.")
    with _client([{}] * workers, threads) as client:
        yield client


@contextmanager
def gpu_client(gpus: Sequence[int | str] | None = None, threads: int | None = None) -> Iterator[Client]:
    """As `local_client`, with one worker for each GPU, which it sees as ``cuda:0``.

    ``gpus`` are entries for ``CUDA_VISIBLE_DEVICES``. By default they are all that this process can see.
    """
    if gpus is None:
        visible = os.environ.get(_CARDS)
        gpus = range(torch.cuda.device_count()) if visible is None else [each for each in visible.split(",") if each]
    if not gpus or "-1" in gpus:
        raise ValueError("No GPU is visible. Check CUDA_VISIBLE_DEVICES and torch's build, or use local_client.")
    with _client([{_CARDS: str(gpu).strip()} for gpu in gpus], threads) as client:
        yield client


def worker_budget(client: Client) -> float:
    """The bytes that one task may count on. Dask pauses a worker at 80% of its limit."""
    workers = client.run(_limits).values()
    return float(min((0.8 * limit / tasks for limit, tasks in workers if limit), default=math.inf))


def _limits(dask_worker: Any) -> tuple[int | None, int]:
    return dask_worker.memory_manager.memory_limit, dask_worker.state.nthreads


class _CardNanny(Nanny):  # type: ignore[misc]
    """A nanny whose worker is born with its CUDA_VISIBLE_DEVICES, after a restart too.

    Dask sets a worker's variables only once it has imported the user's script, which may have started CUDA by then.
    A child inherits this process's environment, so the nannies of one cluster take turns to lend it theirs.
    """

    def __init__(self, *arguments: Any, turn: asyncio.Lock, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._turn = turn

    async def instantiate(self) -> Any:
        async with self._turn:
            with _restoring(_CARDS):
                os.environ[_CARDS] = self.env[_CARDS]
                starting = asyncio.ensure_future(super().instantiate())
                while not (starting.done() or self.is_alive()):
                    await asyncio.sleep(0.01)
        return await starting


@contextmanager
def _restoring(name: str) -> Iterator[None]:
    before = os.environ.get(name)
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before


@contextmanager
def _client(environments: list[dict[str, str]], threads: int | None) -> Iterator[Client]:
    cores = str(threads or max(1, dask.system.CPU_COUNT // len(environments)))
    shared = {"nthreads": 1, "host": _LOOPBACK, "dashboard_address": f"{_LOOPBACK}:0"}
    shared |= {"memory_limit": MEMORY_LIMIT // len(environments), "silence_logs": logging.ERROR}
    nanny = _CardNanny if _CARDS in environments[0] else Nanny
    shared |= {"turn": asyncio.Lock()} if nanny is _CardNanny else {}
    workers = {
        number: {"cls": nanny, "options": shared | {"env": own | dict.fromkeys(_THREAD_VARIABLES, cores)}}
        for number, own in enumerate(environments)
    }
    scheduler = {"cls": Scheduler, "options": {"host": _LOOPBACK, "dashboard_address": f"{_LOOPBACK}:0"}}
    before = dict(os.environ)
    try:
        # A nanny sets these in this process too, for its worker to inherit.
        with (
            dask.config.set({f"distributed.nanny.pre-spawn-environ.{name}": cores for name in _THREAD_VARIABLES}),
            SpecCluster(workers, scheduler, silence_logs=logging.ERROR) as cluster,
            Client(cluster) as client,
        ):
            client.wait_for_workers(len(workers))
            yield client
    finally:
        os.environ.clear()
        os.environ.update(before)
