"""A card's search of more rows than it can search whole: through the leaves of their index.

An exact search of the leaves' centroids ranks the leaves of all the cells at once. The rows of the
nearest, laid end to end, are then cut to one length for every query, and ranked by differences. So
the launches do not grow with the cells, and the card holds little but the records.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from scalerfm_solvers._neighbours.torch_search import (
    Nearest,
    Queries,
    Searcher,
    nearest_among,
    over_queries,
)
from scalerfm_solvers._shards import Rows

_LEAST_BEAM = 64  # leaves that a query visits, or one for each neighbour: twice the host's
_WIDENING = 4  # of the beam, for a query that finds too few eligible rows: arbitrary


class Leaves(NamedTuple):
    """The lowest layer of an index."""

    centroids: Tensor  # (l, d)
    earliest: Tensor  # (l,) the earliest time of a row in each
    starts: Tensor  # leaf l has the records from starts[l] to starts[l + 1]

    def of_records(self, start: int, end: int) -> "Leaves":
        """The leaves that have any of these records, cut to them, and counting from the first."""
        first = int(torch.searchsorted(self.starts, start, right=True)) - 1
        last = int(torch.searchsorted(self.starts, end))
        starts = self.starts[first : last + 1].clamp(start, end) - start
        return Leaves(self.centroids[first:last], self.earliest[first:last], starts)


class LeafSearcher:
    """A `Searcher` that is approximate. A query costs d for each leaf, and for each row that it meets.

    Args:
        rows: In the order of their leaves.
        leaves: On the same device.
        exact: Makes the searcher of the centroids.
    """

    def __init__(self, rows: Rows, leaves: Leaves, exact: Callable[[Rows], Searcher]) -> None:
        self._rows = rows
        self._ends = leaves.starts[1:]
        self._sizes = leaves.starts.diff()
        centroids = Rows.of(leaves.centroids, leaves.earliest)
        self._nearest_leaves = exact(replace(centroids, time=leaves.earliest))

    def __call__(self, queries: Queries, k: int) -> Nearest:
        return self._within(queries, k, beam=max(k, _LEAST_BEAM))

    def _within(self, queries: Queries, k: int, beam: int) -> Nearest:
        """Each query meets as many rows as ``beam`` leaves have on average."""
        n, d = self._rows.x.shape
        n_leaves = len(self._sizes)
        beam = min(beam, n_leaves)
        n_met = math.ceil(beam * n / n_leaves)

        def search(queries: Queries, k: int) -> Nearest:
            found, rows_remain = self._among_first(queries, k, beam, n_met)
            if beam == n_leaves:
                return found
            waiting = (found.squared[:, -1].isinf() & rows_remain).nonzero()[:, 0]
            if len(waiting):
                wider = self._within(queries.part(waiting), k, _WIDENING * beam)
                found.squared[waiting], found.places[waiting] = wider
            return found

        return over_queries(search, queries, k, query_bytes=n_met * (4 * d + 48))

    def _among_first(
        self, queries: Queries, k: int, beam: int, n_met: int
    ) -> tuple[Nearest, Tensor]:
        """Also (q,) whether a query has left any row unmet that is early enough for it."""
        distances, leaves = self._nearest_leaves(queries._replace(outside=None), beam)
        in_time = distances.isfinite()
        reached = (self._sizes[leaves] * in_time).cumsum(1)  # the rows up to each leaf's end
        ranks = torch.arange(n_met, device=leaves.device).repeat(len(leaves), 1)
        in_leaf = torch.searchsorted(reached, ranks, right=True)
        # Past its last leaf, a query gets places beyond every row, which are ignored.
        shifts = torch.nn.functional.pad(
            self._ends[leaves] - reached, (0, 1), value=len(self._rows)
        )
        candidates = ranks.add_(shifts.gather(1, in_leaf))
        rows_remain = in_time[:, -1] | (reached[:, -1] > n_met)
        return nearest_among(self._rows, candidates, queries, k), rows_remain
