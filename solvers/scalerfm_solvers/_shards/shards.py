"""Shards: blocks of rows that can be read again and again, always in the same order.

Every pass over the data is a pure function of one block, given to `map`, `reduce` or `partition`.
Blocks may come from memory, Parquet or blobs, and the `Runner` may be this process or a
cluster. With `Cards`, each block is worked on by a card, and what `reduce` and `gather` return lies
on the first of them.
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

from scalerfm_solvers._machine import HOST, Array, map_together, moved
from scalerfm_solvers._shards.blobs import Blob, Chunks, pickled, unpickled
from scalerfm_solvers._shards.cards import Cards
from scalerfm_solvers._shards.rows import Rows
from scalerfm_solvers._shards.runner import IN_MEMORY, Part, Runner

BLOCK_ROWS = 1 << 16  # arbitrary, but fixed, since sums over blocks round by it
_RANGES_IN_MEMORY = 8  # of `partition`, since sorting one takes several copies; arbitrary
_PARALLEL_RANGES = 32  # that `partition` makes for workers to share, if fewer would do; arbitrary

B = TypeVar("B")
T = TypeVar("T")
_Keyed = tuple[Rows, Array]  # rows, and the key of each
# One range's piece of every block, given its place and any share of its keys.
_Pieces = Callable[[int, range | None], list[_Keyed]]


def _unwatched(blocks: int) -> None:
    pass


@dataclass(frozen=True)
class Shards(Generic[B]):
    """At least one block. A block may be empty."""

    parts: tuple[Part, ...]
    runner: Runner = IN_MEMORY
    advance: Callable[[int], object] = _unwatched  # called in this process, as blocks are done
    cards: Cards | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Shards, (self.parts, self.runner, _unwatched, self.cards)

    @staticmethod
    def of(blocks: Iterable[T], runner: Runner = IN_MEMORY) -> "Shards[T]":
        """Blocks in memory. A remote runner sends each worker all of them: use `on` if large."""
        return Shards(tuple(Part(partial(iter, (block,)), 1) for block in blocks), runner)

    @property
    def n_blocks(self) -> int:
        return sum(part.n_blocks for part in self.parts)

    def __iter__(self) -> Iterator[B]:
        return self.runner.stream(self.parts, self.advance)

    def map(self, function: Callable[[B], T]) -> "Shards[T]":
        """Apply a function to each block, lazily and afresh on every pass."""
        parts = (part.through(_mapped, function) for part in self.parts)
        return Shards(tuple(parts), self.runner, self.advance, self.cards)

    def map_parts(self, function: Callable[[int, Iterator[B]], T]) -> "Shards[T]":
        """One result for each part, from its number and its blocks. Parts differ by runner."""
        parts = (
            part.through(_consumed, partial(function, number))._replace(n_blocks=1)
            for number, part in enumerate(self.parts)
        )
        return Shards(tuple(parts), self.runner)

    def map_on_threads(self, function: Callable[[B], T], small: bool = False) -> "Shards[T]":
        """As `map`, for a function that cannot keep several threads busy. See `map_together`."""
        if self.runner.remote or self.cards is not None:
            return self.map(function)

        def load_and_apply(part: Part) -> T:
            (block,) = part.load()
            return function(block)

        def load() -> Iterator[T]:
            at_once = self.runner.blocks_at_once
            if all(part.n_blocks == 1 for part in self.parts):  # so earlier maps are shared out too
                return map_together(load_and_apply, self.parts, at_once, small)
            blocks = (block for part in self.parts for block in part.load())
            return map_together(function, blocks, at_once, small)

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
        """Compute the blocks once, and keep them on their cards, in memory or as blobs."""
        if self.cards is not None and not self.cards.resident:
            return self.on_host().cache().on_cards(self.cards)
        if self.cards is not None or self.runner.in_memory:
            return replace(Shards.of(self, self.runner), cards=self.cards)
        blobs = (blob for blob, _ in self.map(lambda block: (pickled([block]), None)).keep())
        parts = (_reading(list(itertools.islice(blobs, part.n_blocks))) for part in self.parts)
        return Shards(tuple(parts), self.runner)

    def keep(self: "Shards[tuple[Chunks, T]]") -> list[tuple[Blob, T]]:
        """See `Runner.keep`."""
        return self.runner.keep(self.parts, self.advance)

    def on_cards(self, cards: Cards | None) -> "Shards[B]":
        """On every pass, send each block to its card, unless it is there already."""
        if cards is None:
            return self
        firsts = itertools.accumulate((part.n_blocks for part in self.parts), initial=0)
        parts = (
            part.through(_received, cards, first)
            for first, part in zip(firsts, self.parts, strict=False)
        )
        return replace(self, parts=tuple(parts), cards=cards)

    def on_host(self) -> "Shards[B]":
        """On every pass, bring each block back from its card."""
        if self.cards is None:
            return self
        return replace(self.map(partial(moved, device=HOST)), cards=None)

    def _delivered(self, result: T) -> T:
        return result if self.cards is None else moved(result, self.cards.devices[0])

    def on(self, runner: Runner) -> "Shards[B]":
        """Hand blocks that only this process can read to another runner."""
        if not runner.remote:
            return replace(self, runner=runner)
        blobs = runner.accept(pickled([block]) for block in replace(self, runner=IN_MEMORY))
        return Shards(tuple(_reading([blob]) for blob in blobs), runner)

    def then(self, other: "Shards[B]") -> "Shards[B]":
        """These blocks, followed by the other's."""
        return Shards(self.parts + other.parts, self.runner, cards=self.cards)

    def partition(
        self: "Shards[Rows]", key: Callable[[Rows], Tensor], n_keys: int
    ) -> "Shards[Rows]":
        """Regroup into one block for each key from 0 to n_keys - 1. Rows keep their order.

        An external distribution sort. One pass sizes the table, and a second cuts each block into
        ranges of keys, which go to memory or to blobs. Each range fits in memory from all
        the blocks together, and becomes one part, which is sorted whenever it is read.
        """
        table_bytes = self.reduce(lambda rows: rows.nbytes)
        ranges_to_fit = _ranges_to_fit(table_bytes, self.runner)
        n_ranges = min(n_keys, max(ranges_to_fit, min(self.n_blocks, _PARALLEL_RANGES)))
        ranges = _divided(range(n_keys), n_ranges)
        edges = [*(keys.start for keys in ranges), n_keys]

        def cut(rows: Rows) -> list[_Keyed]:
            keys, order = key(rows).sort(stable=True)
            bounds = itertools.pairwise(torch.searchsorted(keys, torch.tensor(edges)).tolist())
            return [
                (rows[order[start:end]], keys[start:end].numpy().copy()) for start, end in bounds
            ]

        read: _Pieces
        if self.runner.in_memory:
            read = partial(_pieces_in_memory, list(self.map_on_threads(cut)))
        else:
            kept = self.map_on_threads(lambda rows: (pickled(cut(rows)), None)).keep()
            read = partial(_pieces_in_blobs, [blob for blob, _ in kept])

        parts = []
        for place, keys in enumerate(ranges):
            load = partial(_regrouped, read, place, keys, table_bytes // n_ranges, self.runner)
            parts.append(Part(load, len(keys)))
        return Shards(tuple(parts), self.runner)


def _ranges_to_fit(n_bytes: int, runner: Runner) -> int:
    return 1 + int(_RANGES_IN_MEMORY * n_bytes / runner.spare_bytes)


def _divided(keys: range, count: int) -> list[range]:
    edges = [len(keys) * place // count for place in range(count + 1)]
    return [keys[start:end] for start, end in itertools.pairwise(edges) if end > start]


def _regrouped(
    read: _Pieces, place: int, keys: range, n_bytes: int, runner: Runner
) -> Iterator[Rows]:
    """A block for each of the keys of one range, from that range's piece of every block.

    A worker with less memory than was planned for reads the pieces again for each share of the keys.
    """
    for share in _divided(keys, _ranges_to_fit(n_bytes, runner)):
        pieces = read(place, None if share == keys else share)
        yield from _by_key(pieces, share, runner.blocks_at_once)


def _pieces_in_memory(blocks: list[list[_Keyed]], place: int, keys: range | None) -> list[_Keyed]:
    return [_within(pieces[place], keys) for pieces in blocks]


def _pieces_in_blobs(blobs: list[Blob], place: int, keys: range | None) -> list[_Keyed]:
    found = type(blobs[0]).visit(blobs, lambda numbers: partial(_pieces, place, keys, numbers))
    return [piece for _, piece in sorted(itertools.chain(*found), key=operator.itemgetter(0))]


def _pieces(
    place: int, keys: range | None, numbers: list[int], blobs: list[Blob]
) -> list[tuple[int, _Keyed]]:
    pieces = (_within(unpickled(blob, place), keys) for blob in blobs)
    return list(zip(numbers, pieces, strict=True))


def _within(piece: _Keyed, keys: range | None) -> _Keyed:
    if keys is None:
        return piece
    rows, own_keys = piece
    wanted = (keys.start <= own_keys) & (own_keys < keys.stop)
    return rows[torch.from_numpy(wanted)], own_keys[wanted]


def _by_key(pieces: list[_Keyed], keys: range, at_once: int) -> Iterator[Rows]:
    rows = Rows.concatenate([piece_rows for piece_rows, _ in pieces])
    offsets = np.concatenate([piece_keys for _, piece_keys in pieces]) - keys.start
    pieces.clear()
    narrow = offsets.astype(np.min_scalar_type(len(keys)))  # which NumPy sorts by radix
    order = torch.from_numpy(narrow.argsort(kind="stable"))
    sizes = np.bincount(narrow, minlength=len(keys)).tolist()
    return map_together(rows.__getitem__, order.split(sizes), at_once, small=True)


def _mapped(function: Callable[[B], T], load: Callable[[], Iterable[B]]) -> Iterator[T]:
    return map(function, load())


def _consumed(function: Callable[[Iterator[B]], T], load: Callable[[], Iterable[B]]) -> list[T]:
    return [function(iter(load()))]


def _reading(blobs: list[Blob]) -> Part:
    return Part(partial(map, unpickled, blobs), len(blobs), tuple(blobs))


def _received(cards: Cards, first: int, load: Callable[[], Iterable[B]]) -> Iterator[B]:
    return map(cards.receive, load(), itertools.count(first))


def in_blocks(rows: Rows, block_rows: int = BLOCK_ROWS) -> Shards[Rows]:
    """Views of the rows, or one empty block."""
    starts = range(0, len(rows) or 1, block_rows)
    return Shards.of(rows[start : start + block_rows] for start in starts)


def gather(shards: Shards[Rows]) -> Rows:
    """All the rows, as one block in this process."""
    return shards._delivered(Rows.concatenate(list(shards)))
