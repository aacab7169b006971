"""Leaves of quantile trees that are averages.

LightGBM moves each leaf by a quantile of its rows' residuals, which is one row's. So the trees keep
their splits, and are given new values in turn, each from the mean of the residuals around that rank.
"""

from dataclasses import replace

import numpy as np

from scalerfm._trees.forest import Forest
from scalerfm_solvers._machine import Array


def with_averaged_leaves(
    forest: Forest, x: Array, y: Array, level: float, rate: float, least_rows: int
) -> Forest:
    """For the (n, d) rows that it was trained on, of which each leaf has ``least_rows`` or more."""

    def near_quantile(residuals: Array) -> float:
        first = round(level * len(residuals) - least_rows / 2)
        first = max(min(first, len(residuals) - least_rows), 0)
        return float(np.sort(residuals)[first : first + least_rows].mean())

    values = np.zeros_like(forest.values)
    numbered = replace(forest, values=np.arange(len(values), dtype=np.float64))
    residuals = y
    for tree in range(len(forest)):
        own = slice(tree, tree + 1)
        leaves = replace(numbered, roots=forest.roots[own], depths=forest.depths[own])(x).astype(
            int
        )
        start = 0.0 if tree else near_quantile(y)
        for leaf in np.flatnonzero(np.bincount(leaves)):
            values[leaf] = start + rate * (near_quantile(residuals[leaves == leaf]) - start)
        residuals = residuals - values[leaves]
    return replace(forest, values=values)
