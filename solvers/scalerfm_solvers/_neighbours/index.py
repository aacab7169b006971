"""An approximate nearest-neighbour index: an inverted list with two levels of centroids.

The rows lie in one array of records, in memory or on disk, ordered by cell and within a cell by leaf. A query
ranks the cells, then the leaves of the nearest cells, then the rows of the nearest leaves, by exact distance.
That reads about 3,000 rows whatever the table's size or width, where a kd-tree would read most of a wide table.
A card searches the same records densely: see `_search_dense`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, Array, Transient, as_array, over_chunks, to_tiles
from scalerfm_solvers._neighbours.beam_search import Layer, children
from scalerfm_solvers._neighbours.dense_search import CELL_BEAM, Cells, DenseSearch
from scalerfm_solvers._neighbours.records import RecordFile, unpack
from scalerfm_solvers._shards import BLOCK_ROWS, Part, Rows, Runner, Shards

_QUERIES_PER_TASK = 1_024  # among the centroids
_LEAF_BEAM = 32  # for 64 neighbours
_LEAVES_IN_MEMORY, _LEAVES_FROM_DISK = 1 << 12, 1 << 10  # visited by one task


class _Queries(NamedTuple):
    z: Array
    cutoff: Array
    own: Array | None

    def part(self, rows: Array | slice) -> "_Queries":
        return _Queries(self.z[rows], self.cutoff[rows], None if self.own is None else self.own[rows])


@dataclass(frozen=True)
class Neighbours(Transient):
    cells: Layer
    leaves: Layer
    starts: Array  # leaf l has the records from starts[l] to starts[l + 1]
    records: Array | RecordFile

    def __len__(self) -> int:
        return len(self.records)

    @property
    def width(self) -> int:
        return int(self.leaves.tiles.shape[1])

    def shards(self, runner: Runner) -> Shards[Rows]:
        """The indexed rows, with repeats merged."""

        def block(start: int) -> Part:
            return Part(lambda: [unpack(self.records[start : start + BLOCK_ROWS], self.width)], 1)

        return Shards(tuple(map(block, range(0, len(self), BLOCK_ROWS))), runner)

    def query(
        self, products: Products, z: Tensor, k: int, outside: Tensor | None = None, before: Tensor | None = None
    ) -> Rows:
        """The min(k, n) nearest rows to each query, nearest first: fields of shape (q, k, ...), on the device of z.

        Args:
            products: says on which devices to search.
            z: (q, d) queries.
            k: how many neighbours. Where too few are eligible, the rest have zero weight.
            outside: (q,) a group for each query, whose rows it may not use.
            before: (q,) a time for each query, which its neighbours must precede.
        """
        if products.device != HOST:
            return self._on_cards(products).query(products, z, k, outside, before)
        cutoff = np.full(len(z), np.inf) if before is None else as_array(before)
        queries = _Queries(as_array(z.float()), cutoff, None if outside is None else as_array(outside))
        out = np.empty((len(z), min(k, len(self)), self.records.shape[1]), np.int64)
        # Queries that find too few eligible rows go round again, with beams twice as wide.
        waiting, beams = np.arange(len(z)), np.array([CELL_BEAM, _LEAF_BEAM * max(out.shape[1], 32) // 64])
        while len(waiting):
            waiting, beams = self._descend(queries, waiting, *beams.tolist(), out=out), 2 * beams
        return unpack(out, self.width)

    def nearest_leaves(self, z: Tensor) -> Tensor:
        """Queries in this order find most of their rows in the processor's cache."""
        queries, out = _Queries(as_array(z.float()), np.full(len(z), np.inf), None), np.zeros((len(z), 1), np.int64)

        def descend(part: slice) -> None:
            for layer in self.cells, self.leaves:
                out[part] = _children(layer, out[part], queries.part(part), 1)

        over_chunks(descend, len(z), _QUERIES_PER_TASK)
        return torch.from_numpy(out[:, 0])

    def query_others(self, products: Products, rows: Rows, k: int, before: Tensor | None) -> Rows:
        """As `query`, for rows that are in the index: each without its group, or else its own observation.

        A row's repeats stay among its neighbours, since new rows will have repeats in the table too.
        """
        if before is not None or rows.grouped:
            return self.query(products, rows.x, k, rows.group, before)
        near = self.query(products, rows.x, k + 1)
        own = (near.identity == rows.identity[:, None]) * rows.weight[:, None]
        weight = torch.where(near.weight - own > 1e-9 * own, near.weight - own, 0.0)
        y = torch.where(weight > 0, (near.weight * near.y - own * rows.y[:, None]) / weight, 0.0)
        # Drop the emptied neighbour, or else the furthest.
        kept = (weight == 0).to(torch.int8).argsort(dim=1, stable=True)[:, :k]
        places = kept + weight.shape[1] * torch.arange(len(rows), device=rows.device)[:, None]
        return replace(near, y=y, weight=weight).flatten()[places]

    def _descend(self, queries: _Queries, waiting: Array, cell_beam: int, leaf_beam: int, *, out: Array) -> Array:
        root, points = np.zeros((len(waiting), 1), np.int64), self._points

        def nearest_cells(part: slice) -> Array:
            return _children(self.cells, root[part], queries.part(waiting[part]), cell_beam)

        cells = np.concatenate(over_chunks(nearest_cells, len(waiting), _QUERIES_PER_TASK))
        # Queries of one cell read the same rows, so they go together while those are in cache.
        order = np.lexsort(cells[:, 2::-1].T)

        def finish(part: slice) -> Array:
            rows, near_cells = waiting[order[part]], cells[order[part]]
            leaves = _children(self.leaves, near_cells, queries.part(rows), leaf_beam)
            exhausted = (near_cells[:, -1] < 0) & (leaves[:, -1] < 0)
            if points is None:
                records, starts, leaves = self._fetch(leaves)
                layer = _points(records, starts, self.width)
            else:
                records, layer = np.asarray(self.records), points
            found = _children(layer, leaves, queries.part(rows), out.shape[1])
            out[rows] = records.take(found, 0, mode="clip")
            if (found[:, -1] < 0).any():
                out[rows] *= found[..., None] >= 0  # a record of zeros has no weight
            return np.asarray(rows[(found[:, -1] < 0) & ~exhausted])

        visits = _LEAVES_FROM_DISK if points is None else _LEAVES_IN_MEMORY
        return np.concatenate(over_chunks(finish, len(waiting), max(1, visits // leaf_beam)))

    def _fetch(self, leaves: Array) -> tuple[Array, Array, Array]:
        """The records of these leaves alone, with their starts and the leaves' new numbers."""
        wanted = np.unique(leaves.clip(min=0))
        starts, ends = self.starts[wanted], self.starts[wanted + 1]
        breaks = np.flatnonzero(starts[1:] != ends[:-1])
        runs = starts[np.append(0, breaks + 1)], ends[np.append(breaks, -1)]
        if isinstance(self.records, RecordFile):
            records = self.records.runs(*runs)
        else:
            records = np.concatenate([self.records[start:end] for start, end in zip(*runs, strict=True)])
        return records, np.append(0, (ends - starts).cumsum()), np.where(leaves < 0, -1, wanted.searchsorted(leaves))

    @cached_property
    def _points(self) -> Layer | None:
        """All the rows, if they are in memory. If not, each task fetches its own."""
        return _points(self.records, self.starts, self.width) if isinstance(self.records, np.ndarray) else None

    def _on_cards(self, products: Products) -> DenseSearch:
        if (key := (products.backend, products.devices)) not in self._dense:
            centroids = self.cells.tiles.transpose(0, 2, 1).reshape(-1, self.width)[: len(self.cells.earliest)]
            starts = self.starts[self.leaves.starts].tolist()
            cells = Cells(torch.tensor(centroids), torch.tensor(self.cells.earliest), starts)
            self._dense[key] = DenseSearch.of_records(products, self.records, self.width, cells)
        return self._dense[key]

    @cached_property
    def _dense(self) -> dict[tuple[str, tuple[torch.device, ...]], DenseSearch]:
        return {}


def _points(records: Array, starts: Array, width: int) -> Layer:
    rows = unpack(records, width)
    return Layer(to_tiles(rows.x.numpy()), starts, as_array(rows.time), as_array(rows.group))


def _children(layer: Layer, parents: Array, queries: _Queries, count: int) -> Array:
    own = np.zeros(len(parents), np.int64) if queries.own is None else queries.own
    layer = layer._replace(groups=layer.groups[:0]) if queries.own is None else layer
    out = np.empty((len(parents), count), np.int64)
    children(layer, parents, queries.z, queries.cutoff, own, out)
    return out
