"""One array in one .npy file, with a checksum. Nothing is pickled."""

import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from scalerfm_solvers._machine import Array
from scalerfm_solvers._neighbours import RecordFile
from scalerfm_solvers._shards import BLOCK_ROWS, Folder

# Larger files are mapped, and smaller ones read: each mapping holds a file descriptor, and a
# calibration by group has thousands of arrays. The exact size is arbitrary.
MAPPED_BYTES = 1 << 18
_CHUNK_BYTES = 1 << 20  # checksummed at a time: arbitrary


class _SummingWriter:
    """A file that keeps the checksum of what it is given.

    NumPy writes to a real file through C's buffers, which lose the error of a full disk.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.name = Path(file.name).name
        self.checksum = 0

    def write(self, content: bytes | memoryview) -> None:
        self._file.write(content)
        self.checksum = zlib.crc32(content, self.checksum)


def save_array(array: Array | RecordFile, file: Path) -> int:
    """Returns the checksum. The order in memory is kept, since it decides how a product rounds."""
    with file.open("wb") as handle:
        writer = _SummingWriter(handle)
        if isinstance(array, RecordFile):
            _copy_records(array, writer)
        else:
            np.save(writer, array, allow_pickle=False)
    return writer.checksum


def load_array(file: Path, checksum: int) -> Array:
    """A large array is mapped copy-on-write, so the file may be read-only, and is never changed."""
    check_file(file, checksum)
    mapped = file.stat().st_size > MAPPED_BYTES
    return np.asarray(np.load(file, mmap_mode="c" if mapped else None, allow_pickle=False))


def check_file(file: Path, checksum: int) -> None:
    if _checksum(file) != checksum:
        raise ValueError(f"{file.name} has been cut short or altered")


def as_record_file(mapped: Any, owner: Folder | None = None) -> RecordFile:
    """The records that `load_array` mapped, to be read from their file instead."""
    mapping = mapped.base
    return RecordFile(Path(mapping.filename), mapping.offset, mapping.shape, owner)


def _copy_records(records: RecordFile, writer: _SummingWriter) -> None:
    header = {"descr": "<i8", "fortran_order": False, "shape": records.shape}
    np.lib.format.write_array_header_1_0(writer, header)
    for start in range(0, len(records), BLOCK_ROWS):
        writer.write(records[start : start + BLOCK_ROWS].data)


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as handle:
        while chunk := handle.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
