"""The map from encoded rows into the space in which the kernel is isotropic."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from scalerfm_solvers._piecewise import piecewise_linear
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._threads import over_chunks
from scalerfm_solvers._transient import Transient

_ALWAYS_KEPT = 28  # directions


@dataclass(frozen=True)
class Warps(Transient):
    """Increasing, piecewise linear functions of some columns."""

    columns: Tensor  # (w,)
    knots: Tensor  # (w, K), sorted
    slopes: Tensor  # (w, K + 1), one for each piece

    @classmethod
    def straight(cls, x: Tensor, n_knots: int) -> Self:
        """The identity, with knots at the quantiles of each column that takes three values or more."""
        ordered = x.sort(0).values
        columns = ((ordered.diff(dim=0) > 0).sum(0) >= 2).nonzero()[:, 0]
        knots = ordered[torch.arange(1, n_knots + 1) * len(x) // (n_knots + 1)][:, columns]
        return cls(columns, knots.T.contiguous(), x.new_ones(len(columns), n_knots + 1))

    def __call__(self, x: Tensor) -> Tensor:
        return piecewise_linear(x, self.columns, self.knots.to(x.dtype), self._lines.to(x.dtype))

    @cached_property
    def _lines(self) -> Tensor:
        """Continuity at each knot fixes the intercepts."""
        intercepts = torch.nn.functional.pad((-self.slopes.double().diff(dim=1) * self.knots).cumsum(1), (1, 0))
        return torch.stack([intercepts, self.slopes], 2)


@dataclass(frozen=True)
class Embedding:
    """z = warps(x) A + Σ offsets[level]. The AGOP gives A, with M = A A'; refinement adds the rest."""

    factor: Tensor  # (d, r)
    warps: Warps | None = None
    offsets: tuple[Tensor, ...] = ()  # (levels + 1, r) for each many-level category

    def coordinates(self, x: Tensor, levels: Tensor) -> Tensor:
        z = (x if self.warps is None else self.warps(x)) @ self.factor.to(x.dtype)
        for column, table in enumerate(self.offsets):
            z += table.index_select(0, levels[:, column].long())
        return z

    def __call__(self, rows: Rows) -> Rows:
        """Rounded to float32. From float64, a row lands in the same place whatever its batch."""

        def place(part: slice) -> Tensor:
            return self.coordinates(rows.x[part].double(), rows.levels[part]).float()

        return rows.at(torch.cat(over_chunks(place, len(rows) or 1, 4_096)))

    def times(self, matrix: Tensor) -> Self:
        """Followed by a linear map."""
        return replace(
            self, factor=self.factor @ matrix, offsets=tuple(table @ matrix.to(table.dtype) for table in self.offsets)
        )

    def scaled(self, by: float | Tensor) -> Self:
        return replace(self, factor=self.factor * by, offsets=tuple(table * by for table in self.offsets))

    def principal(self, rows: Rows, slight: float = 0.0) -> Self:
        """Rotated so that the rows' widest directions come first.

        Directions in which the rows do not vary are dropped. Past `_ALWAYS_KEPT`, so are the last ones that
        together hold a share ``slight`` of the variance.
        """
        z = self.coordinates(rows.x.double(), rows.levels)
        z = z - z.mean(0)
        variances, directions = (each.flip(-1) for each in torch.linalg.eigh(z.T @ z))
        tails = variances.flip(0).cumsum(0).flip(0)
        wanted = (tails > slight * tails[0]) | (torch.arange(len(tails)) < _ALWAYS_KEPT)
        rank = max(1, int((wanted & (tails > 1e-12 * tails[0])).sum()))
        return self.times(directions[:, :rank])
