"""Quantile trees as candidates beside the sharp quantiles.

On each side of the median, boosters estimate the bound of the 95% interval: one from the row
itself, and one from the GP's forecast. The bound that is used averages theirs and the sharp one,
with weights that the tuning rows choose, and that side's knots are stretched to meet it. The
conformal step still comes last.
"""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._noise import Forecast, LeaveOneOut
from scalerfm._posteriors import Posterior
from scalerfm._quantiles.curves import Curves
from scalerfm._quantiles.sharp import LEVELS, Sharp
from scalerfm._trees import Examples, Forest, TreeOptions, boost_quantile, features_of, side_by_side
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, Array, moved

_BOUNDS = (0.025, 0.975)  # levels, which are among the sharp knots
_MEDIAN = LEVELS.index(0.5)

_STEPS = 6  # the weights are multiples of one over this. Few rows lie beyond a bound to tell more
_LEAST_STRETCH = 0.05  # keeps a side's knots apart
_MOST_STRETCH = 6.0  # beyond which a booster is ignored. Saved models depend on this and the last
_NODES_OF_THE_MEAN = 16  # where those are limited, for each node of one forest here
_NEAR_BEST = 0.5  # standard errors, within which weights are as good as the best, and are averaged


class _View(NamedTuple):
    """What a booster sees, and the value that it starts from."""

    features: Tensor
    base: Tensor


@dataclass(frozen=True)
class TreeQuantiles:
    sharp: Sharp
    forests: tuple[Forest, ...]  # for each bound, one for each view
    weights: Array  # (bounds, views). The sharp bound has the rest

    n_forests: ClassVar[int] = 2 * len(_BOUNDS)

    @staticmethod
    def boost(held_out: LeaveOneOut, options: TreeOptions, seed: int) -> tuple[Forest, ...]:
        """The forests, which need neither the noise model nor the sharp quantiles."""
        y = held_out.forecast.rows.y.cpu().numpy()
        views = moved(_views(held_out.forecast), HOST)
        options = options.shared_by(_NODES_OF_THE_MEAN)

        def boost(task: tuple[float, _View], threads: int) -> Forest:
            level, (features, base) = task
            examples = Examples(features.numpy(), y - base.numpy(), np.ones(len(y)))
            training = examples.at(slice(held_out.n_tuning, None))
            tuning = examples.at(slice(held_out.n_tuning))
            return boost_quantile(level, training, tuning, options, seed, threads)

        return tuple(side_by_side(boost, list(itertools.product(_BOUNDS, views))))

    @classmethod
    def fit(
        cls, sharp: Sharp, forests: tuple[Forest, ...], tuning: Forecast, curves: Curves
    ) -> Self | Sharp:
        """``curves`` are the sharp ones of the tuning rows. They stay alone if no tree helps."""
        y = tuning.rows.y.cpu().numpy()
        knots = curves.knots.double().cpu().numpy()
        estimates = _estimates(forests, moved(_views(tuning), HOST)).numpy()
        weights = np.array(
            [_weights(level, knots, own, y) for level, own in zip(_BOUNDS, estimates, strict=True)]
        )
        return cls(sharp, forests, weights) if weights.any() else sharp

    def __call__(self, forecast: Forecast, posterior: Posterior, products: Products) -> Curves:
        curves = self.sharp(forecast, posterior, products)
        tensors = curves.knots.double(), _estimates(self.forests, _views(forecast)), forecast.trust
        operands: list[Any]
        if curves.knots.is_cpu:  # where NumPy is the quicker on a few rows
            operands = [*(each.numpy() for each in tensors), self.weights]
        else:
            operands = [*tensors, torch.tensor(self.weights).to(curves.knots.device)]
        knots, estimates, trust, weights = operands
        lower, upper = (
            1 + trust * (_stretch(level, knots, estimates[bound], weights[bound]) - 1)
            for bound, level in enumerate(_BOUNDS)
        )
        median = knots[:, _MEDIAN, None]
        deviations = knots - median
        deviations[:, :_MEDIAN] *= lower[:, None]
        deviations[:, _MEDIAN:] *= upper[:, None]
        stretched = median + deviations
        if isinstance(stretched, np.ndarray):
            stretched = torch.from_numpy(stretched)
        return Curves(curves.grid, stretched.to(curves.knots))


def _views(forecast: Forecast) -> list[_View]:
    """Refinement has seen the training rows, so the GP's errors there are a little too small.

    The first view is free of that: it has the row and the trees' mean, which is the last error feature.
    """
    moments = forecast.moments
    row = torch.cat([features_of(forecast.rows), moments.error_features[:, -1:].float()], 1)
    return [
        _View(row, torch.zeros_like(moments.mean)),
        _View(forecast.inputs.float(), moments.mean),
    ]


def _estimates(forests: tuple[Forest, ...], views: list[_View]) -> Tensor:
    """(bounds, views, n)."""
    pairs = zip(forests, itertools.cycle(views), strict=False)
    estimates = torch.stack([base + forest.at(features) for forest, (features, base) in pairs])
    return estimates.view(len(_BOUNDS), len(views), len(views[0].base))


def _stretch(level: float, knots: Any, estimates: Any, weights: Any) -> Any:
    """The factor on each row's distance from the median to its sharp bound, for arrays or tensors.

    A booster that puts the bound across the median, or wildly far from it, has missed what the GP
    knows: a group too rare for a leaf, say. For that row it has no say.
    """
    where: Any = torch.where if isinstance(knots, Tensor) else np.where
    median = knots[:, _MEDIAN]
    distance = knots[:, LEVELS.index(level)] - median
    factors = (estimates - median) / where(distance != 0, distance, np.inf)
    factors = where((factors > 0) & (factors < _MOST_STRETCH), factors, 1)
    return (1 + weights @ (factors - 1)).clip(min=_LEAST_STRETCH)


def _weights(level: float, knots: Array, estimates: Array, y: Array) -> Array:
    """By the pinball loss, once the bound is scaled to its level, as calibration will do.

    Few rows lie beyond a bound, so the best weights are partly luck. All that are near the best are
    averaged.
    """
    grid = itertools.product(range(_STEPS + 1), repeat=len(estimates))
    candidates = np.array([each for each in grid if sum(each) <= _STEPS]) / _STEPS
    side = np.sign(level - 0.5)
    tail = min(level, 1 - level)
    outward = side * (y - knots[:, _MEDIAN])
    sharp_distance = np.abs(knots[:, LEVELS.index(level)] - knots[:, _MEDIAN]) + 1e-300

    def losses(weights: Array) -> Array:
        distance = sharp_distance * _stretch(level, knots, estimates, weights)
        distance = distance * np.quantile(outward / distance, 1 - tail)
        return np.asarray(tail * distance + (outward - distance).clip(min=0))

    by_row = np.array([losses(weights) for weights in candidates])
    excess = by_row - by_row[by_row.mean(1).argmin()]
    near_best = excess.mean(1) <= _NEAR_BEST * excess.std(1) / np.sqrt(len(y))
    return np.asarray(candidates[near_best].mean(0))
