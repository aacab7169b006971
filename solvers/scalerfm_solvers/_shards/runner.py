"""Where the passes over shards run, and where their blocks are kept."""

import ctypes
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from scalerfm_solvers._machine import available_threads
from scalerfm_solvers._shards.blobs import Blob, Chunks, Store

FAN_IN = 8  # of the tree in which results are combined; arbitrary, but sums round by it
_BYTES_A_BLOCK = 5e8  # allowed for the work on one block, temporaries included; arbitrary
_BLOCKS_A_RELEASE = 8  # between calls of `release_freed_memory`; arbitrary

T = TypeVar("T")


class Part(NamedTuple):
    """Consecutive blocks that are best read together. Loading can be repeated anywhere."""

    load: Callable[[], Iterable[Any]]
    n_blocks: int
    needs: tuple[Blob, ...] = ()  # that it reads whole, so that it is best loaded where they lie

    def through(self, wrapper: Callable[..., Iterable[Any]], *arguments: Any) -> "Part":
        """The part whose blocks are ``wrapper(*arguments, load)``."""
        return self._replace(load=functools.partial(wrapper, *arguments, self.load))


@dataclass(frozen=True)
class Runner:
    """Makes passes in the calling process. A subclass makes them elsewhere, with the same results.

    It need only `stream` blocks in order, and `fold` results in the order of `fold_tree`.
    """

    scratch: Store | None = None  # None keeps blocks in memory, which may be the workers'
    spare_bytes: float = 1e9  # what a task may take, where it has the choice

    @property
    def remote(self) -> bool:
        """Whether parts are pickled, and loaded by other processes."""
        return False

    @property
    def in_memory(self) -> bool:
        """Whether blocks stay in this process as they are, and not as blobs."""
        return self.scratch is None and not self.remote

    @property
    def cores(self) -> int:
        """The threads that work on a pass, in all processes together."""
        return available_threads()

    @property
    def slots(self) -> int:
        """The parts that can be loaded at once."""
        return 1

    @property
    def blocks_at_once(self) -> int:
        """As many as the memory has room to work on."""
        return 1 + int(self.spare_bytes // _BYTES_A_BLOCK)

    def stream(self, parts: Sequence[Part], advance: Callable[[int], object]) -> Iterator[Any]:
        """Every block, in order. ``advance`` is told of those that are done."""
        blocks = (block for part in parts for block in part.load())
        for done, block in enumerate(blocks, 1):
            yield block
            advance(1)
            if self.scratch is not None and done % _BLOCKS_A_RELEASE == 0:
                release_freed_memory()

    def fold(
        self, parts: Sequence[Part], combine: Callable[[T, T], T], advance: Callable[[int], object]
    ) -> T:
        """Combine every block into one."""
        results: Iterator[T] = self.stream(parts, advance)
        return fold_tree(results, combine)

    def keep(
        self, parts: Sequence[Part], advance: Callable[[int], object]
    ) -> list[tuple[Blob, Any]]:
        """Each block is some chunks and a note. The chunks become a blob, and the note comes back."""
        assert self.scratch is not None
        folder = self.scratch.subfolder()
        kept = list(self.stream([part.through(_written, folder) for part in parts], advance))
        for blob, _ in kept:
            blob.owner = folder  # since a worker's copy of the folder only borrows it
        return kept

    def accept(self, contents: Iterable[Chunks]) -> list[Blob]:
        """Blobs that the passes can read, of what only this process has."""
        assert self.scratch is not None
        return list(map(self.scratch.subfolder().write, contents))

    def reaches(self, blob: Blob) -> bool:
        """Whether the passes can read it without this process's help."""
        return True

    def call(self, function: Callable[[], T]) -> T:
        """Run one piece of work where the passes run."""
        results: list[T] = list(self.stream([Part(lambda: [function()], 1)], lambda _: None))
        return results[0]


IN_MEMORY = Runner()


def _written(
    folder: Store, load: Callable[[], Iterable[tuple[Chunks, Any]]]
) -> Iterator[tuple[Blob, Any]]:
    return ((folder.write(chunks), note) for chunks, note in load())


@dataclass
class _Node(Generic[T]):
    """The fold of the children that a node of the tree has had so far."""

    level: int
    children: int
    value: T


def fold_tree(values: Iterable[T], combine: Callable[[T, T], T]) -> T:
    """Fold each `FAN_IN` values from the left, then each `FAN_IN` of those results, and so on.

    Every runner combines in this one order, so they all round alike. For n values it combines
    n - 1 times, and holds one result for each of the O(log n) levels.
    """
    unfinished: list[_Node[T]] = []  # with the highest level first
    for value in values:
        for level in itertools.count():
            children = 1
            if unfinished and unfinished[-1].level == level:
                children += unfinished[-1].children
                value = combine(unfinished.pop().value, value)
            if children < FAN_IN:
                unfinished.append(_Node(level, children, value))
                break
    lowest_first = (node.value for node in reversed(unfinished))
    return functools.reduce(lambda right, left: combine(left, right), lowest_first)


def release_freed_memory() -> None:
    """glibc keeps what earlier blocks and stages have freed, and that counts as resident memory."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):  # not in musl
        libc.malloc_trim(0)
