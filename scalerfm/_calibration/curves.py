"""Quantile curves: for each row, an increasing map from a score to the target.

A curve is piecewise linear through its knots, and goes on straight beyond the outer ones, so its tails never
saturate. Its inverse turns an observed target into a score. Calibration then picks one score for each level,
the same for all rows, which is why quantiles cannot cross.
"""

import functools
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from scalerfm._noise import Forecast
from scalerfm._posteriors import Posterior
from scalerfm_solvers._kernels import Products


@dataclass(frozen=True)
class Curves:
    grid: Tensor  # (g,) increasing scores, on the host
    knots: Tensor  # (n, g) each row's target at those scores, strictly increasing

    def at(self, scores: Tensor) -> Tensor:
        """(n, s) scores -> (n, s) targets."""
        return _interpolate(scores, self.grid.expand_as(self.knots), self.knots)

    def score(self, y: Tensor) -> Tensor:
        """(n,) targets -> (n,) scores."""
        return _interpolate(y[:, None], self.knots, self.grid.expand_as(self.knots))[:, 0]


class Shape(Protocol):
    def __call__(self, forecast: Forecast, posterior: Posterior, products: Products) -> Curves: ...


@dataclass(frozen=True)
class Symmetric:
    """The score is the residual over the sd, or with ``scaled=False`` the residual itself."""

    scaled: bool

    def __call__(self, forecast: Forecast, posterior: Posterior, products: Products) -> Curves:
        mean, half_width = forecast.moments.mean, forecast.sd if self.scaled else 1
        return Curves(
            torch.tensor([-1.0, 1.0], dtype=mean.dtype), torch.stack([mean - half_width, mean + half_width], 1)
        )


@functools.cache
@torch.inference_mode(False)  # a prediction may be the first to ask, and a fit the next
def normal_scores(levels: tuple[float, ...]) -> Tensor:
    return torch.as_tensor(torch.special.ndtri(torch.tensor(levels, dtype=torch.float64)))


def _interpolate(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    right = torch.searchsorted(xs.contiguous(), x.contiguous()).clamp(1, xs.shape[1] - 1)
    x0, x1, y0, y1 = (xs.gather(1, right - 1), xs.gather(1, right), ys.gather(1, right - 1), ys.gather(1, right))
    return y0 + (x - x0) / (x1 - x0) * (y1 - y0)
