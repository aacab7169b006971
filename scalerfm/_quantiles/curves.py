"""Quantile curves: for each row, an increasing map from a score to the target.

A curve is piecewise linear through its knots, and goes on straight beyond the outer ones, so its
tails never saturate. Its inverse turns an observed target into a score. Calibration then picks one
score for each level, the same for all rows, which is why quantiles cannot cross.
"""

import functools
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from scalerfm._noise import Forecast
from scalerfm._posteriors import Posterior
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array


@dataclass(frozen=True)
class Curves:
    grid: Tensor  # (g,) increasing scores, or (n, g) if each row has its own. On the host
    knots: Tensor  # (n, g) each row's target at those scores, strictly increasing

    def __getitem__(self, rows: Array | slice) -> "Curves":
        return Curves(self.grid if self.grid.ndim == 1 else self.grid[rows], self.knots[rows])

    @property
    def medians(self) -> Array:
        """(n,) for curves on the host."""
        return self.at(self.knots.new_zeros(len(self.knots), 1))[:, 0].numpy()

    def stretched(self, factors: Array) -> "Curves":
        """About each row's median. A narrow curve may lie to one side of the mean, and must stay there."""
        centre, factor = (torch.from_numpy(each)[:, None] for each in (self.medians, factors))
        return Curves(self.grid, centre + factor * (self.knots - centre))

    def at(self, scores: Tensor) -> Tensor:
        """(n, s) scores -> (n, s) targets."""
        return _interpolate(scores, self.grid.expand_as(self.knots), self.knots)

    def score(self, y: Tensor) -> Tensor:
        """(n,) targets -> (n,) scores."""
        return _interpolate(y[:, None], self.knots, self.grid.expand_as(self.knots))[:, 0]


class Shape(Protocol):
    """A kind of calibration: it gives the shape of each row's distribution, as a quantile curve.

    The conformal step makes any increasing curve valid. A better shape makes intervals narrower.
    """

    def __call__(self, forecast: Forecast, posterior: Posterior, products: Products) -> Curves:
        """Knots in standardised units, on the forecast's device. The grid is the same each call."""


@dataclass(frozen=True)
class Symmetric:
    """The score is the residual over the sd, or with ``scaled=False`` the residual itself."""

    scaled: bool

    def __call__(self, forecast: Forecast, posterior: Posterior, products: Products) -> Curves:
        mean = forecast.moments.mean
        half_width = forecast.sd if self.scaled else 1
        grid = torch.tensor([-1.0, 1.0], dtype=mean.dtype)
        return Curves(grid, torch.stack([mean - half_width, mean + half_width], 1))


@functools.cache
@torch.inference_mode(False)  # a prediction may be the first to ask, and a fit the next
def normal_scores(levels: tuple[float, ...]) -> Tensor:
    """The standard normal's quantiles, on the host."""
    return torch.as_tensor(torch.special.ndtri(torch.tensor(levels, dtype=torch.float64)))


def _interpolate(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """Each row's (s,) x through its own (g,) knots. The outer pieces go on without end."""
    right = torch.searchsorted(xs.contiguous(), x.contiguous()).clamp(1, xs.shape[1] - 1)
    left = right - 1
    x0, x1 = xs.gather(1, left), xs.gather(1, right)
    y0, y1 = ys.gather(1, left), ys.gather(1, right)
    return y0 + (x - x0) / (x1 - x0) * (y1 - y0)
