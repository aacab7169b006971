"""A task's calls to the workers that hold data, for work that is smaller than the data is.

Dask would bring a task every one of its inputs whole. A search needs a few rows of each shard, and
a shuffle one piece of each block, so those tasks ask the holders instead. The driver keeps the
data's futures, and so Dask computes again whatever a lost worker held.
"""

import asyncio
import time
import weakref
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

import cloudpickle

from distributed import secede
from scalerfm_dask._internals import (
    Key,
    call_peer,
    holders_of,
    is_alive,
    on_loop,
    task_states,
    teach_peer,
)
from scalerfm_solvers._machine import Array, own_threads, plain_torch
from scalerfm_solvers._shards import InMemory, end_to_end, pickled, unpickled

Work: TypeAlias = Callable[[list[Any]], Any]  # on the values of some keys

_VISIT = "scalerfm_visit"  # the name of the call

# Seconds, and all arbitrary.
_POLL = 0.1  # while data is computed again
_CHECK = 2.0  # between checks that a worker which has yet to answer is still there
_PATIENCE = 600.0  # with one that cannot be reached: twice what Dask takes to give it up for dead

T = TypeVar("T")

_peers: "weakref.WeakKeyDictionary[Any, Peers]" = weakref.WeakKeyDictionary()


class Moved(BaseException):
    """The data is not where it was. This is no error, so nothing on the way up may take it for one."""

    def __init__(self, keys: Collection[Key]) -> None:
        self.keys = list(keys)


class NotRecomputedError(OSError):
    """The task with this key has failed, and its own error is the one to show."""

    def __init__(self, key: Key) -> None:
        super().__init__(key)
        self.key = key


class Peers:
    """What one worker knows of the others. Coroutines run on its event loop, and the rest in tasks."""

    def __init__(self, worker: Any) -> None:
        self._worker = weakref.proxy(worker)
        self._holders: dict[Key, str] = {}
        self._serving: set[str] = set()
        self._silent_since: dict[str, float] = {}

    @staticmethod
    def of(worker: Any) -> "Peers":
        return _peers.get(worker) or _peers.setdefault(worker, Peers(worker))

    def locate(self, keys: list[Key]) -> tuple[dict[Key, Any], dict[Key, str]]:
        """The values that this worker has, and an address for each other one of the distinct keys."""
        own, holders = self._started(self._locate(keys)).result()
        if len(own) + len(holders) < len(keys):
            raise Moved(keys)
        return own, holders

    def ask(self, address: str, keys: list[Key], work: Work) -> Callable[[], Any]:
        """Start work on another worker. Gives a function that waits for the result."""
        request = end_to_end(pickled([(keys, work)], cloudpickle.dumps))
        answer = self._started(self._ask(address, request))

        def result() -> Any:
            if (content := answer.result()) is None:
                raise Moved(keys)
            value, error = unpickled(InMemory(content))
            if error is not None:
                raise error
            return value

        return result

    def await_return(self, keys: list[Key]) -> None:
        """The task gives up its place among the threads for good, since these keys may need it."""
        secede()
        while True:
            time.sleep(_POLL)
            states = self._started(self._states(keys)).result()
            if failed := [key for key in keys if states[key] == "erred"]:
                raise NotRecomputedError(failed[0])
            if None in states.values():
                raise ConnectionError(
                    "The cluster no longer holds this model's rows, as after a restart. "
                    "Load or fit the model again."
                )
            if set(states.values()) == {"memory"}:
                return

    def _started(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return on_loop(self._worker, coroutine)

    async def _states(self, keys: list[Key]) -> dict[Key, str | None]:
        self._holders.clear()
        return await task_states(self._worker, keys)

    async def _locate(self, keys: list[Key]) -> tuple[dict[Key, Any], dict[Key, str]]:
        data = self._worker.data
        own = {key: data[key] for key in keys if key in data}
        holders = {key: self._holders.get(key) for key in keys if key not in own}
        if unknown := [key for key, address in holders.items() if address is None]:
            found = await holders_of(self._worker, unknown)
            holders |= {key: next(iter(found[key]), None) for key in unknown}
        known = {key: address for key, address in holders.items() if address is not None}
        self._holders |= known
        return own, known

    async def _ask(self, address: str, request: Array) -> Array | None:
        """None if the worker or its data has gone."""
        call = asyncio.ensure_future(self._call(address, request))
        try:
            while not (await asyncio.wait([call], timeout=_CHECK))[0]:
                if not await is_alive(self._worker, address):
                    return None
            answer = call.result()
        except OSError as error:
            since = self._silent_since.setdefault(address, time.monotonic())
            if time.monotonic() - since > _PATIENCE:
                problem = f"The worker {self._worker.address} cannot reach the worker {address}."
                raise ConnectionError(f"{problem} Let workers connect to each other.") from error
            answer = None
        else:
            self._silent_since.pop(address, None)
        finally:
            call.cancel()
        if answer is None:
            self._serving.discard(address)  # another worker may have taken its address
        return answer

    async def _call(self, address: str, request: Array) -> Array | None:
        if address not in self._serving:
            await teach_peer(self._worker, address, _VISIT, _visit)
            self._serving.add(address)
        answer: Array | None = await call_peer(self._worker, address, _VISIT, request)
        return answer


async def _visit(worker: Any, request: Array) -> Array | None:
    """Do another worker's work on this one's data. None if that is no longer here."""
    keys, work = unpickled(InMemory(request))
    if not all(key in worker.data for key in keys):
        return None
    values = [worker.data[key] for key in keys]
    # On a thread of its own, since the worker's threads may all be waiting for answers too.
    return await asyncio.to_thread(_answer, work, values)


def _answer(work: Work, values: list[Any]) -> Array:
    try:
        with own_threads(), plain_torch():
            return end_to_end(pickled([(work(values), None)]))
    except Exception as error:  # which the caller raises
        return end_to_end(pickled([(None, error)]))
