"""The target's own units, and the standardised ones in which the model works."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Shards

TRANSFORMS = (None, "log", "log1p")
_LARGEST_EXPONENT = 300.0  # whose exponential can be squared in float64
MASS_TOLERANCE = 1e-8  # a standardised target this near a mass is on it: far above rounding


class _Moments(NamedTuple):
    n: int
    mean: float
    squares: float  # about the mean

    def plus(self, other: "_Moments") -> "_Moments":
        """As Chan, Golub and LeVeque (1979) merge them."""
        n = self.n + other.n
        gap = other.mean - self.mean
        share = other.n / max(n, 1)
        squares = self.squares + other.squares + gap * gap * self.n * share
        return _Moments(n, self.mean + gap * share, squares)


@dataclass(frozen=True)
class Target:
    transform: str | None
    bounds: tuple[float | None, float | None]
    centre: float = 0.0
    spread: float = 1.0
    fences: tuple[float, float] | None = None  # a transformed target beyond these is absurd
    masses: tuple[float | None, float | None] = (None, None)  # the extremes, if many rows have them
    placeholders: tuple[float, ...] = ()  # such as -999, which stand for a missing target

    def fit(self, batches: Shards[Batch]) -> Self:
        """Find the transformed target's mean and standard deviation."""

        def moments(batch: Batch) -> _Moments:
            y = self.transformed(batch.y[~self.absurd(batch.y)])
            if not len(y):
                return _Moments(0, 0.0, 0.0)
            return _Moments(len(y), float(y.mean()), float(y.var()) * len(y))

        n, mean, squares = batches.reduce(moments, _Moments.plus)
        spread = max((squares / n) ** 0.5, 1e-12 * abs(mean)) or 1e-12
        return replace(self, centre=mean, spread=spread)

    def with_round_fences(self) -> Self:
        """Moved out to a whole number of sds from the mean. Their middle was one row's target."""
        if self.fences is None:
            return self
        low, high = (np.array(self.fences) - self.centre) / self.spread
        low, high = self.centre + self.spread * np.array([np.floor(low), np.ceil(high)])
        return replace(self, fences=(float(low), float(high)))

    def check(self, batch: Batch) -> Batch:
        low, high = self.limits
        rules = {
            f"below target_bounds={self.bounds}. Widen the bounds": batch.y < low,
            f"above target_bounds={self.bounds}. Widen the bounds": batch.y > high,
        }
        if self.transform == "log":
            rules["but target_transform='log' needs y > 0. Use 'log1p' or None"] = batch.y <= 0
        if self.transform == "log1p":
            rules["but target_transform='log1p' needs y > -1. Use None"] = batch.y <= -1
        for rule, broken in rules.items():
            if broken.any():
                row = int(broken.argmax())
                raise ValueError(
                    f"Row {batch.position[row]} has target {batch.y[row]:g}, {rule}, or remove the row."
                )
        return batch

    def absurd(self, y: Array) -> Array:
        low, high = self.fences or (-np.inf, np.inf)
        transformed = self.transformed(y)
        beyond = (transformed < low) | (transformed > high)
        return np.asarray(beyond | np.isin(y, self.placeholders))

    def blanked(self, batch: Batch) -> Batch:
        """With no target in the rows that have a placeholder."""
        return replace(batch, y=np.where(np.isin(batch.y, self.placeholders), np.nan, batch.y))

    def plausible(self, batch: Batch) -> Batch:
        """The rows that may be learned from."""
        return batch.where(~self.absurd(batch.y))

    @property
    def limits(self) -> tuple[float, float]:
        """The bounds, with infinities for those that are not given."""
        low, high = self.bounds
        return -np.inf if low is None else low, np.inf if high is None else high

    @property
    def plausible_range(self) -> tuple[float, float]:
        """The fences in the target's own units, within its bounds."""
        if self.fences is None:
            return self.limits
        low, high = self._untransformed(np.array(self.fences)).clip(*self.limits).tolist()
        return low, high

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.float64()

    @property
    def shift(self) -> float:
        """What the transform adds before it takes the logarithm."""
        return 1.0 if self.transform == "log1p" else 0.0

    def transformed(self, y: Array) -> Array:
        """A value that the transform cannot take lies below all that it can."""
        if self.transform is None:
            return y
        logarithm = np.log if self.transform == "log" else np.log1p
        with np.errstate(divide="ignore"):
            return np.asarray(logarithm(y.clip(min=-self.shift)))

    def standardise(self, y: Array) -> Array:
        return (self.transformed(y) - self.centre) / self.spread

    @property
    def response_names(self) -> tuple[str, ...]:
        """Of the first responses, which get target means."""
        return ("target",)

    def responses(self, standardised: Batch) -> Batch:
        """With (n, m) numbers for y, that the encoding may learn from."""
        return replace(standardised, y=standardised.y[:, None])

    def restore(self, standardised: Array) -> Array:
        """Monotone, so that it carries quantiles to quantiles."""
        y = self._untransformed(self.centre + self.spread * standardised)
        for mass, place in zip(self.masses, self.standardised_masses, strict=True):
            if mass is not None:
                y = np.where(np.abs(standardised - place) < MASS_TOLERANCE, mass, y)
        return np.asarray(y.clip(*self.limits))

    @property
    def standardised_masses(self) -> Array:
        """(2,) with infinities for those that the target lacks."""
        pairs = zip(self.masses, (-np.inf, np.inf), strict=True)
        return np.array(
            [end if mass is None else self.standardise(np.array(mass)) for mass, end in pairs]
        )

    def log_normal_centre(self, mean: Array, variance: Array) -> Array:
        """What `restore` takes to the mean, if the standardised target is normal.

        Far from the data, a prior's variance would make that mean astronomical. So it counts for at
        most twice the variance of the whole target.
        """
        if self.transform is None:
            return mean
        return np.asarray(mean + self.spread * variance.clip(max=2) / 2)

    def std(self, mean: Array, variance: Array) -> Array:
        """In the target's units: under a transform, that of a log-normal."""
        variance = self.spread**2 * variance
        if self.transform is None:
            return np.asarray(np.sqrt(variance))
        exponent = (self.centre + self.spread * mean + variance / 2).clip(max=_LARGEST_EXPONENT)
        relative = np.sqrt(np.expm1(variance.clip(max=_LARGEST_EXPONENT)))
        return np.asarray(np.exp(exponent) * relative)

    def _untransformed(self, y: Array) -> Array:
        if self.transform is None:
            return y
        exponential = np.exp if self.transform == "log" else np.expm1
        return np.asarray(exponential(y.clip(max=_LARGEST_EXPONENT)))
