"""The target's own units, and the standardised ones in which the model works."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array, warn
from scalerfm_solvers._shards import Shards, uniform

TRANSFORMS = (None, "log", "log1p")
_LARGEST_EXPONENT = 300.0
_SAMPLE_ROWS = 100_000


@dataclass(frozen=True)
class Target:
    transform: str | None
    bounds: tuple[float | None, float | None]
    centre: float = 0.0
    spread: float = 1.0
    fences: tuple[float, float] | None = None  # a transformed target beyond these is absurd

    def fenced(self, batches: Shards[Batch], n_rows: int, seed: int) -> Self:
        """One target that is absurd would set the scale, and spoil every prediction near its row."""
        sampled = batches.map(lambda batch: batch.y[uniform(batch.position, seed) * n_rows < _SAMPLE_ROWS])
        fenced = replace(self, fences=_fences(self._transformed(np.concatenate(list(sampled)))))
        if fenced.fences is not None and (count := batches.reduce(lambda batch: int(fenced.absurd(batch.y).sum()))):
            low, high = self.restore(np.array(fenced.fences))
            warn(
                f"{count:,} of {n_rows:,} rows have a target outside {low:.4g} to {high:.4g}, far beyond the tail of "
                "the others. They are not learned from, but still count in calibration. Set tame_outliers=False to "
                "learn from them."
            )
        return fenced

    def absurd(self, y: Array) -> Array:
        low, high = self.fences or (-np.inf, np.inf)
        return np.asarray((self._transformed(y) < low) | (self._transformed(y) > high))

    def plausible(self, batch: Batch) -> Batch:
        """The rows that may be learned from."""
        return batch.where(~self.absurd(batch.y))

    @property
    def limits(self) -> tuple[float, float]:
        """The bounds, with infinities for those that are not given."""
        low, high = self.bounds
        return -np.inf if low is None else low, np.inf if high is None else high

    def fit(self, batches: Shards[Batch]) -> Self:
        """Find the transformed target's mean and standard deviation, merging blocks as Chan et al. do."""

        def moments(batch: Batch) -> tuple[float, float, float]:
            y = self._transformed(batch.y[~self.absurd(batch.y)])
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
        return self.clipped(y)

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

    def clipped(self, y: Array) -> Array:
        return np.asarray(y.clip(*self.limits))


def _fences(y: Array) -> tuple[float, float] | None:
    """Each tail's growth from its last tenth to its last hundredth, kept up for two decades more.

    So a heavy tail moves its own fence out. A mass on one value counts once, or it would hide the rest.
    """
    values, counts = np.unique(y, return_counts=True)
    if len(values) < 30:
        return None
    commonest = float(values[counts.argmax()]) if counts.max() > len(y) / 20 else None
    y = np.repeat(values, np.where(values == commonest, 1, counts))
    median, outer = float(np.median(y)), max(len(y) // 100, 5)
    inner = min(10 * outer, len(y) // 4)
    far, near = np.abs(y[[[outer, -1 - outer], [inner, -1 - inner]]] - median)
    if not near.all():
        return None
    reach = np.maximum(far * (far / near) ** 2, 8 * far.max())
    low, high = median - float(reach[0]), median + float(reach[1])
    return (low, high) if commonest is None else (min(low, commonest), max(high, commonest))
