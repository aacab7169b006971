"""The target's own units, and the standardised ones in which the model works."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from scalerfm._data.batches import Batch
from scalerfm_solvers._shards import Shards
from scalerfm_solvers._simd import Array

TRANSFORMS = (None, "log", "log1p")
_LARGEST_EXPONENT = 300.0


@dataclass(frozen=True)
class Target:
    transform: str | None
    bounds: tuple[float | None, float | None]
    centre: float = 0.0
    spread: float = 1.0

    def fit(self, batches: Shards[Batch]) -> Self:
        """Find the transformed target's mean and standard deviation, merging blocks as Chan et al. do."""

        def moments(batch: Batch) -> tuple[float, float, float]:
            y = self._transformed(batch.y)
            return (len(y), float(y.mean()), float(y.var()) * len(y)) if len(y) else (0, 0.0, 0.0)

        def merge(a: tuple[float, float, float], b: tuple[float, float, float]) -> tuple[float, float, float]:
            n, gap = a[0] + b[0], b[1] - a[1]
            share = b[0] / max(n, 1)
            return n, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share

        n, mean, squares = batches.reduce(moments, merge)
        return replace(self, centre=mean, spread=max((squares / n) ** 0.5, 1e-12 * abs(mean)) or 1e-12)

    def check(self, batch: Batch) -> Batch:
        low, high = self.bounds
        for wrong, rule in [
            (low is not None and batch.y < low, f"below target_bounds={self.bounds}. Widen the bounds"),
            (high is not None and batch.y > high, f"above target_bounds={self.bounds}. Widen the bounds"),
            (self.transform == "log" and batch.y <= 0, "but target_transform='log' needs y > 0. Use 'log1p' or None"),
            (self.transform == "log1p" and batch.y <= -1, "but target_transform='log1p' needs y > -1. Use None"),
        ]:
            if np.any(wrong):
                row = int(np.argmax(wrong))
                raise ValueError(f"Row {batch.position[row]} has target {batch.y[row]:g}, {rule}, or remove the row.")
        return batch

    def standardise(self, y: Array) -> Array:
        """A value that the transform cannot take lies below all that it can."""
        return (self._transformed(y) - self.centre) / self.spread

    def restore(self, standardised: Array) -> Array:
        """Monotone, so that it carries quantiles to quantiles."""
        y = self.centre + self.spread * standardised
        if self.transform is not None:
            y = (np.exp if self.transform == "log" else np.expm1)(y.clip(max=_LARGEST_EXPONENT))
        return self._clipped(y)

    def mean(self, mean: Array, variance: Array) -> Array:
        """The mean in the target's units: under a transform, that of a log-normal.

        Far from the data, a prior's variance would make that mean astronomical. So it counts for at most twice
        the variance of the whole target.
        """
        return self.restore(mean if self.transform is None else mean + self.spread * variance.clip(max=2) / 2)

    def std(self, mean: Array, variance: Array) -> Array:
        variance = self.spread**2 * variance
        if self.transform is None:
            return np.asarray(np.sqrt(variance))
        exponent = (self.centre + self.spread * mean + variance / 2).clip(max=_LARGEST_EXPONENT)
        return np.asarray(np.exp(exponent) * np.sqrt(np.expm1(variance.clip(max=_LARGEST_EXPONENT))))

    def _transformed(self, y: Array) -> Array:
        if self.transform is None:
            return y
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(y.clip(min=0)) if self.transform == "log" else np.log1p(y.clip(min=-1)))

    def _clipped(self, y: Array) -> Array:
        low, high = self.bounds
        return np.asarray(y.clip(-np.inf if low is None else low, np.inf if high is None else high))
