"""Sending one large object to many tasks.

It is kept as a blob, which each worker reads once. As a task's argument it would pass through the
scheduler once for each task, and as an input it would draw them all to the worker that had it first.
"""

import functools
import io
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import cloudpickle
import torch
from torch import Tensor

from scalerfm_dask._held import Held
from scalerfm_solvers._neighbours import Neighbours, sharing_files
from scalerfm_solvers._shards import Blob, InMemory, Runner, end_to_end, pickled, unpickled

_INLINE_BYTES = 1 << 18  # that all the tasks together may as well carry themselves: arbitrary

_opening = threading.Lock()


# The arguments from which a worker is to put an index together.
PartsOf: TypeAlias = Callable[[Neighbours], tuple[Any, ...]]


@dataclass(frozen=True)
class SentBefore:
    """Stands in a broadcast for an object that the workers hold, and arrives as that object."""

    blob: Blob
    place: int  # among the items that were pickled into it

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickled, (self.blob, self.place)


def _own_parts(index: Neighbours) -> tuple[Any, ...]:
    return index.cells, index.leaves, index.starts, index.records, index.older


@dataclass(frozen=True)
class Broadcast:
    """A small handle on the pickled object, which tasks take as an argument."""

    name: str
    blob: Blob = field(compare=False)
    named: tuple[Held, ...] = field(default=(), compare=False)  # the blobs that the object names

    @classmethod
    def of(
        cls,
        content: object,
        runner: Runner,
        n_tasks: float,
        parts_of: PartsOf = _own_parts,
    ) -> Self:
        named: list[Held] = []

        def dumps(item: object, **options: Any) -> bytes:
            _Pickler(buffer := io.BytesIO(), parts_of, named, **options).dump(item)
            return buffer.getvalue()

        with sharing_files():
            chunks = pickled([content], dumps)
        if n_tasks * sum(memoryview(chunk).nbytes for chunk in chunks) <= _INLINE_BYTES:
            blob: Blob = InMemory(end_to_end(chunks))
        else:
            (blob,) = runner.accept([chunks])
        return cls(uuid.uuid4().hex, blob, tuple(named))

    def __reduce__(self) -> tuple[Any, ...]:
        return Broadcast, (self.name, self.blob)

    @property
    def is_lost(self) -> bool:
        """Whether the cluster has given up some part of it, as after a restart."""
        return any(isinstance(blob, Held) and blob.is_lost for blob in (self.blob, *self.named))

    def open(self) -> Any:
        """A worker unpickles it once, so that its tasks also share whatever the content caches."""
        with _opening:
            return _opened(self)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        file: io.BytesIO,
        parts_of: PartsOf,
        named: list[Held],
        **options: Any,
    ) -> None:
        super().__init__(file, **options)
        self._parts_of = parts_of
        self._named = named

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not value.is_cpu:  # a worker's cards are not the driver's
            return torch.from_numpy, (value.detach().cpu().numpy(),)
        if isinstance(value, Neighbours):
            return Neighbours, self._parts_of(value)
        if isinstance(value, Held):
            self._named.append(value)
        return super().reducer_override(value)


@functools.lru_cache(maxsize=2)  # each may hold a whole model; two lets two callers share a worker
def _opened(broadcast: Broadcast) -> Any:
    return unpickled(broadcast.blob)
