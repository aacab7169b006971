"""Neighbours on cards: each searches its share of the rows, and only the nearest few cross over.

Up to a searcher's `exact_rows`, every query meets every row, at a cost of n d. That is exact, and
has nothing to build when the metric moves. Beyond, it meets the rows of an index's nearest leaves:
see `leaf_ranking`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products, TritonProducts
from scalerfm_solvers._machine import Array, joined, moved, over_blocks, spare_bytes
from scalerfm_solvers._neighbours.leaf_ranking import LeafSearcher, Leaves
from scalerfm_solvers._neighbours.records import (
    WORD_BYTES,
    StoredRecords,
    pack,
    record_words,
    unpack,
)
from scalerfm_solvers._neighbours.torch_search import Queries, Searcher, TorchSearcher
from scalerfm_solvers._neighbours.triton_search import TritonSearcher
from scalerfm_solvers._shards import BLOCK_ROWS, Rows, Shards, gather, upload

# A share is held if this many times its records are free. An exact searcher keeps the coordinates
# twice more, and needs more still while it is made. The rest is for the work.
_ROOM_FOR_EXACT = 8
_ROOM_FOR_LEAVES = 3


class _Found(NamedTuple):
    """Nearest first. Past the eligible rows, the distance is infinite and the record is zeros."""

    squared: Tensor  # (q, k)
    records: Tensor  # (q, k, words)

    def merged(self, other: "_Found", k: int) -> "_Found":
        """The k nearest of both."""
        squared = torch.cat([self.squared, other.squared], 1)
        records = torch.cat([self.records, other.records], 1)
        squared, order = squared.topk(min(k, squared.shape[1]), largest=False)
        return _Found(squared, records.gather(1, order[..., None].expand(-1, -1, records.shape[2])))


class _Share:
    """Some of the rows, on one card. With ``leaves``, only the nearest of those are searched."""

    def __init__(self, records: Tensor, width: int, leaves: Leaves | None = None) -> None:
        self.records = records
        self._rows = unpack(records, width)
        self._leaves = moved(leaves, records.device)
        self._made: tuple[type, Searcher] | None = None

    def nearest(self, products: Products, queries: Queries, k: int) -> _Found:
        k = min(k, len(self.records))
        squared, places = products.stepping_down(lambda: self._searcher(products)(queries, k))
        return _Found(squared, self.records[places].mul_(squared.isfinite()[..., None]))

    def _searcher(self, products: Products) -> Searcher:
        """It is made at the first search, and again if its back end is given up."""
        exact = _exact_searcher(products, self.records.device)
        if (made := self._made) is None or made[0] is not exact:
            rows, leaves = self._rows, self._leaves
            searcher = exact(rows) if leaves is None else LeafSearcher(rows, leaves, exact)
            made = self._made = exact, searcher
        return made[1]


@dataclass(frozen=True)
class DenseSearch:
    """Share i is held by card i mod their number, or streamed to it for each search."""

    shares: tuple[Callable[[], _Share], ...]
    n_rows: int
    width: int
    words: int  # of a record
    exact: bool = True
    held: bool = True

    @classmethod
    def of_shards(cls, products: Products, shards: Shards[Rows]) -> Self | None:
        """From rows on the cards, with repeats merged. None if too many to be searched whole."""
        rows = _gather_if_few(products, shards)
        if rows is None:
            return None
        width = rows.x.shape[1]
        rows = rows.merge_repeats()
        records = pack(rows)
        del rows  # before the searchers need the memory
        pieces = records.tensor_split(min(len(products.devices), len(records)))
        copy = len(pieces) > 1  # or the first piece would keep all the others alive on its card

        def share(piece: Tensor, device: torch.device) -> Callable[[], _Share]:
            held = _Share(piece.to(device, copy=copy), width)
            return lambda: held

        return cls(
            tuple(map(share, pieces, products.devices)), len(records), width, records.shape[1]
        )

    @classmethod
    def of_records(
        cls,
        products: Products,
        records: Array | StoredRecords,
        width: int,
        leaves: Leaves,
    ) -> Self:
        """From an index's records: uploaded on first use if they fit, or else for each search."""
        n_rows = len(records)
        devices = products.devices
        words = records.shape[1]
        exact = n_rows <= _exact_rows(products)
        capacity = max(1, _capacity(min(map(spare_bytes, devices)), words, exact))
        held = n_rows <= capacity * len(devices)
        # Of streamed shares, one is copied while another is searched.
        share_rows = math.ceil(n_rows / len(devices)) if held else max(1, capacity // 2)
        starts = [*range(0, n_rows, share_rows), n_rows]

        def load(number: int) -> _Share:
            device = devices[number % len(devices)]
            start, end = starts[number : number + 2]
            own_leaves = None if exact else leaves.of_records(start, end)
            return _Share(_uploaded(records, start, end, device), width, own_leaves)

        loaders = [functools.partial(load, number) for number in range(len(starts) - 1)]
        shares = tuple(map(functools.cache, loaders)) if held else tuple(loaders)
        return cls(shares, n_rows, width, words, exact, held)

    def query(
        self,
        products: Products,
        z: Tensor,
        k: int,
        outside: Tensor | None = None,
        before: Tensor | None = None,
    ) -> Rows:
        """As `Neighbours.query`."""
        queries = moved(Queries(z.float(), outside, before), products.device)
        k = min(k, self.n_rows)

        def search(rows: slice) -> Tensor:
            return self._on_each_card(products, queries.part(rows), k).records.to(z.device)

        query_bytes = 6 * WORD_BYTES * k * self.words  # with the merges' copies
        parts = list(over_blocks(search, len(z), products.device, query_bytes, BLOCK_ROWS))
        return unpack(joined(parts), self.width)

    def _on_each_card(self, products: Products, queries: Queries, k: int) -> _Found:
        n_cards = min(len(products.devices), len(self.shares))
        # A copy between two cards waits for both, so all are made before any card is busy.
        copies = [moved(queries, device) for device in products.devices[:n_cards]]

        def own_shares(_: torch.device, cards: slice) -> _Found:
            card = cards.start
            shares = self.shares[card::n_cards]
            return _merged((share().nearest(products, copies[card], k) for share in shares), k)

        parts = products.on_each_device(n_cards, own_shares)
        return _merged(moved(parts, products.device), k)


def _gather_if_few(products: Products, shards: Shards[Rows]) -> Rows | None:
    """Every row, in one pass that is given up as soon as they are too many.

    Repeats can lie in any two blocks, so the first card must hold them all while they are merged.
    """
    spare = spare_bytes(products.device)
    exact_rows = _exact_rows(products)
    blocks = []
    n_rows = 0
    for block in shards:
        n_rows += len(block)
        if n_rows > min(exact_rows, _capacity(spare, record_words(block), exact=True)):
            return None
        blocks.append(block)
    return gather(replace(Shards.of(blocks), cards=shards.cards))


def _capacity(spare: int, words: int, exact: bool) -> int:
    """The rows that a card with this many spare bytes can hold and search."""
    room = _ROOM_FOR_EXACT if exact else _ROOM_FOR_LEAVES
    return spare // (room * WORD_BYTES * words)


def _uploaded(records: Array | StoredRecords, start: int, end: int, device: torch.device) -> Tensor:
    """A block at a time, so that the host never holds much of a file, nor the card two copies."""
    there = torch.empty(end - start, records.shape[1], dtype=torch.int64, device=device)
    for first, block in zip(itertools.count(start, BLOCK_ROWS), there.split(BLOCK_ROWS)):
        block.copy_(upload(torch.from_numpy(records[first : first + len(block)]), device))
    return there


def _exact_searcher(
    products: Products, device: torch.device
) -> type[TritonSearcher | TorchSearcher]:
    with_triton = isinstance(products.on_card(device), TritonProducts)
    return TritonSearcher if with_triton else TorchSearcher


def _exact_rows(products: Products) -> int:
    return len(products.devices) * _exact_searcher(products, products.device).exact_rows


def _merged(parts: Iterable[_Found], k: int) -> _Found:
    return functools.reduce(lambda a, b: a.merged(b, k), parts)
