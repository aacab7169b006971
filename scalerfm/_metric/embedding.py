"""The map from encoded rows into the space in which the kernel is isotropic.

    z = warps(x) A + Σ offsets[level]

x is (n, d), A is (d, r) and z is (n, r), at a cost of d r a row. The AGOP gives A, with M = A A'.
Refinement adds the warps and the offsets.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from scalerfm_solvers._learning import embedded_offsets, piecewise_linear
from scalerfm_solvers._machine import Transient, map_rows
from scalerfm_solvers._shards import Rows

_ALWAYS_KEPT = 28  # directions that are never dropped for being narrow. Arbitrary
_ROUNDING = 1e-12  # a share of the variance that float64's rounding alone could give
_TASK_ROWS = 2_048  # for one thread. Arbitrary


@dataclass(frozen=True)
class Warps(Transient):
    """Increasing, piecewise linear functions of some columns."""

    columns: Tensor  # (w,)
    knots: Tensor  # (w, K), sorted
    slopes: Tensor  # (w, K + 1), one for each piece

    @classmethod
    def straight(cls, x: Tensor, n_knots: int) -> Self:
        """The identity, with knots at the quantiles of each column of three values or more."""
        ordered = x.sort(0).values
        rises = (ordered.diff(dim=0) > 0).sum(0)
        columns = (rises >= 2).nonzero()[:, 0]
        ranks = torch.arange(1, n_knots + 1, device=x.device) * len(x) // (n_knots + 1)
        knots = ordered[ranks][:, columns]
        return cls(columns, knots.T.contiguous(), x.new_ones(len(columns), n_knots + 1))

    def __call__(self, x: Tensor) -> Tensor:
        return piecewise_linear(x, *self.pieces(x.dtype))

    def pieces(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """As `piecewise_linear` takes them."""
        return self.columns, self.knots.to(dtype), self._lines.to(dtype)

    @cached_property
    def _lines(self) -> Tensor:
        """(w, K + 1, 2) each piece's intercept and slope. Continuity fixes the intercepts."""
        jumps = -self.slopes.double().diff(dim=1) * self.knots
        intercepts = torch.nn.functional.pad(jumps.cumsum(1), (1, 0))
        return torch.stack([intercepts, self.slopes], 2)


@dataclass(frozen=True)
class Embedding(Transient):
    factor: Tensor  # (d, r) A
    warps: Warps | None = None
    offsets: tuple[Tensor, ...] = ()  # (levels + 1, r) for each many-level category
    has_key: bool = False  # as its last coordinate: see `entities`

    def coordinates(self, x: Tensor, levels: Tensor) -> Tensor:
        """z, in x's precision and on its device."""
        own = self.on(x.device)
        warped = x if own.warps is None else own.warps(x)
        z = torch.mm(warped, own.factor.to(x.dtype))
        for table, level in zip(own.offsets, levels.unbind(1), strict=False):
            z += torch.nn.functional.embedding(level, table)
        return z

    def __call__(self, rows: Rows) -> Rows:
        """Rounded to float32. From float64, a row lands in the same place whatever its batch."""

        def place(part: slice) -> Tensor:
            return self.coordinates(rows.x[part].double(), rows.levels[part]).float()

        row_bytes = 64 * len(self.factor)
        return rows.at(map_rows(place, len(rows), rows.device, row_bytes, _TASK_ROWS))

    def neighbour_offsets(self, x: Tensor, levels: Tensor, members: Tensor) -> Tensor:
        """(q, k, r) each neighbour's z less its query's, in float32 and differentiable.

        ``members`` is (q, 1 + k): the places in x of each query, and then of its neighbours.
        """
        if x.is_cpu:
            warps = self.warps or Warps.straight(x[:1], n_knots=1)  # of one row: warps no column
            factor = self.factor.to(x.dtype)
            return embedded_offsets(x, levels, members, warps.pieces(x.dtype), factor, self.offsets)
        places = members.flatten()
        z = self.coordinates(x.index_select(0, places), levels.index_select(0, places))
        query, neighbours = z.view(*members.shape, -1).split([1, members.shape[1] - 1], 1)
        return torch.sub(neighbours, query)

    def times(self, matrix: Tensor) -> Self:
        """Followed by a linear map."""
        matrix = matrix.to(self.factor.device)
        offsets = tuple(table @ matrix.to(table.dtype) for table in self.offsets)
        return replace(self, factor=self.factor @ matrix, offsets=offsets)

    def scaled(self, by: float | Tensor) -> Self:
        offsets = tuple(table * by for table in self.offsets)
        return replace(self, factor=self.factor * by, offsets=offsets)

    def principal(self, rows: Rows, slight: float = 0.0) -> Self:
        """Rotated to the rows' principal components, widest first. Costs n r² + r³.

        Directions in which the rows do not vary are dropped. Past `_ALWAYS_KEPT`, so are the last
        ones that together hold a share ``slight`` of the variance.
        """
        z = self.coordinates(rows.x.double(), rows.levels)
        z = z - z.mean(0)
        variances, directions = torch.linalg.eigh((z.T @ z).cpu())  # narrowest first
        remaining = variances.cumsum(0).flip(0)  # in each direction and all the narrower ones
        total = remaining[0]

        varies = remaining > _ROUNDING * total
        matters = remaining > slight * total
        leading = torch.arange(len(remaining)) < _ALWAYS_KEPT
        rank = max(1, int((varies & (matters | leading)).sum()))
        return self.times(directions.flip(-1)[:, :rank])
