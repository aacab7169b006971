"""A program that compiles the loops of a fit's later stages, by calling each on a few rows.

A first fit runs it on a second core, and then finds those loops in Numba's cache. They come in the
order in which the fit needs them, and hold about half of its compiling.
"""

import numpy as np
import torch

from scalerfm._noise import Forecast, LeaveOneOut, NoiseModel
from scalerfm._posteriors import Moments
from scalerfm._quantiles import Sharp
from scalerfm._trees import Forest
from scalerfm_solvers._kernels import ON_HOST
from scalerfm_solvers._machine import own_threads
from scalerfm_solvers._neighbours import solve_local
from scalerfm_solvers._shards import Rows

_ROWS = 16


def _local_gp(generator: torch.Generator) -> None:
    offsets = torch.randn(_ROWS, 4, 2, generator=generator, requires_grad=True)
    ones = torch.ones(_ROWS, 4, dtype=torch.float64)
    torch.autograd.grad(solve_local(ON_HOST, offsets, ones, ones).mean.sum(), offsets)


def _trees() -> None:
    """One split, and its two leaves."""
    stump = Forest(
        features=np.zeros(3, np.uint32),
        thresholds=np.zeros(3),
        children=np.array([[1, 2], [1, 1], [2, 2]], np.uint32),
        values=np.zeros(3),
        roots=np.zeros(1, np.uint32),
        depths=np.ones(1, np.int64),
    )
    stump(np.zeros((_ROWS, 2)))


def _spread(generator: torch.Generator) -> None:
    x = torch.randn(_ROWS, 2, generator=generator)
    rows = Rows.of(x, x[:, 0])
    ones = rows.weight
    moments = Moments(ones, ones, ones, ones, error_features=ones[:, None])
    forecast = Forecast.of(rows, moments, novelty_threshold=1.0, with_coordinates=True)
    held_out = LeaveOneOut(forecast, n_tuning=_ROWS // 2, before=None, novelty_threshold=1.0)
    Sharp.fit(held_out, NoiseModel.fit(held_out, generator).basis, generator)


if __name__ == "__main__":
    with own_threads(1):
        _local_gp(torch.Generator())
        _trees()
        _spread(torch.Generator())
