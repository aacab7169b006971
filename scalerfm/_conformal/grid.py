"""A calibration that keeps no row's score: only the share of the scores below each point of a grid.

The points are u · sinh(j / 64) for whole j, where u is a power of two. Every score moves outwards to
the next point, so an interval or a set can only grow, and the guarantee stands. Near a normal's 95%
bounds, that adds about 1% to the width.
"""

from dataclasses import replace

import numpy as np

from scalerfm._conformal.conformal import Calibration, Scores
from scalerfm_solvers._machine import Array

_STEPS = 64  # for each factor of e


def on_a_grid(calibration: Calibration, least_rows: int, two_sided: bool) -> Calibration:
    """Without the sample of errors, or any group of under ``least_rows``."""
    if calibration.pooled.count < least_rows:
        raise ValueError(
            f"keep_rows=False needs {least_rows} calibration rows or more, and there are "
            f"{calibration.pooled.count}. Give more rows, or raise calibration_fraction."
        )
    groups = {
        label: _histogram(scores, two_sided)
        for label, scores in zip(calibration.labels, calibration.groups, strict=True)
        if scores.count >= least_rows
    }
    return replace(
        calibration,
        pooled=_histogram(calibration.pooled, two_sided),
        novelty_threshold=float(_rounded(np.array(calibration.novelty_threshold), 1.0, up=True)),
        labels=tuple(groups),
        groups=tuple(groups.values()),
        errors=None,
    )


def _histogram(scores: Scores, two_sided: bool) -> Scores:
    """Of each run of equal values, only the first and the last rank are needed."""
    # Scores that are plain residuals may all be tiny.
    _, exponent = np.frexp(np.quantile(np.abs(scores.values), 0.9))
    unit = float(np.ldexp(1.0, min(int(exponent) - 1, 0)))
    up = (2 * scores.ranks >= scores.count + 1) | (not two_sided)
    values = _rounded(scores.values, unit, up)
    changes = values[1:] != values[:-1]
    kept = np.r_[True, changes] | np.r_[changes, True]
    return replace(scores, ranks=scores.ranks[kept], values=values[kept])


def _rounded(values: Array, unit: float, up: Array | bool) -> Array:
    steps = _STEPS * np.arcsinh(values / unit)
    return np.asarray(unit * np.sinh(np.where(up, np.ceil(steps), np.floor(steps)) / _STEPS))
