"""A steady trend in time, which carries on past the last training row.

Neither a kernel nor a tree extrapolates. So where the target has risen or fallen steadily, a line
is taken out of it before any stage, and put back in each prediction. The line is in the encoded
coordinates, so the time must be among the features.

The slope is that of a linear regression on the time and the other features. It is kept only if,
fitted each time to the earlier rows alone, it foretells the change of level between the last few
windows, and on into the calibration rows. Those have only this veto, so that a line is not carried
across a break that the table already shows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch

from scalerfm._encoding.columns import TAME_FROM
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows

# Arbitrary.
_WINDOWS = 8  # of equal rows, of which the later half are foretold
_LEAST_ROWS = 10  # in a window
_MOST_LEFT = 0.4  # of the squared changes of level, that the trend may leave unexplained
_EXACT = 1e-3  # of the time's variance, that the coordinates may leave unexplained
_FURTHEST = 20.0  # a tamed coordinate of over 1,000 standard deviations is no time


@dataclass(frozen=True)
class Trend:
    """Its value is slopes · u + intercept, where u is the row's coordinates, untamed if need be."""

    slopes: Array
    intercept: float | Array  # with several outputs, this and the slopes have an axis for them
    tamed: bool

    @classmethod
    def fit(cls, rows: Rows, latest: Callable[[], Rows]) -> Self | None:
        """From a sample on the host, whose y is standardised. Only a likely trend reads the latest rows."""
        if rows.several:
            return cls.stacked(
                [
                    cls.fit(rows.having(place), partial(_having, latest, place))
                    for place in range(rows.y.shape[1])
                ]
            )
        if len(rows) < _WINDOWS * _LEAST_ROWS or rows.time.min() == rows.time.max():
            return None
        rows = rows[rows.time.argsort(stable=True)]
        x, y, time = _series(rows, rows)
        clock = cls._clock(x, time)
        if clock is None:
            return None

        untimed = np.abs(clock.slopes) < 0.5
        others = x[:, untimed]
        windows = np.array_split(np.arange(len(y)), _WINDOWS)
        changes = [
            _change(others, y, time, windows[j - 1], windows[j])
            for j in range(_WINDOWS // 2, _WINDOWS)
        ]
        if not _foretold(changes):
            return None
        slope = float(_regress(np.c_[time, others], y)[0])

        if len(later := latest()) >= _LEAST_ROWS:
            x, y, time = _series(Rows.concatenate([rows, later]), rows)
            last = _change(x[:, untimed], y, time, windows[-1], np.arange(len(rows), len(y)))
            if not _foretold([*changes, last]):
                return None
        return cls(slope * clock.slopes, slope * clock.intercept, clock.tamed)

    @classmethod
    def stacked(cls, trends: list[Self | None]) -> Self | None:
        if (first := next(filter(None, trends), None)) is None:
            return None
        flat = cls(0 * first.slopes, 0.0, first.tamed)
        own = [each if each and each.tamed == first.tamed else flat for each in trends]
        slopes = np.stack([each.slopes for each in own], 1)
        return cls(slopes, np.array([each.intercept for each in own]), first.tamed)

    def output(self, place: int) -> Self | None:
        slopes = self.slopes[:, place].copy()
        intercept = float(np.asarray(self.intercept)[place])
        return replace(self, slopes=slopes, intercept=intercept) if slopes.any() else None

    @classmethod
    def _clock(cls, x: Array, time: Array) -> Self | None:
        """The time as a function of the coordinates: a timestamp's trend, or year, month and day."""
        best = None
        least = _EXACT
        for tamed in False, True:
            u = _untamed(x) if tamed else x
            slopes = _regress(u, time)
            left = time - u @ slopes
            if left.var() < least:
                least = left.var()
                best = cls(slopes, float(left.mean()), tamed)
        return best

    def __call__(self, x: Array) -> Array:
        x = x.astype(np.float64)
        return np.asarray((_untamed(x) if self.tamed else x) @ self.slopes + self.intercept)

    def removed(self, rows: Rows) -> Rows:
        """Rows on the host, whose `baseline` is then what their y has lost."""
        baseline = torch.from_numpy(self(rows.x.numpy()))
        return replace(rows, y=rows.y - baseline, baseline=baseline)


def _having(rows: Callable[[], Rows], place: int) -> Rows:
    return rows().having(place)


def _series(rows: Rows, fitted: Rows) -> tuple[Array, Array, Array]:
    """x, y, and the time as standardised for the ``fitted`` rows."""
    x, y, time = (each.double().numpy() for each in (rows.x, rows.y, rows.time))
    known = fitted.time.double().numpy()
    return x, y, (time - known.mean()) / known.std()


def _foretold(changes: list[tuple[float, float]]) -> bool:
    seen, foretold = np.array(changes).T
    return bool(np.square(seen - foretold).sum() < _MOST_LEFT * np.square(seen).sum())


def _change(
    others: Array, y: Array, time: Array, last: Array, following: Array
) -> tuple[float, float]:
    """Of the level from one window to the next: as it came, and as the earlier rows foretold it."""
    known = slice(following[0])
    slope, *effects = _regress(np.c_[time, others][known], y[known])
    level = y - others @ np.array(effects)
    elapsed = time[following].mean() - time[last].mean()
    return level[following].mean() - level[last].mean(), slope * elapsed


def _regress(x: Array, y: Array) -> Array:
    """The slopes, with a ridge that only settles collinear columns."""
    x = x - x.mean(0)
    gram = x.T @ x / len(x) + 1e-6 * np.eye(x.shape[1])
    return np.asarray(np.linalg.solve(gram, x.T @ (y - y.mean()) / len(x)))


def _untamed(x: Array) -> Array:
    return np.asarray(TAME_FROM * np.sinh(x.clip(-_FURTHEST, _FURTHEST) / TAME_FROM))
