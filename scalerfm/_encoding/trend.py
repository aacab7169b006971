"""A steady trend in time, which carries on past the last training row.

Neither a kernel nor a tree extrapolates. So where the target has risen or fallen steadily, a line
is taken out of it before any stage, and put back in each prediction. The line is in the encoded
coordinates, so the time must be among the features.

The slope is that of a linear regression on the time and on the features that do not tell the time.
It is kept only if that regression, fitted each time to the earlier rows alone, predicts how the mean
changes between the last few windows much better than one without the time. That must hold on into the
calibration rows. Those have only this veto, so that a line is not carried across a break that the
table already shows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from scipy.linalg import solve_triangular

from scalerfm._encoding.clock import Clock
from scalerfm._encoding.columns import TAME_FROM
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows

# Arbitrary.
_WINDOWS = 8  # of equal rows, of which the later half are predicted
_LEAST_ROWS = 10  # in a window
_MOST_LEFT = 0.4  # of the squared error in those changes without the time, that may be left with it
_MOST_COLLINEAR = 0.9  # the R² of the time on the other features: a variance inflation of 10
_EXACT = 1e-3  # of the time's variance, that the coordinates may leave unexplained
_FURTHEST = 20.0  # a tamed coordinate of over 1,000 standard deviations is no time


@dataclass(frozen=True)
class Trend:
    """Its value is slopes · u + intercept, where u is the row's coordinates, untamed if need be."""

    slopes: Array
    intercept: float | Array  # with several outputs, this and the slopes have an axis for them
    tamed: bool

    @classmethod
    def fit(cls, rows: Rows, latest: Callable[[], Rows], clock: Clock) -> Self | None:
        """From a sample on the host, whose y is standardised. Only a likely trend reads the latest rows."""
        if rows.several:
            return cls.stacked(
                [
                    cls.fit(rows.having(place), partial(_having, latest, place), clock)
                    for place in range(rows.y.shape[1])
                ]
            )
        if len(rows) < _WINDOWS * _LEAST_ROWS or rows.time.min() == rows.time.max():
            return None
        rows = rows[rows.time.argsort(stable=True)]
        x, y, time = _series(rows, rows)
        known_slopes = clock.seconds / rows.time.double().numpy().std()
        line = cls._of_time(x * clock.may_tell, time, known_slopes)
        if line is None:
            return None

        windows = np.array_split(np.arange(len(y)), _WINDOWS)
        errors = [
            _errors_of_change(x, y, time, windows[j - 1], windows[j])
            for j in range(_WINDOWS // 2, _WINDOWS)
        ]
        if not _time_helps(errors):
            return None
        slope = float(_regress(np.c_[time, x[:, _untimed(x, time)]], y)[0])

        if len(later := latest()) >= _LEAST_ROWS:
            x, y, time = _series(Rows.concatenate([rows, later]), rows)
            last = _errors_of_change(x, y, time, windows[-1], np.arange(len(rows), len(y)))
            if not _time_helps([*errors, last]):
                return None
        return cls(slope * line.slopes, slope * line.intercept, line.tamed)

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
    def _of_time(cls, x: Array, time: Array, known_slopes: Array) -> Self | None:
        """The time as a function of the coordinates: a timestamp's trend, or year, month and day.

        The rows correct the known slopes. So a year that never changes among them keeps its length.
        """
        best = None
        least = _EXACT
        for tamed in False, True:
            u = _untamed(x) if tamed else x
            slopes = known_slopes + _regress(u, time - u @ known_slopes)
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


def _time_helps(errors: list[tuple[float, float]]) -> bool:
    with_time, without = np.square(errors).sum(0)
    return bool(with_time < _MOST_LEFT * without)


def _errors_of_change(
    x: Array, y: Array, time: Array, last: Array, following: Array
) -> tuple[float, float]:
    """Of regressions on the earlier rows, with the time and without, from one window's mean to the next."""
    known = slice(following[0])
    others = x[:, _untimed(x[known], time[known])]

    def error(design: Array) -> float:
        residuals = y - design @ _regress(design[known], y[known])
        return float(residuals[following].mean() - residuals[last].mean())

    return error(np.c_[time, others]), error(others)


def _untimed(x: Array, time: Array) -> Array:
    """The places of the coordinates that together do not tell the time, as its month and day would.

    Beside those that do, the time could take any slope, and they would cancel it. Coordinates
    join from the least correlated on, and a Cholesky factor gives the variance that each explains.
    """
    gram, covariances = _moments(x, time)
    order = np.argsort(covariances**2 / gram.diagonal(), kind="stable")
    factor = np.linalg.cholesky(gram[np.ix_(order, order)])
    explained = solve_triangular(factor, covariances[order], lower=True) ** 2
    return np.asarray(order[explained.cumsum() <= _MOST_COLLINEAR * time.var()])


def _regress(x: Array, y: Array) -> Array:
    """The slopes."""
    return np.asarray(np.linalg.solve(*_moments(x, y)))


def _moments(x: Array, y: Array) -> tuple[Array, Array]:
    """The covariances of x, with a ridge that only settles collinear columns, and those of x with y."""
    x = x - x.mean(0)
    return x.T @ x / len(x) + 1e-6 * np.eye(x.shape[1]), x.T @ (y - y.mean()) / len(x)


def _untamed(x: Array) -> Array:
    return np.asarray(TAME_FROM * np.sinh(x.clip(-_FURTHEST, _FURTHEST) / TAME_FROM))
