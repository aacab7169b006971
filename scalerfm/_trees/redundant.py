"""Indicators that tell a tree nothing new. Each would cost as much to search as any other feature."""

import numpy as np

from scalerfm._encoding import ONE_HOT_LEVELS
from scalerfm_solvers._machine import Array, over_chunks

_THREAD_ROWS = 8_192  # arbitrary


def redundant_indicators(x: Array, levels: Array) -> list[int]:
    """The columns of 0s and 1s in the (n, d) x that repeat, or negate, one that comes earlier.

    So do those of a large category's common levels, which the (n, c) levels single out already.
    """

    def marks(rows: slice) -> Array:
        of_levels = levels[rows, :, None] == np.arange(ONE_HOT_LEVELS)
        return np.hstack([x[rows] == 1, of_levels.reshape(len(of_levels), -1)])

    def survey(rows: slice) -> tuple[Array, Array]:
        """Which columns are indicators, and for each mark the rows that differ from the first."""
        is_indicator = ((x[rows] == 1) | (x[rows] == 0)).all(0)
        return is_indicator, np.packbits(marks(rows) != marks(slice(1)), axis=0)

    are_indicators, differences = zip(*over_chunks(survey, len(x), _THREAD_ROWS), strict=True)
    patterns = [column.tobytes() for column in np.concatenate(differences).T]
    seen = set(patterns[x.shape[1] :])
    redundant = []
    for place in np.flatnonzero(np.all(are_indicators, 0)).tolist():
        if patterns[place] in seen:
            redundant.append(place)
        seen.add(patterns[place])
    return redundant
