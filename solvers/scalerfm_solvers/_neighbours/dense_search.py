"""Neighbours on cards: each searches its share of the rows, and only the nearest few cross over.

Up to a searcher's `exact_rows`, every query meets every row, at a cost of n d. That is exact, and
has nothing to build when the metric moves. Beyond, the shares are the cells of an index, and a
query meets the rows of its nearest cells.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products, TritonProducts
from scalerfm_solvers._machine import Array, joined, moved, over_blocks, spare_bytes
from scalerfm_solvers._neighbours.records import StoredRecords, pack, record_words, unpack
from scalerfm_solvers._neighbours.torch_search import Queries, Searcher, TorchSearcher
from scalerfm_solvers._neighbours.triton_search import TritonSearcher
from scalerfm_solvers._shards import BLOCK_ROWS, Rows, Shards, gather, upload

CELL_BEAM = 10  # cells that a query visits at first: arbitrary
# A share is held if this many times its records are free: half for its searcher, and half for the
# work. The factor is arbitrary.
_ROOM = 8

T = TypeVar("T")


class Cells(NamedTuple):
    """The top layer of an index."""

    centroids: Tensor  # (c, d)
    earliest: Tensor  # (c,) the earliest time of a row in each
    starts: list[int]  # cell c has the records from starts[c] to starts[c + 1]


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

    def improve(self, queries: Tensor, more: "_Found") -> None:
        """Merge in, in place, what has been found for the queries at these places."""
        so_far = _Found(self.squared[queries], self.records[queries])
        self.squared[queries], self.records[queries] = so_far.merged(more, self.squared.shape[1])


@dataclass(frozen=True)
class _Share:
    """Some of the rows, on one card."""

    records: Tensor
    searcher: Searcher

    @classmethod
    def of(cls, products: Products, records: Tensor, width: int) -> Self:
        return cls(records, _searcher(products, records.device)(unpack(records, width)))

    def nearest(self, queries: Queries, k: int) -> _Found:
        squared, places = self.searcher(queries, min(k, len(self.records)))
        return _Found(squared, self.records[places].mul_(squared.isfinite()[..., None]))


@dataclass(frozen=True)
class DenseSearch:
    """Share i is held by card i mod their number, or streamed to it for each search."""

    shares: tuple[Callable[[], _Share], ...]
    n_rows: int
    width: int
    words: int  # of a record
    cells: Cells | None = None  # if the shares are cells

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
            held = _Share.of(products, piece.to(device, copy=copy), width)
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
        cells: Cells,
    ) -> Self:
        """From an index's records: uploaded on first use if they fit, or else for each search."""
        n_rows = len(records)
        devices = products.devices
        capacity = max(1, _capacity(min(map(spare_bytes, devices)), records.shape[1]))
        held = n_rows <= capacity * len(devices)
        exact = n_rows <= _exact_rows(products)
        # Of streamed shares, one is copied while another is searched.
        share_rows = math.ceil(n_rows / len(devices)) if held else max(1, capacity // 2)
        starts = [*range(0, n_rows, share_rows), n_rows] if exact else cells.starts

        def load(number: int) -> _Share:
            device = devices[number % len(devices)]
            start, end = starts[number : number + 2]
            return _Share.of(products, _uploaded(records, start, end, device), width)

        loaders = [functools.partial(load, number) for number in range(len(starts) - 1)]
        shares = tuple(map(functools.cache, loaders)) if held else tuple(loaders)
        own_cells = None if exact else moved(cells, products.device)
        return cls(shares, n_rows, width, records.shape[1], own_cells)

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
            if self.cells is None:
                found = self._everywhere(products, queries.part(rows), k)
            else:
                found = self._in_nearest_cells(products, self.cells, queries.part(rows), k)
            return found.records.to(z.device)

        found_bytes = 8 * k * self.words
        query_bytes = 6 * found_bytes + 32 * len(self.shares)  # the merges' copies, and the cells
        parts = list(over_blocks(search, len(z), products.device, query_bytes, BLOCK_ROWS))
        return unpack(joined(parts), self.width)

    def _everywhere(self, products: Products, queries: Queries, k: int) -> _Found:
        def search(queries: Queries, numbers: range) -> _Found:
            return _merged((self.shares[number]().nearest(queries, k) for number in numbers), k)

        return self._on_each_card(products, queries, search, k)

    def _in_nearest_cells(
        self,
        products: Products,
        cells: Cells,
        queries: Queries,
        k: int,
    ) -> _Found:
        """Queries that find too few eligible rows go on to as many cells again."""
        distances = torch.cdist(queries.z.double(), cells.centroids.double())
        if queries.before is not None:
            distances.masked_fill_(cells.earliest >= queries.before[:, None], torch.inf)
        distances, ranked = distances.sort(dim=1)
        visited = CELL_BEAM
        found = self._in_cells(products, queries, ranked[:, :visited], k)
        while visited < len(self.shares):
            too_few = found.squared[:, -1].isinf()
            cells_remain = distances[:, visited].isfinite()
            waiting = (too_few & cells_remain).nonzero()[:, 0]
            if not len(waiting):
                break
            next_cells = ranked[waiting, visited : 2 * visited]
            found.improve(waiting, self._in_cells(products, queries.part(waiting), next_cells, k))
            visited *= 2
        return found

    def _in_cells(self, products: Products, queries: Queries, wanted: Tensor, k: int) -> _Found:
        """Search each cell once, for all the queries that have it in their (q, beam) ``wanted``."""
        q, beam = wanted.shape
        n_visitors = wanted.flatten().bincount(minlength=len(self.shares)).tolist()
        by_cell = wanted.flatten().argsort() // beam

        def search(inputs: tuple[Queries, Tensor], numbers: range) -> _Found:
            queries, by_cell = inputs
            visitors = by_cell.split(n_visitors)
            found = _Found(
                squared=queries.z.new_full((q, k), torch.inf),
                records=queries.z.new_zeros(q, k, self.words, dtype=torch.int64),
            )
            for number in numbers:
                if len(places := visitors[number]):
                    found.improve(places, self.shares[number]().nearest(queries.part(places), k))
            return found

        return self._on_each_card(products, (queries, by_cell), search, k)

    def _on_each_card(
        self,
        products: Products,
        inputs: T,
        search: Callable[[T, range], _Found],
        k: int,
    ) -> _Found:
        """``search`` gets a card's copy of the inputs, and the numbers of its shares."""
        n_cards = min(len(products.devices), len(self.shares))
        # A copy between two cards waits for both, so all are made before any card is busy.
        copies = [moved(inputs, device) for device in products.devices[:n_cards]]

        def own_shares(device: torch.device, cards: slice) -> _Found:
            card = cards.start
            return search(copies[card], range(card, len(self.shares), n_cards))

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
        if n_rows > min(exact_rows, _capacity(spare, record_words(block))):
            return None
        blocks.append(block)
    return gather(replace(Shards.of(blocks), cards=shards.cards))


def _capacity(spare: int, words: int) -> int:
    """The rows that a card with this many spare bytes can hold and search."""
    return spare // (_ROOM * 8 * words)


def _uploaded(records: Array | StoredRecords, start: int, end: int, device: torch.device) -> Tensor:
    """A block at a time, so that the host never holds much of a file."""
    edges = [*range(start, end, BLOCK_ROWS), end]
    blocks = (records[first:last] for first, last in itertools.pairwise(edges))
    return torch.cat([upload(torch.from_numpy(block), device) for block in blocks])


def _searcher(products: Products, device: torch.device) -> type[TritonSearcher | TorchSearcher]:
    with_triton = isinstance(products.on_card(device), TritonProducts)
    return TritonSearcher if with_triton else TorchSearcher


def _exact_rows(products: Products) -> int:
    return len(products.devices) * _searcher(products, products.device).exact_rows


def _merged(parts: Iterable[_Found], k: int) -> _Found:
    return functools.reduce(lambda a, b: a.merged(b, k), parts)
