"""The distribution of a target with masses: each with its chance, and the interior with the rest.

With a chance p of the lower mass and q of the interior, the interior's quantile at level u is the
whole distribution's at p + q u. So each row's curve has scores of its own, and is flat on a mass.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from scalerfm._encoding import MASS_TOLERANCE, Target
from scalerfm._noise import Masses
from scalerfm._quantiles import LEVELS, Curves
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import uniform

# Of the interior's knots. Beyond the outer ones a curve runs straight to the mass.
_SCORES = np.r_[-5, -3.5, ndtri(LEVELS), 3.5, 5]
_MASS_REACH = 6.0  # the score at which a mass ends, beyond that of its least chance
_FLAT = MASS_TOLERANCE / 100  # the rise of a curve across a mass, which `Target.restore` rounds off
_APART = MASS_TOLERANCE * 100  # the least step between the interior's knots, which it does not
_TIES_SEED = 0x71E5


@dataclass(frozen=True)
class Hurdle:
    """For n rows, in standardised units."""

    chances: Array  # (n, s) of each mass
    mean: Array  # the interior's, with the trend
    sd: Array  # likewise
    curves: Curves  # likewise

    def widened(self, added_variance: Array, masses: Masses) -> Self:
        """For rows that lack a value. The more it matters, the nearer they are to the average row."""
        if not added_variance.any():
            return self
        share = np.sqrt(added_variance.clip(max=1))[:, None]
        chances = self.chances + share * (masses.shares.numpy() - self.chances)
        room = (masses.most_variance - self.sd**2).clip(min=0)
        sd = np.sqrt(self.sd**2 + np.minimum(added_variance, room))
        curves = self.curves.stretched(sd / self.sd)
        return replace(self, chances=chances, sd=sd, curves=curves)

    def moments(self, values: Array, mean: Array, std: Array) -> tuple[Array, Array]:
        """The whole mean and std, from the masses' values and the interior's two, in any units."""
        inside = 1 - self.chances.sum(1)
        whole = self.chances @ values + inside * mean
        on_masses = (self.chances * (values - whole[:, None]) ** 2).sum(1)
        return whole, np.sqrt(on_masses + inside * (std**2 + (mean - whole) ** 2))

    def whole_curves(self, target: Target) -> Curves:
        """A target beyond a mass may yet occur, so the curves rise again past them."""
        n = len(self.mean)
        low, high = target.standardised_masses
        below, above = self.chances_by_side(target)
        inside = 1 - below - above
        grid = ndtri(below[:, None] + inside[:, None] * ndtr(_SCORES))
        steps = _APART * np.arange(1, len(_SCORES) + 1)
        knots = self.curves.at(torch.tensor(_SCORES).expand(n, -1)).numpy()
        knots = knots.clip(low + steps, high - steps[::-1])

        reach = np.full(n, _MASS_REACH)
        if np.isfinite(low):
            grid = np.c_[-reach - 1, -reach, ndtri(below), grid]
            knots = np.c_[np.tile([low - 1, low - _FLAT, low], (n, 1)), knots]
        if np.isfinite(high):
            grid = np.c_[grid, -ndtri(above), reach, reach + 1]
            knots = np.c_[knots, np.tile([high - _FLAT, high, high + 1], (n, 1))]
        return Curves(torch.from_numpy(grid), torch.from_numpy(knots))

    def chances_by_side(self, target: Target) -> Array:
        """(2, n) of the lower mass and the upper, with zeros for one that the target lacks."""
        chances = np.zeros((2, len(self.mean)))
        chances[np.isfinite(target.standardised_masses)] = self.chances.T
        return chances


def untied(scores: Array, batch: Batch, hurdle: Hurdle, target: Target) -> Array:
    """A row on a mass gets a level at random within it, by its position (Dunn and Smyth, 1996).

    A right model's scores are then normal, so the conformal step leaves its chances as they are.
    """
    draws = uniform(batch.position, _TIES_SEED)
    sides = zip(target.masses, hurdle.chances_by_side(target), (1, -1), strict=True)
    for mass, chance, sign in sides:
        if mass is not None:
            within = sign * ndtri(draws * chance).clip(min=-_MASS_REACH)
            scores = np.where(batch.y == mass, within, scores)
    return scores
