"""A few rows that stand for many, column by column.

They minimise the energy distance to the sample, summed over the coordinates and the prediction
(support points, as in Mak and Joseph, 2018). So each column's quantiles are matched, and a mean over
them errs far less than one over as many random rows. For n rows of d coordinates that costs n² d.
"""

import numpy as np
import torch

from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows

_SWEEPS = 8  # arbitrary: the choice has nearly always settled by then


def representatives(sample: Rows, means: Array, scales: Array, count: int) -> tuple[Array, Array]:
    """The places of at most ``count`` rows, and the share of the sample that each stands for.

    Args:
        sample: Rows on the host, in random order.
        means: (n,) their predictions.
        scales: (d,) how much each coordinate matters.
        count: A sample of no more rows is kept whole.
    """
    shares = (sample.weight / sample.weight.sum()).numpy()
    if len(sample) <= count:
        return np.arange(len(sample)), shares

    points = torch.from_numpy(np.c_[sample.x.numpy() * scales, means / (means.std() or 1)])
    distances = torch.cdist(points, points, p=1).numpy()
    to_sample = distances @ shares
    chosen = np.arange(count)
    to_chosen = distances[chosen].sum(0)
    for slot in np.tile(np.arange(count), _SWEEPS):
        to_chosen -= distances[chosen[slot]]
        chosen[slot] = (to_sample - to_chosen / count).argmin()
        to_chosen += distances[chosen[slot]]
    return chosen, np.full(count, 1 / count)
