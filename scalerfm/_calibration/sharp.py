"""Sharp quantiles: each level has parameters of its own, at one posterior solve a query.

The quantile at level δ is mean + scale · z_δ(x). The z_δ start as the quantiles of the held-out z-scores. A
kernel model then shifts the median and stretches each gap between levels, to minimise the pinball loss. So
intervals can be skewed, and differently so from row to row, while the levels stay in order.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._calibration.curves import Curves, normal_scores
from scalerfm._noise import Forecast, KernelBasis, LeaveOneOut
from scalerfm._posteriors import Posterior
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, compiled

_LEVELS = (0.005, 0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975, 0.995)
_MEDIAN = len(_LEVELS) // 2
_MOST_STRETCH = 4.0  # in logarithms, either way


@dataclass(frozen=True)
class Sharp:
    basis: KernelBasis  # outputs: the log stretch of each gap, the shift, and a log stretch of all the gaps
    median: float
    gaps: Tensor

    @classmethod
    def fit(cls, rehearsal: LeaveOneOut, start: KernelBasis | None, generator: torch.Generator) -> Self:
        forecast, grid = rehearsal.forecast, normal_scores(_LEVELS).to(rehearsal.forecast.sd)
        inputs, z = forecast.inputs.float(), forecast.z.float()
        levels = z.new_tensor(_LEVELS)
        quantiles = z.quantile(levels).double()
        # Few rows say little about the tails, so they lean on the normal's. That also keeps ties apart.
        gaps = quantiles.diff().lerp(grid.diff() * (z.std() + 1e-6), max(0.02, 200 / (200 + len(z))))
        median = float(quantiles[_MEDIAN])

        # Dividing by a power of the normal density makes the tails count. A row counts by the root of its scale:
        # between the target's own units, which a few wide rows would rule, and none.
        level_weights = (grid.square() / 2).exp().float() ** 0.75 * 2.5 / len(_LEVELS)
        row_weights = forecast.scale.float() ** 0.5
        row_weights = row_weights / (row_weights * z.abs().clamp_min(1e-6)).mean()
        objective = Pinball(z - median, row_weights, levels, level_weights, gaps.float(), median)

        outputs = len(_LEVELS) + 1
        basis = KernelBasis.start(inputs, outputs, generator) if start is None else start.with_outputs(outputs)
        return cls(basis.fit(inputs, rehearsal.n_tuning, objective, generator), median, gaps)

    def __call__(self, forecast: Forecast, posterior: Posterior, products: Products) -> Curves:
        trust, grid = forecast.trust[:, None], normal_scores(_LEVELS)
        knots = self.median + _deviations(self.basis(forecast.inputs).T, self.gaps.to(trust)).T
        z = torch.lerp(grid.to(trust), knots, trust)
        return Curves(grid, forecast.moments.mean[:, None] + forecast.scale[:, None] * z)


def _deviations(out: Tensor, gaps: Tensor) -> Tensor:
    """(levels, n): each knot less the common median, from the model's (outputs, n)."""
    stretches, shift, common = out.split([len(gaps), 1, 1])
    widths = gaps[:, None] * (stretches + common).clamp(-_MOST_STRETCH, _MOST_STRETCH).exp()
    steps = torch.nn.functional.pad(widths.cumsum(0), (0, 0, 1, 0))
    return torch.addcmul(steps - steps[_MEDIAN], shift, _shift_unit(gaps))


def _shift_unit(gaps: Tensor) -> Tensor:
    return gaps[_MEDIAN - 1 : _MEDIAN + 1].mean()


@dataclass(frozen=True)
class Pinball:
    """The weighted pinball loss of each row's knots."""

    z: Tensor  # (n,) less the median
    row_weights: Tensor
    levels: Tensor
    level_weights: Tensor
    gaps: Tensor
    median: float

    def losses(self, rows: Tensor | slice, out: Tensor, sizes: Tensor | float = 1.0) -> Tensor:
        error = self.z[rows] + self.median - (self.median + _deviations(out, self.gaps)) * sizes
        slopes = self.levels[:, None] - (error < 0).to(error)
        return self.level_weights @ (slopes * error) * self.row_weights[rows]

    def slopes(self, rows: Tensor, out: Tensor) -> Tensor:
        """The knots are linear in the gaps' widths and the shift, through `_to_knots`."""
        stretches, shift, common = out.split([len(self.gaps), 1, 1])
        stretches = stretches + common
        held = stretches.clamp(-_MOST_STRETCH, _MOST_STRETCH)
        factors = held.exp()
        above = self._to_knots @ torch.cat([factors, shift]) > self.z.index_select(0, rows)
        at_knots = torch.where(above, *self._pulls).mul_(self.row_weights.index_select(0, rows))
        at_factors, at_shift = (self._to_knots.T @ at_knots).split([len(self.gaps), 1])
        at_stretches = at_factors * factors * (held == stretches)
        return torch.cat([at_stretches, at_shift, at_stretches.sum(0, keepdim=True)])

    def slopes_on_host(self, rows: Array, out: Array) -> Array:
        return _pinball_slopes(rows, out, *self._arrays)

    def judge(self, out: Tensor) -> Tensor:
        sizes = torch.logspace(-0.1, 0.3, 9, device=out.device)[:, None, None]
        return self.losses(slice(out.shape[1]), out, sizes).mean(1).min()

    @cached_property
    def _to_knots(self) -> Tensor:
        """(levels, gaps + 1): from the gaps' factors and the shift to the deviations."""
        below = self.gaps.expand(len(self.levels), -1).tril(-1)
        return torch.cat([below - below[_MEDIAN], _shift_unit(self.gaps).expand(len(below), 1)], 1)

    @cached_property
    def _pulls(self) -> tuple[Tensor, Tensor]:
        """(levels, 1) the slopes of the loss in a knot that is above its row, and in one that is not."""
        return ((1 - self.levels) * self.level_weights)[:, None], (-self.levels * self.level_weights)[:, None]

    @cached_property
    def _arrays(self) -> list[Array]:
        return [each.numpy() for each in (self.z, self.row_weights, self._to_knots, torch.cat(self._pulls, 1))]


@compiled
def _pinball_slopes(rows: Array, out: Array, z: Array, row_weights: Array, to_knots: Array, pulls: Array) -> Array:
    n_gaps, slopes = len(out) - 2, np.zeros_like(out)
    terms = np.zeros((n_gaps + 1, out.shape[1]), np.float32)
    for i in range(len(rows)):
        terms[n_gaps, i] = out[n_gaps, i]
        for gap in range(n_gaps):
            terms[gap, i] = math.exp(min(max(out[gap, i] + out[-1, i], -_MOST_STRETCH), _MOST_STRETCH))
    at_knots = np.dot(to_knots, terms)  # the knots themselves, until they are overwritten
    for level in range(len(at_knots)):
        for i, row in enumerate(rows):
            at_knots[level, i] = pulls[level, int(at_knots[level, i] <= z[row])] * row_weights[row]
    at_terms = np.dot(to_knots.T, at_knots)
    for i in range(len(rows)):
        slopes[n_gaps, i] = at_terms[n_gaps, i]
        for gap in range(n_gaps):
            if abs(out[gap, i] + out[-1, i]) <= _MOST_STRETCH:
                slopes[gap, i] = at_terms[gap, i] * terms[gap, i]
                slopes[-1, i] += slopes[gap, i]
    return slopes
