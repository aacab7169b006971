"""Sending one large object to many tasks.

It travels as a file in the shared scratch folder. Scattered data would die with its worker, and an
object in the task graph would pass through the scheduler once for each task.
"""

import functools
import io
import pickle
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle
import torch
from torch import Tensor

from scalerfm_solvers._neighbours import sharing_files
from scalerfm_solvers._shards import Folder, Stored


@dataclass(frozen=True)
class Broadcast:
    """A small handle on the pickled object, which tasks take as an argument."""

    stored: Stored

    @classmethod
    def of(cls, content: object, folder: Folder) -> Self:
        buffer = io.BytesIO()
        with sharing_files():
            _HostPickler(buffer).dump(content)
        return cls(folder.write([buffer.getvalue()]))

    def open(self) -> Any:
        """A worker unpickles it once, so that its tasks also share whatever the content caches."""
        return _opened(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Broadcast) and self.stored.name == other.stored.name

    def __hash__(self) -> int:
        return hash(self.stored.name)


class _HostPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Tensors arrive on the host, since a worker's cards are not the driver's."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not value.is_cpu:
            return torch.from_numpy, (value.detach().cpu().numpy(),)
        return super().reducer_override(value)


@functools.lru_cache(maxsize=2)  # each may hold a whole model; two lets two callers share a worker
def _opened(broadcast: Broadcast) -> Any:
    return pickle.loads(broadcast.stored.read())
