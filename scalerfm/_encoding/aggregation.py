"""Order statistics that are averages, for a model that may store no single row's value.

This is univariate microaggregation (Defays and Nanopoulos, 1993): the values are sorted and cut into
runs, and each is replaced by its run's mean. A minimum, a median or a knot of the result is then an
average over a whole run. The runs do not overlap, so no two averages differ by just one row.
"""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._machine import Array

LEAST_ROWS = 10  # behind anything that a model stores under `keep_rows=False`

V = TypeVar("V", Array, Tensor)


def microaggregated(values: V, least_rows: int, most_runs: int | None = None) -> V:
    """Each column of (n, ...) values, sorted, as the means of runs of ``least_rows`` or more.

    With ``least_rows=1`` they come back as they are, and unsorted. Too few for one run give zeros.
    """
    if least_rows == 1:
        return values
    if isinstance(values, Tensor):
        means = microaggregated(values.cpu().numpy(), least_rows, most_runs)
        return torch.from_numpy(means).to(values.device)
    n_runs = min(len(values) // least_rows, most_runs or len(values))
    if not n_runs:
        return np.zeros_like(values)
    ordered = np.sort(values, 0)
    bounds = np.arange(n_runs + 1) * len(values) // n_runs
    starts, sizes = bounds[:-1], np.diff(bounds)
    # From each run's first value, so that a run of equal values keeps it exactly.
    rises = np.subtract(ordered, ordered[starts].repeat(sizes, 0), dtype=np.float64)
    means = ordered[starts] + (np.add.reduceat(rises, starts).T / sizes).T
    return np.asarray(means.repeat(sizes, 0), values.dtype)
