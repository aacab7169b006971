"""A cluster's workers, which may be late, may come and go, and may differ from each other."""

import asyncio
import concurrent.futures
import math
import os
import pickle
import re
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from distributed import Client, Future, KilledWorker, get_worker
from scalerfm_dask._internals import (
    check_client,
    check_worker,
    future_of,
    memory_limit,
    on_loop,
    task_slots,
)
from scalerfm_dask._peers import NotRecomputedError
from scalerfm_solvers._machine import available_threads

# Shows that we are waiting, for as long as its block lasts. It yields a way to refresh the display.
Waiting: TypeAlias = Callable[[], AbstractContextManager[Callable[[], object]]]

_PAUSE_SHARE = 0.8  # of its memory limit, at which Dask by default pauses a worker
_POLL_SECONDS = 0.5  # between looks at the cluster; arbitrary
_LOOPBACK = re.compile(r"inproc://|\w+://(127\.|\[::1\]|localhost:)")

T = TypeVar("T")

_supported: "weakref.WeakSet[Client]" = weakref.WeakSet()  # whose clusters have been checked


class Capacity(NamedTuple):
    """Of one worker."""

    task_bytes: float  # that one task may count on
    cores: int

    @classmethod
    def of(cls, worker: Any) -> "Capacity":
        tasks_at_once = task_slots(worker)
        limit = memory_limit(worker) or math.inf
        return cls(_PAUSE_SHARE * limit / tasks_at_once, tasks_at_once * available_threads())


@dataclass(eq=False)
class Workers:
    """Runs calls on whichever workers there are, provided that they have the driver's release."""

    client: Client
    release: str
    timeout: float  # seconds for which the cluster may be without workers
    waiting: Waiting

    def __post_init__(self) -> None:
        self._slots = 0
        self._counted = -math.inf

    def check_dask(self) -> None:
        """Refuse a release of Dask that lacks what this package uses. Each client is checked once."""
        if self.client not in _supported:
            self._check_client()
            check_client(self.client)
            self.ask_each(check_worker)
            _supported.add(self.client)

    def capacities(self) -> list[Capacity]:
        return self.ask_each(Capacity.of)

    def can_use(self, path: str, mode: int) -> bool:
        """Whether they all have that file or folder, with these rights of `os.access`."""
        return all(self.ask_each(partial(_can_use, path, mode)))

    def are_local(self) -> bool:
        """Whether they listen on loopback. If so, those that join later are on this machine too."""
        return all(self.ask_each(_is_on_loopback))

    def ask_each(self, question: Callable[[Any], T]) -> list[T]:
        """The `answers` of the workers that there are now, once there is one."""
        answers = self.answers(question).values()
        # A worker that cannot be reached is on its way out.
        reached = [answer for answer in answers if not isinstance(answer, OSError)]
        for answer in reached:
            if isinstance(answer, Exception):
                raise answer
        # An adaptive cluster starts workers for a task, and not for a client that waits.
        return reached or [self.result(self.submit(partial(_ask_own, question), pure=False))]

    def answers(self, question: Callable[[Any], T]) -> dict[str, Any]:
        """By address, a function of Dask's `Worker` on each, or its error. Each has its release checked."""
        call = pickle.dumps(question)

        async def ask(dask_worker: Any, guard: Any = _guard, release: str = self.release) -> Any:
            # On a thread, so that a slow answer does not stop the worker's heartbeat.
            return await asyncio.to_thread(guard, release, call, dask_worker)

        self._check_client()
        return dict(self.client.run(ask, on_error="return"))

    @property
    def slots(self) -> int:
        """The tasks that can run at once, as of a moment ago."""
        if time.monotonic() - self._counted > _POLL_SECONDS:
            self._slots = self._count_slots()
            self._counted = time.monotonic()
        return self._slots

    def submit(self, call: Callable[..., Any], *inputs: Future, **options: Any) -> Future:
        """A task that gives ``call(*inputs)``. The options are those of `Client.submit`."""
        return self.client.submit(_guard, self.release, pickle.dumps(call), *inputs, **options)

    def result(self, future: Future) -> Any:
        """Not by `Future.result` with a timeout, since each timeout would cancel the download."""

        async def download() -> Any:
            return await future

        self._check_client()
        arrival = on_loop(self.client, download())
        try:
            while not _comes_soon(arrival):
                if not self._count_slots():
                    self._await_workers(arrival)
            return arrival.result()
        except KilledWorker as error:
            raise ChildProcessError(
                "A task killed every worker that tried it, most likely by running out of memory. "
                "Give the workers more memory or fewer threads, or lower `memory_limit`."
            ) from error
        except NotRecomputedError as error:
            self.result(self.submit(bool, future_of(error.key, self.client), pure=False))
            raise
        except concurrent.futures.CancelledError:
            self._check_client()
            raise
        finally:
            if self.client.status == "running":  # or its loop may be closed
                arrival.cancel()
                # The client keeps a future's error, whose traceback would keep the call's rows.
                if future.status in ("error", "cancelled"):
                    future.release()

    def _await_workers(self, arrival: concurrent.futures.Future[Any]) -> None:
        """Dask would wait for ever, and in silence."""
        deadline = time.monotonic() + self.timeout
        with self.waiting() as refresh:
            while not (_comes_soon(arrival) or self._count_slots()):
                refresh()
                if time.monotonic() > deadline:
                    raise ConnectionError(
                        f"The Dask cluster has had no workers for {self.timeout:g} s. Start some, "
                        "or raise `worker_timeout` (--worker-timeout). With `checkpoint_dir`, "
                        "a fit resumes from its last finished stage."
                    )

    def _count_slots(self) -> int:
        self._check_client()
        with suppress(OSError):  # the scheduler is going, and the client has yet to notice
            return sum(self.client.nthreads().values())
        return 0

    def _check_client(self) -> None:
        if self.client.status != "running":
            cause = "The Dask client is closed, or has lost its scheduler."
            raise ConnectionError(f"{cause} Give a running client, or None.")


def own_capacity() -> Capacity:
    """Of the worker that runs this task."""
    return Capacity.of(get_worker())


def _ask_own(question: Callable[[Any], T]) -> T:
    return question(get_worker())


def _can_use(path: str, mode: int, worker: Any) -> bool:
    return os.access(path, mode)


def _is_on_loopback(worker: Any) -> bool:
    return bool(_LOOPBACK.match(worker.address))


def _comes_soon(arrival: concurrent.futures.Future[Any]) -> bool:
    # `wait` does not count a future that was cancelled before it ran.
    return bool(concurrent.futures.wait([arrival], _POLL_SECONDS).done) or arrival.done()


def _make_guard() -> Callable[..., Any]:
    """A nested function is pickled by value, so it also runs where there is no scalerfm."""

    def scalerfm_task(release: str, call: bytes, *inputs: Any) -> Any:
        import importlib
        import pickle

        import distributed

        try:
            found = f"scalerfm {importlib.import_module('scalerfm').__version__}"
        except ImportError:
            found = "no scalerfm"
        if found != f"scalerfm {release}":
            asked_directly = inputs and isinstance(inputs[0], distributed.Worker)
            worker = inputs[0] if asked_directly else distributed.get_worker()
            raise ImportError(
                f"The worker {worker.address} has {found}, but the driver has scalerfm {release}. "
                "Install that release on every worker."
            )
        return pickle.loads(call)(*inputs)

    return scalerfm_task


_guard = _make_guard()
