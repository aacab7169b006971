"""Where the passes over shards run, and where their blocks are kept. This runner is the calling process."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from scalerfm_solvers._machine import available_threads
from scalerfm_solvers._shards.scratch import Folder

FAN_IN = 8  # of the tree in which results are combined
_BYTES_A_BLOCK = 5e8

T = TypeVar("T")


class Part(NamedTuple):
    """Consecutive blocks that are best read together. Loading is pure, so it can be repeated anywhere."""

    load: Callable[[], Iterable[Any]]
    n_blocks: int


@dataclass(frozen=True)
class Runner:
    scratch: Folder | None = None  # None keeps blocks in memory
    spare_bytes: float = 1e9  # what a task may take, where it has the choice

    @property
    def remote(self) -> bool:
        return False

    @property
    def cores(self) -> int:
        return available_threads()

    @property
    def blocks_at_once(self) -> int:
        """As many as the memory has room to work on."""
        return 1 + int(self.spare_bytes // _BYTES_A_BLOCK)

    def stream(self, parts: Sequence[Part], advance: Callable[[int], object]) -> Iterator[Any]:
        """Every block, in order. ``advance`` is told of those that are done."""
        for number, block in enumerate(block for part in parts for block in part.load()):
            yield block
            advance(1)
            if self.scratch is not None and number % FAN_IN == FAN_IN - 1:
                release_freed_memory()

    def fold(self, parts: Sequence[Part], combine: Callable[[T, T], T], advance: Callable[[int], object]) -> T:
        results: Iterator[T] = self.stream(parts, advance)
        return fold_tree(results, combine)

    def call(self, function: Callable[[], T]) -> T:
        """Run one piece of work where the passes run."""
        results: list[T] = list(self.stream([Part(lambda: [function()], 1)], lambda _: None))
        return results[0]


IN_MEMORY = Runner()


def fold_tree(values: Iterable[T], combine: Callable[[T, T], T]) -> T:
    """Fold each `FAN_IN` values from the left, then each `FAN_IN` of those results, and so on.

    Every runner combines in this one order, so they all round alike. Only one result a level is held.
    """
    pending: list[tuple[int, int, T]] = []  # (level, members, their fold), with the highest level first
    for value in values:
        level = 0
        while True:
            members = 1
            if pending and pending[-1][0] == level:
                _, earlier, folded = pending.pop()
                members, value = earlier + 1, combine(folded, value)
            if members < FAN_IN:
                break
            level += 1
        pending.append((level, members, value))
    return functools.reduce(lambda right, left: combine(left, right), (entry[2] for entry in reversed(pending)))


def release_freed_memory() -> None:
    """glibc keeps what earlier blocks and stages have freed, and that counts as resident memory."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)
