"""Following a jump in the rate after the fit.

A sample of rows may hold too few events to show one. So all the rows of a call are pooled, by their
groups, until each pool expects a few events. `Offset` then takes the pools for rows of a regression.
"""

import math
from dataclasses import replace

import numpy as np

from scalerfm._conformal import Offset, Recent
from scalerfm._heads.counts.prediction import CountPrediction
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import uniform

_MOST_POOLS = 512  # of one call. A power of two, so that they merge evenly
_POOL_EVENTS = 5.0  # with which a pool's mean is roughly normal
_POOLS_SEED = 0x9001
_LEAST_FACTOR = 0.01  # by which one call can lower the rate, even if it has no event


def pool_sums(batch: Batch, prediction: CountPrediction) -> Array:
    """(3, pools) Σ k (y / μ - 1), Σ k and Σ k² v, for relative variances v and precisions k = weight / v."""
    precision = ~prediction.far_out * batch.weight / prediction.law.relative_variance
    pool = (uniform(batch.group, _POOLS_SEED) * _MOST_POOLS).astype(np.int64)
    terms = precision * (batch.y / prediction.mean - 1), precision, precision * batch.weight
    return np.stack([np.bincount(pool, term, _MOST_POOLS) for term in terms])


def pools_of(sums: Array, call: int, offset: float) -> Recent:
    while sums.shape[1] > 2 and sums[1].sum() < _POOL_EVENTS * np.count_nonzero(sums[1]):
        sums = sums.reshape(3, 2, -1).sum(1)
    departure, precision, squares = sums[:, sums[1] > 0]
    n = len(precision)
    return Recent(
        call=np.full(n, call),
        group=call * _MOST_POOLS + np.arange(n),
        weight=np.ones(n),
        score=np.zeros(n),
        place=np.full(n, -1),
        residual=offset + departure / precision,
        sd=np.sqrt(squares) / precision,
        absurd=np.full(n, np.nan),
        x=np.empty((n, 0)),
        errors=None,
    )


def offset_after(before: Offset, pools: Recent, is_general: bool) -> tuple[Offset, float]:
    """The offset of the log rate after the pools' last call, and its jump if it has made one."""
    offset, has_jumped = before.after(pools, lambda _: is_general)
    if offset.value == before.value:
        return offset, 0.0
    change = math.log(
        max(1 + offset.value - before.value, _LEAST_FACTOR)
    )  # the residuals are ratios
    values = np.append(offset.values[:-1], before.value + change)
    return replace(offset, values=values), change if has_jumped else 0.0
