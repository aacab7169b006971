"""Rows packed side by side, so that one read fetches all of a row, from memory or from a file."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from scalerfm_solvers._machine import Array, compiled
from scalerfm_solvers._shards import Folder, Rows

# A record is these 8-byte fields, and then the float32 coordinates.
_FIELDS = {
    "y": torch.float64,
    "weight": torch.float64,
    "position": torch.int64,
    "identity": torch.int64,
    "group": torch.int64,
    "time": torch.float64,
    "baseline": torch.float64,
}

_sharing_files = ContextVar("sharing files", default=False)


def record_words(d: int) -> int:
    return len(_FIELDS) + (d + 1) // 2


def pack(rows: Rows) -> Tensor:
    """(n, words) int64, on the rows' device. Levels are left out: they are already in the coordinates."""
    d = rows.x.shape[1]
    records = rows.position.new_zeros(len(rows), record_words(d))
    views = unpack(records, d)
    for name in ("x", *_FIELDS):
        getattr(views, name).copy_(getattr(rows, name))
    return records


def unpack(records: Array | Tensor, d: int) -> Rows:
    """Views of records of shape (..., words)."""
    words = records if isinstance(records, Tensor) else torch.from_numpy(records)
    fields = {name: words.view(dtype)[..., place] for place, (name, dtype) in enumerate(_FIELDS.items())}
    x = words.view(torch.float32)[..., 2 * len(_FIELDS) :][..., :d]
    return Rows(x=x, levels=x.new_empty(*x.shape[:-1], 0, dtype=torch.int32), **fields)


class RecordFile:
    """Records that stay on disk. They are read and not mapped, since mapped pages count as resident memory."""

    def __init__(self, path: Path, offset: int, shape: tuple[int, int], owner: Folder | None = None) -> None:
        self.path, self.offset, self.shape, self._owner = path, offset, shape, owner
        self._descriptor = os.open(path, os.O_RDONLY)  # held open, so that a model outlives the removal of its folder
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        start, end, _ = rows.indices(len(self))
        return self.runs(np.array([start]), np.array([end]))

    def __reduce__(self) -> tuple[Any, ...]:
        """An ordinary pickle may outlive the file, so it takes the records with it."""
        return (RecordFile, (self.path, self.offset, self.shape)) if _sharing_files.get() else (np.asarray, (self[:],))

    def runs(self, starts: Array, ends: Array) -> Array:
        """The records from each start to its end, one run after another."""
        out, size = np.empty((int((ends - starts).sum()), self.shape[1]), np.int64), 8 * self.shape[1]
        offsets, counts, free = self.offset + size * starts, size * (ends - starts), out.reshape(-1).view(np.uint8)
        if _read(self._descriptor, offsets, counts, free) < len(free):
            raise OSError(f"{self.path} has been cut short, or cannot be read. Copy the model, or fit it, again.")
        return out


_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))


@compiled
def _read(descriptor: int, offsets: Array, counts: Array, out: Array) -> int:
    """The bytes read before any failure. Compiled, since each query takes dozens of reads that would need the GIL."""
    filled = 0
    for run in range(len(offsets)):
        start, end = filled, filled + counts[run]
        while filled < end:
            read = _pread(descriptor, out[filled:].ctypes.data, end - filled, offsets[run] + filled - start)
            if read <= 0:
                return filled
            filled += read
    return filled


@contextmanager
def sharing_files() -> Iterator[None]:
    """Pickle record files by their path, for a process that sees the same storage."""
    token = _sharing_files.set(True)
    try:
        yield
    finally:
        _sharing_files.reset(token)
