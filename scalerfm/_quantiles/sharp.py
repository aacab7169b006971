"""Sharp quantiles: each level has parameters of its own, at one posterior solve a query.

The quantile at level δ is mean + scale · z_δ(x). The z_δ start as the quantiles of the held-out
z-scores. A kernel model with outputs (s₁ ... s₈, t, c) then shifts the median and stretches the gap
gⱼ between each pair of neighbouring levels:

    z_median(x) = median + t(x) · (the mean of the two middle gaps)
    zⱼ₊₁(x) - zⱼ(x) = gⱼ exp(sⱼ(x) + c(x))

It is trained on the pinball loss (Koenker and Bassett, 1978). So intervals can be skewed, and
differently so from row to row, while the levels stay in order. The cost is that of `KernelBasis`.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding import microaggregated
from scalerfm._noise import Forecast, KernelBasis, LeaveOneOut
from scalerfm._posteriors import Posterior
from scalerfm._quantiles.curves import Curves, normal_scores
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, compiled

# The median, and the ends of the 50, 80, 95 and 99% intervals. Saved models depend on these.
LEVELS = (0.005, 0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975, 0.995)
_MEDIAN = len(LEVELS) // 2  # its place among them
_MOST_STRETCH = 4.0  # in logarithms, either way, which keeps a gap finite and above zero

# The normal's gaps count as this many rows in the starting gaps, which also keeps tied quantiles apart.
_NORMAL_ROWS = 200  # one of which lies beyond each outermost level
# A level's loss is divided by this power of the normal density there. With 1, the tails' noise rules.
_TAIL_EMPHASIS = 0.75
_LOSS_SCALE = 2.5  # sets the loss against the basis's prior


@dataclass(frozen=True)
class Sharp:
    basis: KernelBasis  # outputs: each gap's log stretch, the shift, and a log stretch of all gaps
    median: float  # of the held-out z-scores
    gaps: Tensor  # (levels - 1,) between their quantiles

    @classmethod
    def fit(
        cls, held_out: LeaveOneOut, start: KernelBasis | None, generator: torch.Generator
    ) -> Self:
        """``start`` is a trained basis, such as the noise model's, whose metric is a head start."""
        forecast = held_out.forecast
        grid = normal_scores(LEVELS).to(forecast.sd)
        inputs = forecast.inputs.float()
        z = forecast.z.float()
        levels = z.new_tensor(LEVELS)
        median, gaps = _starting_knots(microaggregated(z, held_out.least_rows), levels, grid)

        objective = Pinball(
            z=z - median,
            row_weights=_row_weights(z, forecast.scale),
            levels=levels,
            level_weights=_level_weights(grid),
            gaps=gaps.float(),
            median=median,
        )
        outputs = len(gaps) + 2
        if start is None:
            start = held_out.basis(inputs, outputs, generator)
        basis = start.with_outputs(outputs).fit(
            inputs, held_out.n_tuning, objective, held_out.options, generator
        )
        return cls(basis, median, gaps)

    def __call__(self, forecast: Forecast, posterior: Posterior, products: Products) -> Curves:
        """Beyond the data the knots fade to the normal's."""
        grid = normal_scores(LEVELS)
        trust = forecast.trust[:, None]
        out = self.basis(forecast.inputs).T
        learned = self.median + _deviations(out, self.gaps.to(trust)).T
        z = torch.lerp(grid.to(trust), learned, trust)
        return Curves(grid, forecast.moments.mean[:, None] + forecast.scale[:, None] * z)


def _starting_knots(z: Tensor, levels: Tensor, grid: Tensor) -> tuple[float, Tensor]:
    """The median of z, and its quantiles' gaps. With few rows those lean on a normal's."""
    quantiles = z.quantile(levels).double()
    # One wild z-score would otherwise set every row's width.
    sd = torch.minimum(z.std(), quantiles[-1].float() - quantiles[0].float())
    normal_gaps = grid.diff() * (sd + 1e-6)
    normal_share = _NORMAL_ROWS / (_NORMAL_ROWS + len(z))
    return float(quantiles[_MEDIAN]), quantiles.diff().lerp(normal_gaps, normal_share)


def _level_weights(grid: Tensor) -> Tensor:
    """The pinball loss of a tail is small, and unweighted would hardly count."""
    inverse_density = (grid.square() / 2).exp().float()
    return inverse_density**_TAIL_EMPHASIS * _LOSS_SCALE / len(LEVELS)


def _row_weights(z: Tensor, scale: Tensor) -> Tensor:
    """The scale's root: between no units and the target's, where a few wide rows would rule."""
    weights = scale.float() ** 0.5
    return weights / (weights * z.abs().clamp_min(1e-6)).mean()


def _deviations(out: Tensor, gaps: Tensor) -> Tensor:
    """(levels, n): each knot less the common median, from the model's (outputs, n)."""
    stretches, shift, common = out.split([len(gaps), 1, 1])
    widths = gaps[:, None] * (stretches + common).clamp(-_MOST_STRETCH, _MOST_STRETCH).exp()
    from_lowest = torch.nn.functional.pad(widths.cumsum(0), (0, 0, 1, 0))
    return torch.addcmul(from_lowest - from_lowest[_MEDIAN], shift, _shift_unit(gaps))


def _shift_unit(gaps: Tensor) -> Tensor:
    return gaps[_MEDIAN - 1 : _MEDIAN + 1].mean()


@dataclass(frozen=True)
class Pinball:
    """An `Objective`. With e = zᵢ - knot_δ, row i's loss is wᵢ Σ_δ v_δ max(δ e, (δ - 1) e)."""

    z: Tensor  # (n,) less the median
    row_weights: Tensor  # (n,) w
    levels: Tensor  # δ
    level_weights: Tensor  # v
    gaps: Tensor
    median: float

    def losses(self, rows: Tensor | slice, out: Tensor, sizes: Tensor | float = 1.0) -> Tensor:
        """With every knot multiplied by each of ``sizes``."""
        knots = (self.median + _deviations(out, self.gaps)) * sizes
        error = self.z[rows] + self.median - knots
        slopes = self.levels[:, None] - (error < 0).to(error)
        return self.level_weights @ (slopes * error) * self.row_weights[rows]

    def gradient(self, rows: Tensor, out: Tensor) -> Tensor:
        n_gaps = len(self.gaps)
        stretches, shift, common = out.split([n_gaps, 1, 1])
        stretches = stretches + common
        clamped = stretches.clamp(-_MOST_STRETCH, _MOST_STRETCH)
        factors = clamped.exp()
        knots = self._to_knots @ torch.cat([factors, shift])

        above = knots > self.z.index_select(0, rows)
        d_knots = torch.where(above, *self._slopes).mul_(self.row_weights.index_select(0, rows))
        d_factors, d_shift = (self._to_knots.T @ d_knots).split([n_gaps, 1])
        d_stretches = d_factors * factors * (clamped == stretches)
        d_common = d_stretches.sum(0, keepdim=True)
        return torch.cat([d_stretches, d_shift, d_common])

    def gradient_on_host(self, rows: Array, out: Array) -> Array:
        return _pinball_gradient(rows, out, *self._arrays)

    def tuning_loss(self, out: Tensor) -> Tensor:
        sizes = torch.logspace(-0.1, 0.3, 9, device=out.device)  # an arbitrary grid, 0.8 to 2
        return self.losses(slice(out.shape[1]), out, sizes[:, None, None]).mean(1).min()

    @cached_property
    def _to_knots(self) -> Tensor:
        """(levels, gaps + 1): `_deviations` as a matrix, from the gaps' factors and the shift.

        The gradient needs the map's transpose, and as a matrix each direction is one product.
        Predictions keep the running sum, whose rounding cannot put the knots out of order or depend
        on the rest of the batch. The two round differently, so neither can stand in for the other
        without changing what a seed gives.
        """
        gaps_below = self.gaps.expand(len(self.levels), -1).tril(-1)
        shift = _shift_unit(self.gaps).expand(len(gaps_below), 1)
        return torch.cat([gaps_below - gaps_below[_MEDIAN], shift], 1)

    @cached_property
    def _slopes(self) -> tuple[Tensor, Tensor]:
        """(levels, 1) the loss's slope in a knot that is above its row, and in one that is not."""
        above = (1 - self.levels) * self.level_weights
        below = -self.levels * self.level_weights
        return above[:, None], below[:, None]

    @cached_property
    def _arrays(self) -> list[Array]:
        slopes = torch.cat(self._slopes, 1)
        return [each.numpy() for each in (self.z, self.row_weights, self._to_knots, slopes)]


@compiled
def _pinball_gradient(
    rows: Array,
    out: Array,
    z: Array,
    row_weights: Array,
    to_knots: Array,
    slopes: Array,
) -> Array:
    """`Pinball.gradient`. Columns of ``out`` past ``rows`` are padding, and get zeros."""
    n_gaps = len(out) - 2
    shift = n_gaps  # the places of the last two outputs
    common = n_gaps + 1

    terms = np.zeros((n_gaps + 1, out.shape[1]), np.float32)  # the gaps' factors, and the shift
    for i in range(len(rows)):
        terms[shift, i] = out[shift, i]
        for gap in range(n_gaps):
            stretch = out[gap, i] + out[common, i]
            terms[gap, i] = math.exp(min(max(stretch, -_MOST_STRETCH), _MOST_STRETCH))

    d_knots = np.dot(to_knots, terms)  # the knots themselves, until they are overwritten
    for level in range(len(d_knots)):
        for i, row in enumerate(rows):
            side = int(d_knots[level, i] <= z[row])
            d_knots[level, i] = slopes[level, side] * row_weights[row]

    d_terms = np.dot(to_knots.T, d_knots)
    d_out = np.zeros_like(out)
    for i in range(len(rows)):
        d_out[shift, i] = d_terms[shift, i]
        for gap in range(n_gaps):
            if abs(out[gap, i] + out[common, i]) <= _MOST_STRETCH:
                d_out[gap, i] = d_terms[gap, i] * terms[gap, i]
                d_out[common, i] += d_out[gap, i]
    return d_out
