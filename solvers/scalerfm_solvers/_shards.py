"""Shards: blocks of rows that can be read again and again, always in the same order.

Every pass over the data is a pure function of one block, given to `map`, `reduce` or `partition`. Blocks may
come from memory, Parquet or scratch files, and the `Runner` may be this process or a cluster.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from scalerfm_solvers._rows import Rows, uniform
from scalerfm_solvers._runner import IN_MEMORY, Part, Runner
from scalerfm_solvers._scratch import Folder, Stored
from scalerfm_solvers._threads import map_together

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

    def __reduce__(self) -> tuple[object, ...]:
        return Shards, (self.parts, self.runner)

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
        return Shards(parts, self.runner, self.advance)

    def map_on_threads(self, function: Callable[[B], T]) -> "Shards[T]":
        """As `map`, for a function that cannot keep several threads busy by itself. Each takes a block."""
        if self.runner.remote:
            return self.map(function)

        def load() -> Iterator[T]:
            blocks = (block for part in self.parts for block in part.load())
            return map_together(function, blocks, self.runner.blocks_at_once)

        return Shards((Part(load, self.n_blocks),), self.runner, self.advance)

    def reduce(self, function: Callable[[B], T], combine: Callable[[T, T], T] = operator.add) -> T:
        """Combine the blocks' results, in an order that depends only on their number."""
        return self.runner.fold(self.map(function).parts, combine, self.advance)

    def cache(self) -> "Shards[B]":
        """Compute the blocks once and keep them, in memory or in the runner's scratch folder."""
        if self.runner.scratch is None:
            return Shards.of(self, self.runner)
        folder = Folder(self.runner.scratch)
        return _from_files(self.map(lambda block: folder.write([block])), folder, self.runner)

    def on(self, runner: Runner) -> "Shards[B]":
        """Hand blocks that only this process can read to another runner."""
        return replace(replace(self, runner=Runner(runner.scratch)).cache() if runner.remote else self, runner=runner)

    def then(self, other: "Shards[B]") -> "Shards[B]":
        """These blocks, followed by the other's."""
        return Shards(self.parts + other.parts, self.runner)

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

        def regroup(place: int) -> Iterator[Rows]:
            pieces = [read(place) for read in readers]
            rows, keys = Rows.concatenate([rows for rows, _ in pieces]), torch.cat([keys for _, keys in pieces])
            del pieces
            sizes = (keys - edges[place]).bincount(minlength=edges[place + 1] - edges[place])
            return (rows[members] for members in keys.argsort(stable=True).split(sizes.tolist()))

        parts = (Part(partial(regroup, place), edges[place + 1] - edges[place]) for place in range(n_ranges))
        return Shards(tuple(parts), self.runner)


def _mapped(function: Callable[[B], T], load: Callable[[], Iterable[B]]) -> Iterator[T]:
    return map(function, load())


def _from_files(files: Iterable[Stored], folder: Folder, runner: Runner) -> Shards[T]:
    """A worker's handle only borrows the folder, so each is made again with the folder that owns the files."""
    return Shards.of([Stored(folder, file.name) for file in files], runner).map(Stored.read)


def in_blocks(rows: Rows, block_rows: int = BLOCK_ROWS) -> Shards[Rows]:
    return Shards.of(rows[start : start + block_rows] for start in range(0, len(rows) or 1, block_rows))


def gather(shards: Shards[Rows]) -> Rows:
    return Rows.concatenate(list(shards))


def thinned(shards: Shards[Rows], count: int, seed: int) -> Shards[Rows]:
    """The ``count`` rows with the smallest hash of (seed, position), whichever way the table is cut into blocks."""

    def smallest(a: Tensor, b: Tensor) -> Tensor:
        both = torch.cat([a, b])
        return both.topk(count, largest=False, sorted=False).values if len(both) > 2 * count else both

    lowest = shards.reduce(lambda rows: _draws(rows, seed), smallest)
    bound = float(lowest.kthvalue(count).values) if len(lowest) >= count else 1.0
    return shards.map(lambda rows: rows[_draws(rows, seed) <= bound])


def sample(shards: Shards[Rows], count: int, seed: int) -> Rows:
    """At most ``count`` rows in random order, so that each prefix is a sample too."""
    chosen = gather(thinned(shards, count, seed))
    return chosen[_draws(chosen, seed).argsort()[:count]]


def capped(shards: Shards[Rows], count: int | None, seed: int) -> Shards[Rows]:
    """A sample of the shards, in this process, or with ``count=None`` all of them, where they are."""
    return shards if count is None else in_blocks(sample(shards, count, seed))


def take(shards: Shards[Rows], positions: Tensor) -> tuple[Rows, Tensor]:
    """The rows at these positions, once each, and each position's place among them. One pass."""
    wanted, places = positions.unique(return_inverse=True)

    def pick(rows: Rows) -> Rows:
        return rows[wanted[torch.searchsorted(wanted, rows.position).clamp_max(len(wanted) - 1)] == rows.position]

    found = gather(shards.map_on_threads(pick))
    return found, found.position.argsort()[places]


def _draws(rows: Rows, seed: int) -> Tensor:
    return torch.from_numpy(uniform(rows.position.numpy(), seed))
