"""Indicators that tell a tree nothing new. Each would cost as much to search as any other feature."""

import numpy as np

from scalerfm._encoding import ONE_HOT_LEVELS
from scalerfm_solvers._machine import Array


def redundant_indicators(x: Array, levels: Array) -> list[int]:
    """The columns of 0s and 1s in the (n, d) x that repeat, or negate, one that comes earlier.

    So do those of a large category's common levels, which the (n, c) levels single out already.
    """
    is_one = x == 1
    indicators = np.flatnonzero((is_one | (x == 0)).all(0))
    of_levels = levels[:, :, None] == np.arange(ONE_HOT_LEVELS)
    seen = set(_patterns(of_levels.reshape(len(x), -1)))
    redundant = []
    for place, pattern in zip(indicators, _patterns(is_one[:, indicators]), strict=True):
        if pattern in seen:
            redundant.append(int(place))
        seen.add(pattern)
    return redundant


def _patterns(marks: Array) -> list[bytes]:
    """For each column, which rows differ from the first."""
    return [column.tobytes() for column in np.packbits(marks != marks[0], axis=0).T]
