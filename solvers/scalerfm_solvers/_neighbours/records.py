"""Rows packed side by side, so that one read fetches all of a row, from memory or from a file."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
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

WORD_BYTES = 8  # an int64

# A record is a word for each of these fields, and then the float32 coordinates, two to a word.
# With t outputs, t words of y and t of the baseline follow, and stand in for those two fields.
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


def record_words(rows: Rows) -> int:
    """The width of these rows' records."""
    return _leading_words(rows.x.shape[-1]) + (2 * rows.y.shape[-1] if rows.several else 0)


def _leading_words(d: int) -> int:
    return len(_FIELDS) + (d + 1) // 2


def pack(rows: Rows) -> Tensor:
    """(n, words) int64, on the rows' device. Levels are left out: the coordinates hold them."""
    records = rows.position.new_zeros(len(rows), record_words(rows))
    views = unpack(records, rows.x.shape[1])
    for name in ("x", *_FIELDS):
        getattr(views, name).copy_(getattr(rows, name))
    return records


def unpack(records: Array | Tensor, d: int) -> Rows:
    """Views of records of shape (..., words)."""
    words = records if isinstance(records, Tensor) else torch.from_numpy(records)
    fields = {name: words.view(_FIELDS[name])[..., place] for place, name in enumerate(_FIELDS)}
    if words.shape[-1] > _leading_words(d):
        outputs = words.view(torch.float64)[..., _leading_words(d) :]
        fields["y"], fields["baseline"] = outputs.chunk(2, -1)
    x = words.view(torch.float32)[..., 2 * len(_FIELDS) :][..., :d]
    return Rows(x=x, levels=x.new_empty(*x.shape[:-1], 0, dtype=torch.int32), **fields)


class StoredRecords(ABC):
    """Records that are not in this process's memory. A slice of them is an array."""

    shape: tuple[int, int]

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return WORD_BYTES * self.shape[0] * self.shape[1]

    @abstractmethod
    def __getitem__(self, rows: slice) -> Array: ...

    @abstractmethod
    def runs(self, starts: Array, ends: Array) -> Array:
        """The records from each start to its end, one run after another. The runs are in order."""

    def __reduce__(self) -> tuple[Any, ...]:
        """An ordinary pickle may outlive the storage, so it takes the records with it."""
        return self._by_reference() if _sharing_files.get() else (np.asarray, (self[:],))

    @abstractmethod
    def _by_reference(self) -> tuple[Any, ...]: ...


class RecordFile(StoredRecords):
    """Records that stay on disk. They are read, since mapped pages would count as resident memory.

    The file is held open, so that a model outlives the removal of its folder.

    Args:
        path: The file.
        offset: The bytes before the first record.
        shape: The records, and the words of each.
        owner: A scratch folder that must last as long as this does.
    """

    def __init__(
        self, path: Path, offset: int, shape: tuple[int, int], owner: Folder | None = None
    ) -> None:
        self.path = path
        self.offset = offset
        self.shape = shape
        self._owner = owner
        self._file = Path(path).open("rb")  # noqa: SIM115
        self._seeking = threading.Lock()
        weakref.finalize(self, self._file.close)

    def __getitem__(self, rows: slice) -> Array:
        start, end, _ = rows.indices(len(self))
        return self.runs(np.array([start]), np.array([end]))

    def _by_reference(self) -> tuple[Any, ...]:
        return RecordFile, (self.path, self.offset, self.shape)

    def runs(self, starts: Array, ends: Array) -> Array:
        """One read a run."""
        lengths = (ends - starts).astype(np.int64)
        record_bytes = WORD_BYTES * self.shape[1]
        offsets = self.offset + record_bytes * starts.astype(np.int64)
        records = np.empty((lengths.sum(), self.shape[1]), np.int64)
        out = records.reshape(-1).view(np.uint8)
        if hasattr(os, "pread"):
            filled = _pread_runs(self._file.fileno(), offsets, record_bytes * lengths, out)
        else:
            filled = self._seek_runs(offsets, record_bytes * lengths, out)
        if filled < len(out):
            remedy = "Copy the model, or fit it, again."
            raise OSError(f"{self.path} has been cut short, or cannot be read. {remedy}")
        return records

    def _seek_runs(self, offsets: Array, counts: Array, out: Array) -> int:
        """As `_pread_runs`, for Windows. Threads share the file's position, so they take turns."""
        filled = 0
        with self._seeking:
            for offset, count in zip(offsets.tolist(), counts.tolist(), strict=True):
                self._file.seek(offset)
                filled += self._file.readinto(out[filled : filled + count].data)
        return filled


# POSIX's pread(descriptor, buffer, count, offset). It is looked up only when a caller is compiled.
_PREAD_SIGNATURE = types.intp(types.intc, types.uintp, types.uintp, types.int64)
_pread = types.ExternalFunction("pread", _PREAD_SIGNATURE)


@compiled
def _pread_runs(descriptor: int, offsets: Array, counts: Array, out: Array) -> int:
    """Fill ``out`` with the bytes at each offset, and return how many came before any failure.

    Compiled, since each query takes dozens of reads, and in Python each would need the GIL.
    """
    filled = 0
    for run in range(len(offsets)):
        offset = offsets[run]
        end = filled + counts[run]
        while filled < end:
            read = _pread(descriptor, out[filled:].ctypes.data, end - filled, offset)
            if read <= 0:
                return filled
            filled += read
            offset += read
    return filled


@contextmanager
def sharing_files() -> Iterator[None]:
    """Pickle stored records by reference, for a process that sees the same storage."""
    token = _sharing_files.set(True)
    try:
        yield
    finally:
        _sharing_files.reset(token)
