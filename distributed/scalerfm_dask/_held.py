"""Blobs that are the results of tasks, so that Dask keeps them, spills them and recomputes them."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import cloudpickle

from distributed import Future, Reschedule, get_worker
from scalerfm_dask._internals import Key
from scalerfm_dask._peers import Moved, Peers
from scalerfm_dask._workers import Workers
from scalerfm_solvers._machine import Array, Notice, own_threads, plain_torch, warn
from scalerfm_solvers._shards import Blob, InMemory

T = TypeVar("T")


@dataclass(frozen=True)
class Holding:
    """The result of a task whose blobs stay on its worker."""

    contents: list[Array]
    notes: list[Any] | None = None
    notices: list[Notice] = field(default_factory=list)
    checksum: int | None = None  # if a second run of the task may give other contents

    @classmethod
    def checked(cls, content: Array) -> Self:
        return cls([content], checksum=zlib.crc32(content.data))

    def __sizeof__(self) -> int:
        """By which Dask spills it, and takes tasks to it."""
        return sum(map(len, self.contents))


class Anchor(NamedTuple):
    """The driver's hold on a task's result."""

    future: Future
    workers: Workers
    lineage: object  # all that the task, or one before it, would ask for if it ran again


class _Task(NamedTuple):
    peers: Peers
    inputs: dict[Key, Holding]


_task: ContextVar[_Task | None] = ContextVar("task", default=None)


@dataclass(eq=False)
class Held(Blob):
    """One of a `Holding`'s blobs. A pickled copy is only its name."""

    key: Key
    place: int
    size: int
    checksum: int | None = None
    anchor: Anchor | None = None
    on_workers = True

    def __reduce__(self) -> tuple[Any, ...]:
        return Held, (self.key, self.place, self.size, self.checksum)

    @property
    def is_lost(self) -> bool:
        """Whether Dask has given it up, as after a restart. Only the driver can tell."""
        return self.anchor is not None and self.anchor.future.status in ("cancelled", "error")

    def read(self, start: int = 0, end: int | None = None) -> Array:
        (content,) = self.visit([self], lambda _: partial(_read, start, end))
        return content

    def beside(self, work: Callable[[], T]) -> T:
        if self.anchor is None:
            return work()
        workers = self.anchor.workers
        if workers.client.status != "running":
            raise ConnectionError(
                "These rows were held only by the workers of a cluster that has closed. Fit again, "
                "with a `scratch_dir` that has room for the model's index."
            )
        result: T = workers.result(
            workers.submit(partial(_run, cloudpickle.dumps(work)), pure=False)
        )
        return result

    @classmethod
    def visit(
        cls, blobs: Sequence[Self], request: Callable[[list[int]], Callable[[list[Blob]], T]]
    ) -> list[T]:
        """The other workers are asked first, and work while this one does its own share."""
        if blobs[0].anchor is not None:
            return blobs[0].beside(lambda: cls.visit(blobs, request))
        task = _task.get()
        assert task is not None
        keys = list(dict.fromkeys(blob.key for blob in blobs if blob.key not in task.inputs))
        own, holders = task.peers.locate(keys) if keys else ({}, {})
        own |= task.inputs

        by_holder: dict[str | None, list[int]] = defaultdict(list)
        for number, blob in enumerate(blobs):
            by_holder[holders.get(blob.key)].append(number)

        def plan(numbers: list[int]) -> tuple[list[Key], Callable[[list[Holding]], T]]:
            wanted = [blobs[number] for number in numbers]
            return [blob.key for blob in wanted], partial(_with_contents, wanted, request(numbers))

        awaited = [
            task.peers.ask(address, *plan(numbers))
            for address, numbers in by_holder.items()
            if address is not None
        ]
        results = []
        if None in by_holder:
            own_keys, work = plan(by_holder[None])
            results.append(work([own[key] for key in own_keys]))
        return [*results, *(result() for result in awaited)]


def held(anchors: Iterable[Anchor], advance: Callable[[int], object]) -> list[tuple[Blob, Any]]:
    """Wait for tasks that each give a `Holding`. All their blobs in order, each with its note."""
    summaries = [
        (anchor, anchor.workers.submit(_summary, anchor.future, pure=False)) for anchor in anchors
    ]
    kept: list[tuple[Blob, Any]] = []
    for anchor, summary in summaries:
        sizes, notes, notices, checksum = anchor.workers.result(summary)
        for notice in dict.fromkeys(notices):
            warn(*notice)
        for place, (size, note) in enumerate(zip(sizes, notes, strict=True)):
            kept.append((Held(anchor.future.key, place, size, checksum, anchor), note))
        advance(len(sizes))
    return kept


def as_task(work: Callable[[], T], inputs: dict[Key, Holding] | None = None) -> T:
    """Run a task's work, which may then read blobs. If any has moved, the task starts afresh."""
    peers = Peers.of(get_worker())
    token = _task.set(_Task(peers, inputs or {}))
    try:
        return work()
    except Moved as moved:
        keys = moved.keys
    finally:
        _task.reset(token)
    peers.await_return(keys)
    raise Reschedule


def _run(work: bytes) -> Any:
    with own_threads(), plain_torch():
        return as_task(cloudpickle.loads(work))


def _summary(holding: Holding) -> tuple[list[int], list[Any], list[Notice], int | None]:
    sizes = list(map(len, holding.contents))
    return sizes, holding.notes or [None] * len(sizes), holding.notices, holding.checksum


def _read(start: int, end: int | None, blobs: list[Blob]) -> Array:
    return blobs[0].read(start, end)


def _with_contents(
    blobs: Sequence[Held], work: Callable[[list[Blob]], T], holdings: list[Holding]
) -> T:
    pairs = list(zip(blobs, holdings, strict=True))
    if any(blob.checksum != holding.checksum for blob, holding in pairs):
        raise ValueError(
            "A partition of the Dask DataFrame was lost with its worker, and had other rows when "
            "it was computed again. Write the frame to Parquet, and give that."
        )
    return work([InMemory(holding.contents[blob.place]) for blob, holding in pairs])
