"""The distribution of each of n amounts, given its mean μ.

Its variance is μ² (own + excess). The first part is that of events which come at a known rate, and
the second is that of the rate itself, which is taken to be a gamma. Tails are worked in normal
scores, each from its own side, so that a chance of 1e-100 keeps its digits.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from scalerfm_solvers._machine import Array

_FURTHEST = 37.0  # the normal score of float64's least chance
_LEAST_MEAN = 1e-200  # stands for the mean of a row without exposure
_LEAST_EXCESS = (
    1e-4  # of a count's variance over its mean, which keeps a negative binomial's size finite
)


@dataclass(frozen=True)
class Law(ABC):
    mean: Array
    own: Array
    excess: Array

    @property
    def relative_variance(self) -> Array:
        return np.asarray(self.own + self.excess)

    @property
    def std(self) -> Array:
        return np.asarray(self.mean * np.sqrt(self.relative_variance))

    @property
    def chance_of_any(self) -> Array:
        return np.asarray(-np.expm1(self._log_chance_of_zero))

    def score(self, y: Array, within: Array | float = 1.0) -> Array:
        """The normal score of P(Y < y) + within · P(Y = y).

        With a uniform ``within`` it is standard normal under the law (Dunn and Smyth, 1996).
        """
        rows = np.arange(len(y))
        is_upper = y > self.mean
        before, through = (self._tail(each, rows, is_upper) for each in (self._before(y), y))
        return _score(before + within * (through - before), is_upper)

    def quantiles(self, scores: Array) -> Array:
        """(n, k) the least amount whose `score` reaches each of these."""
        quantiles = np.zeros(scores.shape)
        of_zero = -special.ndtri(self.chance_of_any)
        rows, places = np.nonzero((scores > of_zero[:, None]) & (self.mean > 0)[:, None])
        wanted = scores[rows, places].clip(-_FURTHEST, _FURTHEST)
        quantiles[rows, places] = self._positive_quantiles(wanted, rows)
        return quantiles

    @abstractmethod
    def log_density(self, y: Array) -> Array:
        """The log of the chance of y or, where the law has a density, of that."""

    @property
    @abstractmethod
    def _log_chance_of_zero(self) -> Array: ...

    @abstractmethod
    def _before(self, y: Array) -> Array:
        """An amount t with P(Y ≤ t) = P(Y < y)."""

    @abstractmethod
    def _tail(self, y: Array, rows: Array, is_upper: Array) -> Array:
        """P(Y > y) where ``is_upper``, and elsewhere P(Y ≤ y), under the laws of these rows."""

    @abstractmethod
    def _positive_quantiles(self, scores: Array, rows: Array) -> Array: ...


@dataclass(frozen=True)
class NegativeBinomial(Law):
    """Whole numbers. With a variance of μ (1 + o), its size is μ / o. As o falls to 0 it is Poisson's."""

    @cached_property
    def _odds(self) -> Array:
        return np.asarray((self.mean * self.relative_variance - 1).clip(min=_LEAST_EXCESS))

    @cached_property
    def _size(self) -> Array:
        return np.asarray(self.mean.clip(min=_LEAST_MEAN) / self._odds)

    def log_density(self, y: Array) -> Array:
        ways = -special.betaln(self._size, y + 1) - np.log(self._size + y)
        return np.asarray(ways - y * np.log1p(1 / self._odds) + self._log_chance_of_zero)

    @property
    def _log_chance_of_zero(self) -> Array:
        return np.asarray(-self._size * np.log1p(self._odds))

    def _before(self, y: Array) -> Array:
        return np.asarray(np.ceil(y) - 1)

    def _tail(self, y: Array, rows: Array, is_upper: Array) -> Array:
        size, odds = self._size[rows], self._odds[rows]
        count = np.floor(y.clip(min=0)) + 1
        a, b = np.where(is_upper, count, size), np.where(is_upper, size, count)
        return np.where(
            y < 0, is_upper, special.betainc(a, b, np.where(is_upper, odds, 1) / (1 + odds))
        )

    def _positive_quantiles(self, scores: Array, rows: Array) -> Array:
        """From Cornish and Fisher's guess, by steps that double until they bracket it, and then halve."""
        mean, odds = self.mean[rows], self._odds[rows]
        guess = mean + scores * np.sqrt(mean * (1 + odds)) + (1 + 2 * odds) * (scores**2 - 1) / 6
        probe = np.round(guess).clip(min=1)
        short, enough = np.zeros(len(rows)), np.full(len(rows), np.inf)
        left = np.arange(len(rows))
        step = 1.0
        while len(left):
            is_upper = probe > mean[left]
            reached = _score(self._tail(probe, rows[left], is_upper), is_upper) >= scores[left]
            enough[left[reached]] = probe[reached]
            short[left[~reached]] = probe[~reached]
            middle = np.floor((short[left] + enough[left]) / 2)
            probe = np.where(
                reached, np.maximum(probe - step, middle), np.minimum(probe + step, middle)
            )
            is_open = (short[left] < middle) & (probe < enough[left])
            left, probe, step = left[is_open], probe[is_open], 2 * step
        return enough


@dataclass(frozen=True)
class PoissonGamma(Law):
    """Tweedie's law of a power p from 1 to 2: a sum of λ = 1 / (own (2 - p)) gamma amounts on average.

    Its mass at zero, its mean and its variance are exact. The rest is one gamma in place of the
    series (Dunn and Smyth, 2005), which is exact for few events and for many, and has a closed inverse.
    """

    power: float

    @cached_property
    def _log_chance_of_zero(self) -> Array:
        excess = self.excess.clip(min=1e-12)
        return np.asarray(-np.log1p(excess / (self.own * (2 - self.power))) / excess)

    @cached_property
    def _gamma(self) -> tuple[Array, Array]:
        """The shape and the scale of a positive amount."""
        chance = self.chance_of_any
        shape = 1 / (chance * (1 + self.relative_variance) - 1).clip(min=1e-12)
        return shape, self.mean.clip(min=_LEAST_MEAN) / (chance * shape)

    def log_density(self, y: Array) -> Array:
        shape, scale = self._gamma
        x = np.where(y > 0, y / scale, 1)
        positive = (shape - 1) * np.log(x) - x - special.gammaln(shape) - np.log(scale)
        return np.where(y > 0, positive + np.log(self.chance_of_any), self._log_chance_of_zero)

    def _before(self, y: Array) -> Array:
        return np.where(y > 0, y, -1)

    def _tail(self, y: Array, rows: Array, is_upper: Array) -> Array:
        shape, scale = (each[rows] for each in self._gamma)
        chance = self.chance_of_any[rows]
        x = y.clip(min=0) / scale
        below = np.exp(self._log_chance_of_zero[rows]) + chance * special.gammainc(shape, x)
        return np.where(
            y < 0, is_upper, np.where(is_upper, chance * special.gammaincc(shape, x), below)
        )

    def _positive_quantiles(self, scores: Array, rows: Array) -> Array:
        shape, scale = (each[rows] for each in self._gamma)
        chance = self.chance_of_any[rows]
        above = special.ndtr(-scores) / chance
        below = (special.ndtr(scores) - np.exp(self._log_chance_of_zero[rows])) / chance
        x = np.empty(len(rows))
        upper = scores > 0
        x[upper] = special.gammainccinv(shape[upper], above[upper].clip(max=1))
        x[~upper] = special.gammaincinv(shape[~upper], below[~upper].clip(min=0))
        return np.asarray(scale * x)


def _score(tail: Array, is_upper: Array) -> Array:
    return np.asarray(
        np.where(is_upper, -1, 1) * special.ndtri(tail.clip(0, 1)).clip(-_FURTHEST, _FURTHEST)
    )
