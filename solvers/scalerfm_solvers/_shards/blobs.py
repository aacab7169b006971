"""Blobs: bytes that are written once and read by range, from memory, a file, a worker or a URL.

Whatever is kept between passes is a blob: encoded blocks, the pieces of a shuffle, and the shards of
an index. `pickled` lays out objects so that each can be read alone, and its arrays without a copy.
"""

import itertools
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from scalerfm_solvers._machine import Array

Chunks: TypeAlias = Sequence[Any]  # contiguous buffers, which make a blob end to end

_OFFSET = np.dtype("<i8")
_ALIGNMENT = 64  # bytes, as Arrow likes its buffers

T = TypeVar("T")


class Blob(ABC):
    size: int
    owner: object = None  # whose removal would take the bytes with it
    on_workers = False  # so that this process reads it only by asking one
    distant = False  # any process can fetch it, but too slowly for many small reads

    @abstractmethod
    def read(self, start: int = 0, end: int | None = None) -> Array:
        """As uint8, which may be the blob's own memory."""

    def at_hand(self) -> Path | Array:
        """The bytes, where many small reads are quick."""
        return self.read()

    def beside(self, work: Callable[[], T]) -> T:
        """Run work that will `visit` this blob and its like, wherever that is cheapest."""
        return work()

    @classmethod
    def visit(
        cls, blobs: Sequence[Self], request: Callable[[list[int]], Callable[[list["Blob"]], T]]
    ) -> list[T]:
        """Take work to the blobs. There is one result from each place that holds some of them.

        ``request`` gets the numbers of one place's blobs, and gives what to do with them there.
        """
        return [request(list(range(len(blobs))))(list(blobs))]


class Store(Protocol):
    """A folder for blobs, which is removed with the last reference to it or to any of them."""

    def subfolder(self) -> "Store": ...

    def write(self, chunks: Chunks) -> Blob:
        """Under a new name, so that a task which runs twice writes two."""


class InMemory(Blob):
    def __init__(self, content: Array) -> None:
        self._content = content
        self.size = len(content)

    def read(self, start: int = 0, end: int | None = None) -> Array:
        return self._content[start:end]


class InFile(Blob):
    def __init__(self, path: Path, size: int, owner: object = None) -> None:
        self.path = path
        self.size = size
        self.owner = owner

    def read(self, start: int = 0, end: int | None = None) -> Array:
        content = np.empty((self.size if end is None else end) - start, np.uint8)
        with self._open() as file:
            file.seek(start)
            if file.readinto(content.data) < len(content):
                raise OSError(f"{self.path} has been cut short.")
        return content

    def at_hand(self) -> Path:
        return self.path

    def _open(self) -> BufferedReader:
        try:
            return self.path.open("rb")
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self.path} has been removed, or a worker cannot see it. Keep `scratch_dir` and a "
                "loaded model in place. If some workers can see those folders, all of them must."
            ) from None


def as_bytes(buffer: Any) -> Array:
    if isinstance(buffer, np.ndarray):
        return np.ascontiguousarray(buffer).reshape(-1).view(np.uint8)
    return np.frombuffer(buffer, np.uint8)


def end_to_end(chunks: Chunks) -> Array:
    return np.concatenate([np.empty(0, np.uint8), *map(as_bytes, chunks)])


def pickled(items: Iterable[Any], dumps: Callable[..., bytes] = pickle.dumps) -> Chunks:
    """A table of the items, and for each a table of its pickle and its arrays' buffers."""

    def frames(item: Any) -> Chunks:
        buffers: list[pickle.PickleBuffer] = []
        head = dumps(item, protocol=5, buffer_callback=buffers.append)
        return _table([[head], *([buffer.raw()] for buffer in buffers)])

    return _table(list(map(frames, items)))


def unpickled(blob: Blob, place: int = 0) -> Any:
    """One of the items that were `pickled`. Its arrays are aligned, wherever the blob's bytes lie."""
    entry = (1 + 2 * place) * _OFFSET.itemsize
    start, end = blob.read(entry, entry + 2 * _OFFSET.itemsize).view(_OFFSET).tolist()
    numbers = np.require(blob.read(start, end).view(_OFFSET), requirements="A")
    content = numbers.view(np.uint8)
    extents = numbers[1 : 1 + 2 * numbers[0]].reshape(-1, 2).tolist()
    head, *buffers = (content[first:last].data for first, last in extents)
    return pickle.loads(head, buffers=buffers)


def _table(entries: list[Chunks]) -> Chunks:
    """The number of entries, the start and the end of each, and then the entries, all aligned."""
    header = np.full(1 + 2 * len(entries), len(entries), _OFFSET)
    chunks: list[Any] = []
    filled = 0
    for place, entry in enumerate(itertools.chain([[header]], entries), -1):
        size = sum(memoryview(chunk).nbytes for chunk in entry)
        if place >= 0:
            header[1 + 2 * place : 3 + 2 * place] = filled, filled + size
        padding = bytes(-size % _ALIGNMENT)
        chunks += [*entry, padding]
        filled += size + len(padding)
    return chunks
