"""An approximate nearest-neighbour index: an inverted list with two levels of centroids.

The rows lie in one array of records, in memory, on disk or in shards, ordered by cell and then by
leaf. A query ranks the cells, then the leaves of the nearest cells, then the rows of the nearest
leaves, by exact distance. That reads about 3,000 rows whatever the table's size or width, where a
kd-tree would read most of a wide table. A card searches the same records: see `dense_search`.

Rows that are added later form a tier of their own, and a query searches every tier.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._kernels import ON_HOST, Products
from scalerfm_solvers._machine import HOST, Array, Transient, moved, over_chunks
from scalerfm_solvers._neighbours.beam_search import Layer
from scalerfm_solvers._neighbours.dense_search import DenseSearch
from scalerfm_solvers._neighbours.leaf_ranking import Leaves
from scalerfm_solvers._neighbours.leaf_search import (
    LEAVES_FROM_DISK,
    Found,
    Queries,
    nearest_children,
    row_layer,
    search_stored,
)
from scalerfm_solvers._neighbours.others import LeavesOut
from scalerfm_solvers._neighbours.records import RecordFile, StoredRecords, unpack
from scalerfm_solvers._neighbours.sharded import ShardedRecords
from scalerfm_solvers._neighbours.tiers import nearest_of_both
from scalerfm_solvers._shards import BLOCK_ROWS, Blob, InFile, Rows, Runner, Shards

_QUERIES_PER_TASK = 1_024  # among the centroids: arbitrary
_CELL_BEAM = 10  # cells that a query visits at first: arbitrary
# The leaves that a query visits for 64 neighbours. Among 300,000 rows whose columns shrink as in a
# learned metric, the recall was 1.00 for 3 columns, 0.90 for 20 and 0.78 for 60.
_LEAF_BEAM = 32
_ROWS_MET = 3_000  # by a query on the host
_LEAVES_IN_MEMORY = 1 << 12  # visited by one task: arbitrary
_LEAVES_IN_SHARDS = 1 << 16  # more, since the task may wait for other workers: arbitrary


@dataclass(frozen=True)
class Neighbours(Transient, LeavesOut):
    """The index, as `build_index` makes it and a model stores it."""

    cells: Layer
    leaves: Layer
    starts: Array  # leaf l has the records from starts[l] to starts[l + 1]
    records: Array | StoredRecords  # (n, words)
    older: "Neighbours | None" = None  # the tiers that were there before these rows were added

    def __len__(self) -> int:
        return sum(len(tier.records) for tier in self.tiers)

    @property
    def tiers(self) -> list["Neighbours"]:
        """The newest and smallest first."""
        return [self] if self.older is None else [self, *self.older.tiers]

    @property
    def file(self) -> Path | None:
        """One of the newest tier that is on disk."""
        first = self.records.blobs[0] if isinstance(self.records, ShardedRecords) else self.records
        if isinstance(first, RecordFile | InFile):
            return first.path
        return None if self.older is None else self.older.file

    @property
    def on_workers(self) -> bool:
        """Whether they alone hold this tier."""
        return isinstance(self.records, ShardedRecords) and self.records.blobs[0].on_workers

    @cached_property
    def copies(self) -> dict[str, ShardedRecords]:
        """Of this tier's records, by the cluster that holds them for as long as the index lives."""
        return {}

    @cached_property
    def sent_leaves(self) -> dict[str, Blob]:
        """`leaves` and `starts`, likewise."""
        return {}

    @property
    def width(self) -> int:
        return int(self.leaves.tiles.shape[1])

    def shards(self, runner: Runner) -> Shards[Rows]:
        """This tier's rows, with repeats merged."""
        blocks = ShardedRecords.of(self.records).blocks(BLOCK_ROWS, runner)
        return blocks.map(partial(unpack, d=self.width))

    def query(
        self,
        products: Products,
        z: Tensor,
        k: int,
        outside: Tensor | None = None,
        before: Tensor | None = None,
    ) -> Rows:
        """The min(k, n) nearest rows to each query, nearest first.

        The fields have shapes (q, k, ...), and lie on the device of z.

        Args:
            products: says on which devices to search.
            z: (q, d) queries.
            k: how many neighbours. Where too few are eligible, the rest have zero weight.
            outside: (q,) a group for each query, whose rows it may not use.
            before: (q,) a time for each query, which its neighbours must precede.
        """
        near = self._query_tier(products, z, k, outside, before)
        if self.older is None:
            return near
        return nearest_of_both(z, near, self.older.query(products, z, k, outside, before), k)

    def _query_tier(
        self, products: Products, z: Tensor, k: int, outside: Tensor | None, before: Tensor | None
    ) -> Rows:
        if products.device != HOST:
            search = self._on_cards(products)
            # An index that the cards cannot hold crosses whole, which a few queries are not worth.
            if search.held or _ROWS_MET * len(z) > len(self.records):
                return search.query(products, z, k, outside, before)
            z_here, outside, before = moved((z, outside, before), HOST)
            return moved(self._query_tier(ON_HOST, z_here, k, outside, before), z.device)
        queries = Queries.of(z, outside, before)
        k = min(k, len(self.records))
        out = np.empty((len(z), k, self.records.shape[1]), np.int64)
        cell_beam = _CELL_BEAM
        leaf_beam = _LEAF_BEAM * max(k, 32) // 64
        # Queries that find too few eligible rows go round again, with beams twice as wide.
        waiting = np.arange(len(z), dtype=np.int64)
        while len(waiting):
            waiting = self._descend(queries, waiting, cell_beam, leaf_beam, out)
            cell_beam *= 2
            leaf_beam *= 2
        return unpack(out, self.width)

    def nearest_leaves(self, z: Tensor) -> Tensor:
        """A leaf for each query. In that order, queries find most of their rows in the cache."""
        if self.older is not None:
            return self.older.nearest_leaves(z)
        queries = Queries.of(z, outside=None, before=None)
        out = np.zeros((len(z), 1), np.int64)

        def descend(part: slice) -> None:
            for layer in self.cells, self.leaves:
                out[part] = nearest_children(layer, out[part], queries.part(part), 1)[0]

        over_chunks(descend, len(z), _QUERIES_PER_TASK)
        return torch.from_numpy(out[:, 0])

    def _descend(
        self,
        queries: Queries,
        waiting: Array,
        cell_beam: int,
        leaf_beam: int,
        out: Array,
    ) -> Array:
        """Write the waiting queries' neighbours to ``out``. Returns those that need wider beams."""
        root = np.zeros((len(waiting), 1), np.int64)

        def nearest_cells(part: slice) -> Array:
            own_queries = queries.part(waiting[part])
            return nearest_children(self.cells, root[part], own_queries, cell_beam)[0]

        cells = np.concatenate(over_chunks(nearest_cells, len(waiting), _QUERIES_PER_TASK))
        # Queries with the same three nearest cells read the same rows, so they go together.
        order = np.lexsort(cells[:, 2::-1].T)

        def finish(part: slice) -> Array:
            places = waiting[order[part]]
            near_cells = cells[order[part]]
            own_queries = queries.part(places)
            leaves, _ = nearest_children(self.leaves, near_cells, own_queries, leaf_beam)
            exhausted = (near_cells[:, -1] < 0) & (leaves[:, -1] < 0)
            found = self._in_leaves(own_queries, leaves, out.shape[1])
            out[places] = found.records
            too_few = np.isinf(found.squared[:, -1])
            return np.asarray(places[too_few & ~exhausted])

        if isinstance(self.records, ShardedRecords):
            visits = _LEAVES_IN_SHARDS
        else:
            visits = LEAVES_FROM_DISK if self._all_rows is None else _LEAVES_IN_MEMORY
        return np.concatenate(over_chunks(finish, len(waiting), max(1, visits // leaf_beam)))

    def _in_leaves(self, queries: Queries, leaves: Array, k: int) -> Found:
        if isinstance(self.records, StoredRecords):
            starts = self.starts[leaves.clip(min=0)]
            return search_stored(self.records, queries, starts, self.starts[leaves + 1], k)
        assert self._all_rows is not None
        return Found.at(self.records, *nearest_children(self._all_rows, leaves, queries, k))

    @cached_property
    def _all_rows(self) -> Layer | None:
        """The lowest layer, if the records are in memory. If not, each task fetches its own."""
        if not isinstance(self.records, np.ndarray):
            return None
        return row_layer(self.records, self.starts, self.width)

    def _on_cards(self, products: Products) -> DenseSearch:
        """The dense search of these records, which is made once for a back end and its devices."""
        # Not by the products themselves: "cuda" can come to name another card.
        key = (products.backend, products.devices)
        searches = self._dense_searches
        if key not in searches:
            leaves = self._leaves_as_tensors()
            searches[key] = DenseSearch.of_records(products, self.records, self.width, leaves)
        return searches[key]

    @cached_property
    def _dense_searches(self) -> dict[tuple[str, tuple[torch.device, ...]], DenseSearch]:
        """They belong to the index, so that they free the cards when it goes."""
        return {}

    def _leaves_as_tensors(self) -> Leaves:
        earliest = self.leaves.earliest
        centroids = self.leaves.tiles.transpose(0, 2, 1).reshape(-1, self.width)[: len(earliest)]
        return Leaves(*map(torch.tensor, (centroids, earliest, self.starts)))
