"""The map from encoded rows into the space in which the kernel is isotropic."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from scalerfm_solvers._learning import embedded_offsets, piecewise_linear
from scalerfm_solvers._machine import Transient, map_rows
from scalerfm_solvers._shards import Rows

_ALWAYS_KEPT = 28  # directions
_THREAD_ROWS = 2_048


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
        knots = ordered[torch.arange(1, n_knots + 1, device=x.device) * len(x) // (n_knots + 1)][:, columns]
        return cls(columns, knots.T.contiguous(), x.new_ones(len(columns), n_knots + 1))

    def __call__(self, x: Tensor) -> Tensor:
        return piecewise_linear(x, *self.pieces(x.dtype))

    def pieces(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """As `piecewise_linear` takes them."""
        return self.columns, self.knots.to(dtype), self._lines.to(dtype)

    @cached_property
    def _lines(self) -> Tensor:
        """Continuity at each knot fixes the intercepts."""
        intercepts = torch.nn.functional.pad((-self.slopes.double().diff(dim=1) * self.knots).cumsum(1), (1, 0))
        return torch.stack([intercepts, self.slopes], 2)


@dataclass(frozen=True)
class Embedding(Transient):
    """z = warps(x) A + Σ offsets[level]. The AGOP gives A, with M = A A'; refinement adds the rest."""

    factor: Tensor  # (d, r)
    warps: Warps | None = None
    offsets: tuple[Tensor, ...] = ()  # (levels + 1, r) for each many-level category

    def coordinates(self, x: Tensor, levels: Tensor) -> Tensor:
        own = self.on(x.device)
        z = torch.mm(x if own.warps is None else own.warps(x), own.factor.to(x.dtype))
        for table, level in zip(own.offsets, levels.unbind(1), strict=False):
            z += torch.nn.functional.embedding(level, table)
        return z

    def __call__(self, rows: Rows) -> Rows:
        """Rounded to float32. From float64, a row lands in the same place whatever its batch."""

        def place(part: slice) -> Tensor:
            return self.coordinates(rows.x[part].double(), rows.levels[part]).float()

        return rows.at(map_rows(place, len(rows), rows.device, 64 * len(self.factor), _THREAD_ROWS))

    def neighbour_offsets(self, x: Tensor, levels: Tensor, members: Tensor) -> Tensor:
        """(q, k, r) in float32, for training. ``members`` has the places in x of each query and of its k neighbours."""
        if not x.is_cpu:
            z = self.coordinates(*(each.index_select(0, members.flatten()) for each in (x, levels)))
            query, neighbours = z.view(*members.shape, -1).split([1, members.shape[1] - 1], 1)
            return torch.sub(neighbours, query)
        warps = self.warps or Warps.straight(x[:1], n_knots=1)
        return embedded_offsets(x, levels, members, warps.pieces(x.dtype), self.factor.to(x.dtype), self.offsets)

    def times(self, matrix: Tensor) -> Self:
        """Followed by a linear map."""
        matrix = matrix.to(self.factor.device)
        offsets = tuple(table @ matrix.to(table.dtype) for table in self.offsets)
        return replace(self, factor=self.factor @ matrix, offsets=offsets)

    def scaled(self, by: float | Tensor) -> Self:
        return replace(self, factor=self.factor * by, offsets=tuple(table * by for table in self.offsets))

    def principal(self, rows: Rows, slight: float = 0.0) -> Self:
        """Rotated so that the rows' widest directions come first.

        Directions in which the rows do not vary are dropped. Past `_ALWAYS_KEPT`, so are the last ones that
        together hold a share ``slight`` of the variance.
        """
        z = self.coordinates(rows.x.double(), rows.levels)
        z = z - z.mean(0)
        variances, directions = (each.flip(-1) for each in torch.linalg.eigh((z.T @ z).cpu()))
        tails = variances.flip(0).cumsum(0).flip(0)
        wanted = (tails > slight * tails[0]) | (torch.arange(len(tails)) < _ALWAYS_KEPT)
        rank = max(1, int((wanted & (tails > 1e-12 * tails[0])).sum()))
        return self.times(directions[:, :rank])
