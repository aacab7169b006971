"""Shards: blocks of rows that can be read again and again, always in the same order.

Every pass over the data is a pure function of one block, given to `map`, `reduce` or `partition`. Blocks may
come from memory, Parquet or scratch files, and the `Runner` may be this process or a cluster. With `Cards`, each
block is worked on by a card, and what `reduce` and `gather` return lies on the first of them.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._machine import HOST, map_together, moved
from scalerfm_solvers._shards.cards import Cards
from scalerfm_solvers._shards.rows import Rows
from scalerfm_solvers._shards.runner import IN_MEMORY, Part, Runner
from scalerfm_solvers._shards.scratch import Folder, Stored

BLOCK_ROWS = 1 << 16

B = TypeVar("B")
T = TypeVar("T")


def _unwatched(blocks: int) -> None:
    pass


@dataclass(frozen=True)
class Shards(Generic[B]):
    """At least one block. A block may be empty."""

    parts: tuple[Part, ...]
    runner: Runner = IN_MEMORY
    advance: Callable[[int], object] = _unwatched  # called in this process, as blocks are finished
    cards: Cards | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Shards, (self.parts, self.runner, _unwatched, self.cards)

    @staticmethod
    def of(blocks: Iterable[T], runner: Runner = IN_MEMORY) -> "Shards[T]":
        """Blocks in memory. A remote runner sends all of them to each worker: use `on` for large ones."""
        return Shards(tuple(Part(partial(iter, (block,)), 1) for block in blocks), runner)

    @property
    def n_blocks(self) -> int:
        return sum(part.n_blocks for part in self.parts)

    def __iter__(self) -> Iterator[B]:
        return self.runner.stream(self.parts, self.advance)

    def map(self, function: Callable[[B], T]) -> "Shards[T]":
        """Apply a function to each block, lazily and afresh on every pass."""
        parts = tuple(Part(partial(_mapped, function, part.load), part.n_blocks) for part in self.parts)
        return Shards(parts, self.runner, self.advance, self.cards)

    def map_on_threads(self, function: Callable[[B], T], small: bool = False) -> "Shards[T]":
        """As `map`, for a function that cannot keep several threads busy by itself. See `map_together`."""
        if self.runner.remote or self.cards is not None:
            return self.map(function)

        def load() -> Iterator[T]:
            blocks = (block for part in self.parts for block in part.load())
            return map_together(function, blocks, self.runner.blocks_at_once, small)

        return Shards((Part(load, self.n_blocks),), self.runner, self.advance)

    def reduce(self, function: Callable[[B], T], combine: Callable[[T, T], T] = operator.add) -> T:
        """Combine the blocks' results, in an order that depends only on their number."""
        results = self.map(function)
        if self.cards is not None and not self.runner.remote:
            return self.cards.fold(results, combine)
        return self._delivered(self.runner.fold(results.parts, combine, self.advance))

    def reduce_on_threads(self, function: Callable[[B], T], combine: Callable[[T, T], T]) -> T:
        """As `reduce`, with the blocks shared out as in `map_on_threads`."""
        return self.map_on_threads(function).reduce(lambda result: result, combine)

    def cache(self) -> "Shards[B]":
        """Compute the blocks once and keep them: on their cards, in memory, or in the runner's scratch folder."""
        if self.cards is not None and not self.cards.resident:
            return self.on_host().cache().on_cards(self.cards)
        if self.cards is not None or self.runner.scratch is None:
            return replace(Shards.of(self, self.runner), cards=self.cards)
        folder = Folder(self.runner.scratch)
        return _from_files(self.map(lambda block: folder.write([block])), folder, self.runner)

    def on_cards(self, cards: Cards | None) -> "Shards[B]":
        """On every pass, send each block to its card, unless it is there already."""
        if cards is None:
            return self
        firsts = itertools.accumulate((part.n_blocks for part in self.parts), initial=0)
        parts = (
            Part(partial(_received, cards, first, part.load), part.n_blocks)
            for first, part in zip(firsts, self.parts, strict=False)
        )
        return replace(self, parts=tuple(parts), cards=cards)

    def on_host(self) -> "Shards[B]":
        return self if self.cards is None else replace(self.map(partial(moved, device=HOST)), cards=None)

    def _delivered(self, result: T) -> T:
        return result if self.cards is None else moved(result, self.cards.devices[0])

    def on(self, runner: Runner) -> "Shards[B]":
        """Hand blocks that only this process can read to another runner."""
        return replace(replace(self, runner=Runner(runner.scratch)).cache() if runner.remote else self, runner=runner)

    def then(self, other: "Shards[B]") -> "Shards[B]":
        """These blocks, followed by the other's."""
        return Shards(self.parts + other.parts, self.runner, cards=self.cards)

    def partition(self: "Shards[Rows]", key: Callable[[Rows], Tensor], n_keys: int) -> "Shards[Rows]":
        """Regroup into one block for each key from 0 to n_keys - 1. Rows keep their order within a block.

        Each block is first cut into a few ranges of keys, each of which fits in memory from all blocks together.
        """
        to_fit = 1 + int(8 * self.reduce(lambda rows: rows.nbytes) / self.runner.spare_bytes)
        n_ranges = min(n_keys, max(to_fit, min(self.n_blocks, 32)))
        edges = [n_keys * place // n_ranges for place in range(n_ranges + 1)]

        def cut(rows: Rows) -> list[tuple[Rows, Tensor]]:
            keys, order = key(rows).sort(stable=True)
            bounds = itertools.pairwise(torch.searchsorted(keys, torch.tensor(edges)).tolist())
            return [(rows[order[start:end]], keys[start:end].clone()) for start, end in bounds]

        readers: list[Callable[[int], tuple[Rows, Tensor]]]
        if self.runner.scratch is None:
            readers = [pieces.__getitem__ for pieces in self.map_on_threads(cut)]
        else:
            folder = Folder(self.runner.scratch)
            names = self.map_on_threads(lambda rows: folder.write(cut(rows)).name)
            readers = [Stored(folder, name).read for name in names]

        at_once = self.runner.blocks_at_once

        def regroup(place: int) -> Iterator[Rows]:
            pieces = [read(place) for read in readers]
            rows, keys = Rows.concatenate([rows for rows, _ in pieces]), torch.cat([keys for _, keys in pieces])
            del pieces
            count = edges[place + 1] - edges[place]
            own = (keys - edges[place]).numpy().astype(np.min_scalar_type(count))  # which NumPy sorts by radix
            members = torch.from_numpy(own.argsort(kind="stable")).split(np.bincount(own, minlength=count).tolist())
            return map_together(rows.__getitem__, members, at_once, small=True)

        parts = (Part(partial(regroup, place), edges[place + 1] - edges[place]) for place in range(n_ranges))
        return Shards(tuple(parts), self.runner)


def _mapped(function: Callable[[B], T], load: Callable[[], Iterable[B]]) -> Iterator[T]:
    return map(function, load())


def _received(cards: Cards, first: int, load: Callable[[], Iterable[B]]) -> Iterator[B]:
    return map(cards.receive, load(), itertools.count(first))


def _from_files(files: Iterable[Stored], folder: Folder, runner: Runner) -> Shards[T]:
    """A worker's handle only borrows the folder, so each is made again with the folder that owns the files."""
    return Shards.of([Stored(folder, file.name) for file in files], runner).map(Stored.read)


def in_blocks(rows: Rows, block_rows: int = BLOCK_ROWS) -> Shards[Rows]:
    return Shards.of(rows[start : start + block_rows] for start in range(0, len(rows) or 1, block_rows))


def gather(shards: Shards[Rows]) -> Rows:
    return shards._delivered(Rows.concatenate(list(shards)))


def thinned(shards: Shards[Rows], count: int, seed: int) -> Shards[Rows]:
    """The ``count`` rows with the smallest hash of (seed, position), whichever way the table is cut into blocks."""

    def smallest(a: Tensor, b: Tensor) -> Tensor:
        both = torch.cat([a, b])
        return both.topk(count, largest=False, sorted=False).values if len(both) > 2 * count else both

    lowest = shards.reduce(lambda rows: rows.draws(seed), smallest)
    if len(lowest) < count:
        return shards
    bound = lowest.topk(count, largest=False, sorted=False).values.max()
    return shards.map(lambda rows: rows[rows.draws(seed) <= bound.to(rows.device)])


def sample(shards: Shards[Rows], count: int, seed: int) -> Rows:
    """At most ``count`` rows in random order, so that each prefix is a sample too."""
    chosen = gather(shards if shards.n_blocks == 1 else thinned(shards, count, seed))
    return chosen[chosen.draws(seed).argsort()[:count]]


def capped(shards: Shards[Rows], count: int | None, seed: int) -> Shards[Rows]:
    """A sample of the shards, in this process, or with ``count=None`` all of them, where they are."""
    if count is None:
        return shards
    cards = None if shards.cards is None else replace(shards.cards, resident=True)
    return in_blocks(sample(shards, count, seed)).on_cards(cards)


def take(shards: Shards[Rows], positions: Tensor) -> tuple[Rows, Tensor]:
    """The rows at these positions, once each, and each position's place among them. One pass."""
    wanted, places = positions.unique(return_inverse=True)

    def pick(rows: Rows) -> Rows:
        own = wanted.to(rows.device)
        return rows[own[torch.searchsorted(own, rows.position).clamp_max(len(own) - 1)] == rows.position]

    found = gather(shards.map_on_threads(pick))
    return found, found.position.argsort()[places]
