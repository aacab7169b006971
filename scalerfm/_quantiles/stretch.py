"""Giving a model's spread the size and the contrast that held-out errors show.

A spread s(x) has a size, its mean, and a contrast, its standard deviation over that mean. One that
was learned from overfitted errors is too small, and varies with the model's own whims. It becomes

    size · s^k / mean(s^k),    where k = min(contrast / its own contrast, 1).

A power leaves next to no spread to a row that had next to none, such as a repeat of a training row.
Beyond the data k rises to 1, since the posterior's variance is then all that is known.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.special import ndtri

from scalerfm._quantiles.curves import Curves
from scalerfm_solvers._machine import Array

_COVERAGE = 0.95  # of the interval by which quantiles are measured
_SCORE = float(ndtri((1 + _COVERAGE) / 2))
_SCORED_COVERAGES = np.array([0.8, 0.9, 0.95])  # the last alone would rest on a few rows
_CONTRASTS = np.linspace(0, 1.5, 16)  # that are tried, as shares of the folds' own mean contrast
_LEAST = 1e-12  # of a spread, for a model without any error


@dataclass(frozen=True)
class Stretch:
    own: Array  # (n,) the spread of the model's own rows, each left out
    size: float
    power: float  # k

    @classmethod
    def of(cls, spread: Array) -> Self:
        """One that changes nothing."""
        spread = spread.clip(min=_LEAST)
        return cls(spread, float(spread.mean()), 1.0)

    @property
    def own_contrast(self) -> float:
        return float(self.own.std() / self.own.mean()) + _LEAST

    @property
    def growth(self) -> float:
        """Of the mean spread."""
        return self.size / float(self.own.mean())

    def to(self, size: float, contrast: float) -> Self:
        return replace(self, size=size, power=min(contrast / self.own_contrast, 1))

    def factors(self, spread: Array, trust: Array) -> Array:
        """(n,) on each row's spread."""
        own_size = self.own.mean()
        normaliser = np.mean((self.own / own_size) ** self.power)
        flattening = (spread.clip(min=_LEAST) / own_size) ** (self.power - 1) / normaliser
        return np.asarray(self.growth * flattening**trust)


class Fold(NamedTuple):
    """A cross-fitted model's stretch, and its n held-out rows."""

    stretch: Stretch
    errors: Array
    spread: Array
    trust: Array


def shared_stretches(final: Stretch, folds: list[Fold]) -> list[Stretch]:
    """The final model's and then each fold's, with one contrast and one size on new rows.

    The contrast is that with the least interval score on the held-out errors, and the size that at
    which they are covered.
    """
    errors = np.abs(np.concatenate([fold.errors for fold in folds]))

    def spread_at(contrast: float) -> Array:
        unit = [fold.stretch.to(1.0, contrast) for fold in folds]
        pairs = zip(unit, folds, strict=True)
        spread = [fold.spread * own.factors(fold.spread, fold.trust) for own, fold in pairs]
        return np.concatenate(spread).clip(min=_LEAST)

    def loss(contrast: float) -> float:
        spread = spread_at(contrast)
        half_widths = np.outer(spread, np.quantile(errors / spread, _SCORED_COVERAGES))
        misses = (errors[:, None] - half_widths).clip(min=0)
        return float((half_widths + misses / (1 - _SCORED_COVERAGES)).mean())

    usual = np.mean([fold.stretch.own_contrast for fold in folds])
    contrast = float(min(usual * _CONTRASTS, key=loss))
    spread = spread_at(contrast)
    size = max(float(np.quantile(errors / spread, _COVERAGE)) / _SCORE, _LEAST)
    # A fold's own size is that of the rows that it was fitted to, and its held-out rows have another.
    return [
        final.to(size * float(spread.mean()), contrast),
        *(fold.stretch.to(size, contrast) for fold in folds),
    ]


def spread_of(curves: Curves) -> Array:
    """(n,) the sd of a normal with the same interval, for curves on the host."""
    scores = torch.tensor([-_SCORE, _SCORE], dtype=torch.float64)
    lower, upper = curves.at(scores.expand(len(curves.knots), -1)).numpy().T
    return np.asarray((upper - lower) / (2 * _SCORE))
