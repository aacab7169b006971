"""An exact search on tensor cores, without an index.

The rows fall into small bundles. A kernel finds each bundle's least distance to each query, and the
k nearest rows must lie in the k bundles where that is least. Only those rows are then ranked, by
direct differences.

Tensor cores only approximate the distances, so a few more bundles are taken, and the answer is
checked: the k-th row must be nearer than the first bundle left out could be. A query that fails is
searched again by differences.
"""

import math
from functools import partial

import torch
from torch import Tensor

from scalerfm_solvers._kernels import (
    FURTHEST,
    Points,
    Tiling,
    TritonError,
    central_point,
    distances,
    launch,
    once,
)
from scalerfm_solvers._neighbours.torch_search import Nearest, Queries, nearest_among, over_queries
from scalerfm_solvers._shards import Rows

_QUERIES_A_TILE = 128  # as timed on an H200
_SPARE_BUNDLES = 16  # arbitrary
# Bounds the error of a scaled r², over |query|² + r² + 1: the roundings of 22-bit points, summed.
_ERROR = 4e-6
_REACH = 1_024  # of the scaled rows from their centre, which leaves float16 room for far queries
# Under about a millisecond of differences, the wait for the check would cost more.
_PAIRS_FOR_CORES = 1 << 28
# Of a variant's first launch, that are compared with float64: arbitrary.
_CHECKED_QUERIES = 8
_CHECKED_BUNDLES = 256
_ERROR_OF_DIFFERENCES = 1e-4  # relative, in r²


class TritonSearcher:
    """A `Searcher`."""

    exact_rows = 10_000_000  # on one card. A prototype took 97,000 queries a second on an H200

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        tiling = Tiling.of(rows.x)
        self._tiling = tiling._replace(rows=max(tiling.rows, _QUERIES_A_TILE))
        self._origin = central_point(rows.x)
        self._scale = _REACH / (rows.x - self._origin).abs().max().clamp_min(1e-12)
        self._points = Points.of(rows.x, self._tiling, self._origin, self._scale)
        self._group = self._tiling.padded(rows.group)
        self._time = self._tiling.padded(rows.time)

    def __call__(self, queries: Queries, k: int) -> Nearest:
        n, d = self._rows.x.shape
        size = self._bundle_size(k)
        bundle_bytes = 12 * n // size
        candidate_bytes = (k + _SPARE_BUNDLES) * size * (4 * d + 64)
        return over_queries(self._search, queries, k, bundle_bytes + candidate_bytes)

    def _bundle_size(self, k: int) -> int:
        """Balances ranking n / size bundles against ranking k · size rows of d coordinates."""
        n, d = self._rows.x.shape
        return math.ceil(math.sqrt(n / (k * d)))

    def _search(self, queries: Queries, k: int) -> Nearest:
        if not self._tiling.width or len(queries.z) * len(self._rows) < _PAIRS_FOR_CORES:
            return self._by_differences(queries, k)
        found, left_out = self._in_nearest_bundles(queries, k, self._tiling)
        norms = self._scaled_norms(queries)
        nearest_left_out = (1 - _ERROR) * left_out - _ERROR * (norms + 1)
        proven = found.squared[:, -1] * self._scale.square() <= nearest_left_out
        doubtful = (~proven).nonzero()[:, 0]
        if len(doubtful):
            exact = self._by_differences(queries.part(doubtful), k)
            found.squared[doubtful] = exact.squared
            found.places[doubtful] = exact.places
        return found

    def _by_differences(self, queries: Queries, k: int) -> Nearest:
        found, _ = self._in_nearest_bundles(queries, k, self._tiling._replace(width=0, wide=False))
        return found

    def _in_nearest_bundles(
        self,
        queries: Queries,
        k: int,
        tiling: Tiling,
    ) -> tuple[Nearest, Tensor]:
        """Also a lower bound on the squared distances left out, as the kernel found them."""
        size = self._bundle_size(k)
        least = self._minima(queries, size * tiling.columns, tiling)
        masks = queries.outside is not None, queries.before is not None
        variant = (TritonSearcher, least.device, tiling, queries.z.shape[1], masks)
        if len(least):
            once(variant, partial(self._check, queries, least, size, tiling))
        least, bundles = least.topk(min(k + _SPARE_BUNDLES, least.shape[1]), largest=False)
        members = _members(bundles, size, tiling).flatten(1)
        return nearest_among(self._rows, members, queries, k), least[:, -1]

    def _check(self, queries: Queries, least: Tensor, size: int, tiling: Tiling) -> None:
        """Compare the kernel's minima with float64, for a few queries and bundles."""
        few = slice(None, None, 1 + len(least) // _CHECKED_QUERIES)
        queries = queries.part(few)
        stride = 1 + least.shape[1] // _CHECKED_BUNDLES
        bundles = torch.arange(0, least.shape[1], stride, device=least.device)
        members = _members(bundles, size, tiling).flatten()
        rows = self._rows[members.clamp_max(len(self._rows) - 1)]
        squared = distances(queries.z.double(), rows.x.double()).square()
        squared = queries.mask_ineligible(squared, rows.group, rows.time)
        squared.masked_fill_(members >= len(self._rows), torch.inf)
        expected = squared.view(len(squared), -1, size).amin(2)
        if tiling.width:
            expected *= self._scale.double().square()
        expected = expected.float()  # in which the kernel's distances overflow

        actual = least[few, ::stride]
        allowed = _ERROR_OF_DIFFERENCES * expected + torch.finfo(torch.float32).tiny
        if tiling.width:
            norms = self._scaled_norms(queries)[:, None]
            allowed = 2 * _ERROR * (norms + expected + 1)
            actual = torch.where(norms < FURTHEST**2, actual, expected)  # beyond, it is clamped
        agree = torch.where(expected.isinf(), actual.isinf(), (actual - expected).abs() <= allowed)
        if not agree.all():
            fault = f"its search came out wrong on {queries.z.shape[1]} coordinates"
            raise TritonError.of(least.device, fault)

    def _scaled_norms(self, queries: Queries) -> Tensor:
        return ((queries.z - self._origin) * self._scale).square().sum(1)

    def _minima(self, queries: Queries, span: int, tiling: Tiling) -> Tensor:
        """(q, bundles). A bundle is one column of the tiles in a span of rows."""
        q, d = queries.z.shape
        points = Points.of(queries.z, tiling, self._origin, self._scale)
        # The kernel does not read an absent limit, so any tensor of its dtype will do.
        outside = self._group if queries.outside is None else tiling.padded(queries.outside)
        before = self._time if queries.before is None else tiling.padded(queries.before)
        masks = {"BY_GROUP": queries.outside is not None, "BY_TIME": queries.before is not None}
        spans = math.ceil(self._points.n / span)
        out = queries.z.new_empty(points.n, spans * tiling.columns)
        of_queries = (*points, outside, before)
        of_rows = (*self._points, self._group, self._time, len(self._rows))
        grid = (points.n // tiling.rows, spans)
        launch("minima", grid, *of_queries, *of_rows, out, d, span, **tiling.constants, **masks)
        return out[:q]


def _members(bundles: Tensor, size: int, tiling: Tiling) -> Tensor:
    """(...) -> (..., size) the places of each bundle's rows, of which some may be padding."""
    lanes = tiling.columns
    firsts = bundles // lanes * (size * lanes) + bundles % lanes
    return firsts[..., None] + lanes * torch.arange(size, device=firsts.device)
