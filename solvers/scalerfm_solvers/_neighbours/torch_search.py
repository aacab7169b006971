"""The exact search of rows on one device: its interface, and its form in torch operations."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from scalerfm_solvers._machine import joined, over_blocks
from scalerfm_solvers._shards import Rows

_QUERIES_ON_HOST = 256  # arbitrary: the host searches densely only in a list with cards


class Queries(NamedTuple):
    z: Tensor  # (q, d) float32
    outside: Tensor | None  # (q,) a group for each query, whose rows it may not use
    before: Tensor | None  # (q,) a time for each query, which its neighbours must precede

    def part(self, rows: Tensor | slice) -> "Queries":
        outside = None if self.outside is None else self.outside[rows]
        before = None if self.before is None else self.before[rows]
        return Queries(self.z[rows], outside, before)

    def mask_ineligible(self, squared: Tensor, group: Tensor, time: Tensor) -> Tensor:
        """Make the (q, n) squared distances of ineligible rows infinite, in place."""
        if self.outside is not None:
            squared.masked_fill_(group == self.outside[:, None], torch.inf)
        if self.before is not None:
            squared.masked_fill_(time >= self.before[:, None], torch.inf)
        return squared


class Nearest(NamedTuple):
    """Each of shape (q, k), nearest first."""

    squared: Tensor  # float32 distances, which are infinite where too few rows are eligible
    places: Tensor  # among the searcher's rows


class Searcher(Protocol):
    """Made for some rows on one device, where the queries must lie too."""

    def __call__(self, queries: Queries, k: int) -> Nearest:
        """The k nearest eligible rows, for a k of at most their number n. Costs n d a query."""


def nearest_among(rows: Rows, candidates: Tensor, queries: Queries, k: int) -> Nearest:
    """The nearest of each query's (q, c) candidates, by direct differences.

    Places past the last row are ignored.
    """
    places = candidates.clamp_max(len(rows) - 1)
    squared = rows.x[places].sub_(queries.z[:, None]).square_().sum(2)
    squared = queries.mask_ineligible(squared, rows.group[places], rows.time[places])
    squared.masked_fill_(candidates >= len(rows), torch.inf)
    squared, order = squared.topk(k, largest=False)
    return Nearest(squared, places.gather(1, order))


def over_queries(search: Searcher, queries: Queries, k: int, query_bytes: int) -> Nearest:
    """Search for as many queries at a time as the device has room for."""

    def search_part(rows: slice) -> Nearest:
        return search(queries.part(rows), k)

    z = queries.z
    parts = over_blocks(search_part, len(z), z.device, query_bytes, _QUERIES_ON_HOST)
    return Nearest(*map(torch.cat, zip(*parts, strict=True)))


class TorchSearcher:
    """A `Searcher` that ranks by |x|² - 2x'z in float64, which has digits to spare for float32."""

    exact_rows = 1_000_000  # on one card. An H200 took 50,000 queries a second by `cdist`

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._origin = rows.x.mean(0).double()
        self._centred = rows.x - self._origin
        self._norms = self._centred.square().sum(1)

    def __call__(self, queries: Queries, k: int) -> Nearest:
        return over_queries(self._search, queries, k, query_bytes=8 * k * self._centred.shape[1])

    def _search(self, queries: Queries, k: int) -> Nearest:
        """Few queries' ranks fit at a time, so all that can be is left out of that loop."""
        centred = queries._replace(z=queries.z - self._origin)
        columns = self._centred.T

        def shortlist(rows: slice) -> Tensor:
            own = centred.part(rows)
            ranks = torch.addmm(self._norms, own.z, columns, alpha=-2)
            ranks = own.mask_ineligible(ranks, self._rows.group, self._rows.time)
            return ranks.topk(k, largest=False, sorted=False).indices

        query_bytes = 16 * len(self._rows)
        parts = over_blocks(
            shortlist, len(centred.z), columns.device, query_bytes, _QUERIES_ON_HOST
        )
        return nearest_among(self._rows, joined(list(parts)), queries, k)
