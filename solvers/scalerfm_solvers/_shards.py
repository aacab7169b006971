"""Shards: blocks of rows that can be read again and again, always in the same order.

Every pass over the data is a pure function of one block, given to `map`, `reduce` or `partition`. An
implementation need only yield its blocks; one that runs elsewhere overrides those three as well.
"""

import functools
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor

from scalerfm_solvers._rows import Rows, uniform

BLOCK_ROWS = 1 << 16

B = TypeVar("B")
T = TypeVar("T")


class Shards(ABC, Generic[B]):
    """At least one block. A block may be empty."""

    @abstractmethod
    def __iter__(self) -> Iterator[B]: ...

    def map(self, function: Callable[[B], T]) -> "Shards[T]":
        """Apply a function to each block, lazily and afresh on every pass."""
        return _Mapped(self, function)

    def reduce(self, function: Callable[[B], T], combine: Callable[[T, T], T] = operator.add) -> T:
        """Combine the blocks' results from left to right, so that rounding is always the same."""
        return functools.reduce(combine, (function(block) for block in self))

    def cache(self) -> "Shards[B]":
        """Compute the blocks once and keep them."""
        return MemoryShards(self)

    def then(self, other: "Shards[B]") -> "Shards[B]":
        """These blocks, followed by the other's."""
        return _Chained(self, other)

    def partition(self: "Shards[Rows]", key: Callable[[Rows], Tensor], parts: int) -> "Shards[Rows]":
        """Regroup into one block for each key from 0 to parts - 1. Rows keep their order within a block."""
        pieces: list[list[Rows]] = [[] for _ in range(parts)]
        for block in self:
            keys = key(block)
            ordered, start = block[keys.argsort(stable=True)], 0
            for part, count in zip(pieces, keys.bincount(minlength=parts).tolist(), strict=True):
                part.append(ordered[start : start + count])
                start += count
        return MemoryShards(pieces).map(Rows.concatenate)


class MemoryShards(Shards[B]):
    def __init__(self, blocks: Iterable[B]) -> None:
        self._blocks = list(blocks)

    def __iter__(self) -> Iterator[B]:
        return iter(self._blocks)


class _Mapped(Shards[T], Generic[B, T]):
    def __init__(self, source: Shards[B], function: Callable[[B], T]) -> None:
        self._source, self._function = source, function

    def __iter__(self) -> Iterator[T]:
        return map(self._function, self._source)


class _Chained(Shards[B]):
    def __init__(self, *parts: Shards[B]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[B]:
        return itertools.chain(*self._parts)


class _Slices(MemoryShards[Rows]):
    def __init__(self, whole: Rows, block_rows: int) -> None:
        super().__init__(whole[start : start + block_rows] for start in range(0, len(whole) or 1, block_rows))
        self.whole = whole


def in_blocks(rows: Rows, block_rows: int = BLOCK_ROWS) -> Shards[Rows]:
    return _Slices(rows, block_rows)


def gather(shards: Shards[Rows]) -> Rows:
    """All the rows in one block. Undoing `in_blocks` copies nothing."""
    return shards.whole if isinstance(shards, _Slices) else Rows.concatenate(shards.reduce(lambda block: [block]))


def sample(shards: Shards[Rows], count: int, seed: int) -> Rows:
    """At most ``count`` rows in random order, so that each prefix is a sample too.

    These are the rows with the smallest hash of (seed, position), whichever way the table is cut into blocks.
    """

    def draws(rows: Rows) -> Tensor:
        return torch.from_numpy(uniform(rows.position.cpu().numpy(), seed))

    def smallest(a: Tensor, b: Tensor) -> Tensor:
        both = torch.cat([a, b])
        return both.topk(count, largest=False, sorted=False).values if len(both) > 2 * count else both

    lowest = shards.reduce(draws, smallest).sort().values[:count]
    bound = float(lowest[-1]) if len(lowest) else -1.0
    chosen = gather(shards.map(lambda rows: rows[draws(rows) <= bound]))
    return chosen[draws(chosen).argsort()[:count]]


def capped(shards: Shards[Rows], count: int | None, seed: int) -> Shards[Rows]:
    """A sample of the shards, or with ``count=None`` all of them."""
    return shards if count is None else in_blocks(sample(shards, count, seed))
