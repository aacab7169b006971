"""Neighbours on cards: each card searches its share of the rows densely, and only the nearest few cross between them.

Up to a searcher's `exact_rows`, every query meets every row. That is exact, and has nothing to build when the
metric moves. Beyond, the shares are the cells of an index, and a query meets the rows of its nearest cells.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products, TritonProducts
from scalerfm_solvers._machine import Array, joined, moved, over_blocks, spare_bytes
from scalerfm_solvers._neighbours.records import RecordFile, pack, record_words, unpack
from scalerfm_solvers._neighbours.torch_search import Queries, Searcher, TorchSearcher
from scalerfm_solvers._neighbours.triton_search import TritonSearcher
from scalerfm_solvers._shards import BLOCK_ROWS, Rows, Shards, gather, upload

CELL_BEAM = 10  # cells that a query visits at first
_ROOM = 8  # a share is held if this many times its records are free: half for its searcher and half for the work

T = TypeVar("T")


class Cells(NamedTuple):
    centroids: Tensor  # (c, d)
    earliest: Tensor  # (c,) the earliest time of a row in each
    starts: list[int]  # cell c has the records from starts[c] to starts[c + 1]


class _Found(NamedTuple):
    """Nearest first. Where too few rows are eligible, the distance is infinite and the record is zeros."""

    squared: Tensor  # (q, k)
    records: Tensor  # (q, k, words)

    def merged(self, other: "_Found", k: int) -> "_Found":
        squared, records = (torch.cat(pair, 1) for pair in zip(self, other, strict=True))
        squared, order = squared.topk(min(k, squared.shape[1]), largest=False)
        return _Found(squared, records.gather(1, order[..., None].expand(-1, -1, records.shape[2])))


@dataclass(frozen=True)
class _Share:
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
    shares: tuple[Callable[[], _Share], ...]  # share i is held by card i mod their number, or streamed to it
    n_rows: int
    width: int
    cells: Cells | None = None  # if the shares are cells

    @classmethod
    def of_shards(cls, products: Products, shards: Shards[Rows]) -> Self | None:
        """From rows that are on the cards, with repeats merged. None if they are too many to be searched whole."""
        n_rows, width = shards.reduce(lambda rows: (len(rows), rows.x.shape[1]), lambda a, b: (a[0] + b[0], a[1]))
        # Repeats can lie in any two blocks, so for a moment the first card holds every row.
        fits = _ROOM * 8 * record_words(width) * n_rows <= spare_bytes(products.device)
        if not (fits and n_rows <= _exact_rows(products)):
            return None
        records = pack(gather(shards).merge_repeats())
        pieces = records.tensor_split(min(len(products.devices), len(records)))
        copy = len(pieces) > 1  # or the first piece would keep all the others alive on its card

        def share(piece: Tensor, device: torch.device) -> Callable[[], _Share]:
            held = _Share.of(products, piece.to(device, copy=copy), width)
            return lambda: held

        return cls(tuple(map(share, pieces, products.devices)), len(records), width)

    @classmethod
    def of_records(cls, products: Products, records: Array | RecordFile, width: int, cells: Cells) -> Self:
        """From an index's records. They are uploaded on first use if they fit, and otherwise for each search."""
        n_rows, devices = len(records), products.devices
        fitting = max(1, min(map(spare_bytes, devices)) // (_ROOM * 8 * records.shape[1]))
        held = n_rows <= fitting * len(devices)
        exact = n_rows <= _exact_rows(products)
        size = -(-n_rows // len(devices)) if held else max(1, fitting // 2)  # one is copied while one is searched
        starts = [*range(0, n_rows, size), n_rows] if exact else cells.starts

        def share(number: int, start: int, end: int) -> _Share:
            device = devices[number % len(devices)]
            blocks = (records[first : min(first + BLOCK_ROWS, end)] for first in range(start, end, BLOCK_ROWS))
            return _Share.of(products, torch.cat([upload(torch.from_numpy(each), device) for each in blocks]), width)

        loaders = [functools.partial(share, number, *ends) for number, ends in enumerate(itertools.pairwise(starts))]
        shares = tuple(map(functools.cache, loaders)) if held else tuple(loaders)
        return cls(shares, n_rows, width, None if exact else moved(cells, products.device))

    def query(
        self, products: Products, z: Tensor, k: int, outside: Tensor | None = None, before: Tensor | None = None
    ) -> Rows:
        """As `Neighbours.query`."""
        queries, k = moved(Queries(z.float(), outside, before), products.device), min(k, self.n_rows)

        def search(rows: slice) -> Tensor:
            some = queries.part(rows)
            if self.cells is None:
                return self._everywhere(products, some, k).records.to(z.device)
            return self._in_nearest_cells(products, self.cells, some, k).records.to(z.device)

        query_bytes = 6 * 8 * k * record_words(self.width) + 32 * len(self.shares)
        parts = list(over_blocks(search, len(z), products.device, query_bytes, BLOCK_ROWS))
        return unpack(joined(parts), self.width)

    def _everywhere(self, products: Products, queries: Queries, k: int) -> _Found:
        def search(own: Queries, numbers: range) -> _Found:
            return _merged((self.shares[number]().nearest(own, k) for number in numbers), k)

        return self._on_each_card(products, queries, search, k)

    def _in_nearest_cells(self, products: Products, cells: Cells, queries: Queries, k: int) -> _Found:
        """Queries that find too few eligible rows go on to as many cells again."""
        distances = torch.cdist(queries.z.double(), cells.centroids.double())
        if queries.before is not None:
            distances.masked_fill_(cells.earliest >= queries.before[:, None], torch.inf)
        distances, ranked = distances.sort(dim=1)
        found, visited = self._in_cells(products, queries, ranked[:, :CELL_BEAM], k), CELL_BEAM
        while visited < len(self.shares):
            waiting = (found.squared[:, -1].isinf() & distances[:, visited].isfinite()).nonzero()[:, 0]
            if not len(waiting):
                break
            more = self._in_cells(products, queries.part(waiting), ranked[waiting, visited : 2 * visited], k)
            _improve(found, waiting, more)
            visited *= 2
        return found

    def _in_cells(self, products: Products, queries: Queries, wanted: Tensor, k: int) -> _Found:
        """Each cell is searched once, for all the queries that have it among their (q, beam) ``wanted``."""
        q, beam = wanted.shape
        sizes = wanted.flatten().bincount(minlength=len(self.shares)).tolist()
        by_cell = wanted.flatten().argsort() // beam

        def search(given: tuple[Queries, Tensor], numbers: range) -> _Found:
            own, visitors = given[0], given[1].split(sizes)
            nothing = own.z.new_zeros(q, k, record_words(self.width), dtype=torch.int64)
            found = _Found(own.z.new_full((q, k), torch.inf), nothing)
            for number in numbers:
                if len(rows := visitors[number]):
                    _improve(found, rows, self.shares[number]().nearest(own.part(rows), k))
            return found

        return self._on_each_card(products, (queries, by_cell), search, k)

    def _on_each_card(self, products: Products, given: T, search: Callable[[T, range], _Found], k: int) -> _Found:
        """``search`` gets a card's copy of what is ``given``, and the numbers of its shares. The first card merges."""
        n_cards = min(len(products.devices), len(self.shares))
        copies = [moved(given, device) for device in products.devices[:n_cards]]  # before any card is busy

        def own_shares(device: torch.device, place: slice) -> _Found:
            return search(copies[place.start], range(place.start, len(self.shares), n_cards))

        return _merged(moved(products.on_each_device(n_cards, own_shares), products.device), k)


def _searcher(products: Products, device: torch.device) -> type[TritonSearcher | TorchSearcher]:
    return TritonSearcher if isinstance(products.on_card(device), TritonProducts) else TorchSearcher


def _exact_rows(products: Products) -> int:
    return len(products.devices) * _searcher(products, products.device).exact_rows


def _merged(parts: Iterable[_Found], k: int) -> _Found:
    return functools.reduce(lambda a, b: a.merged(b, k), parts)


def _improve(found: _Found, rows: Tensor, more: _Found) -> None:
    so_far = _Found(found.squared[rows], found.records[rows])
    found.squared[rows], found.records[rows] = so_far.merged(more, found.squared.shape[1])
