"""Measurements that come with their own error bars.

A row with stated variance v has noise v + τ², where τ² is whatever the stated variances leave
unexplained. Every stage already divides the noise by a row's weight, so that becomes

    weight = unit / (v + τ²).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from scalerfm._encoding.aggregation import microaggregated
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows, Shards, uniform

_SAMPLE_ROWS = 100_000  # arbitrary, as is the next
_FIRST_SHARE = 0.1  # of the mean stated variance, which stands for τ² until that is fitted
LEAST_UNEXPLAINED = 1e-6  # of the target's variance, which keeps an exact row's weight finite


@dataclass(frozen=True)
class KnownNoise:
    """All in the target's units, squared."""

    name: str | None  # of the column that held the variances
    mean: float  # of the stated variances, for a row that states none
    unit: float  # the noise of a row of weight 1
    unexplained: float  # τ²

    @classmethod
    def first(
        cls, name: object, targets: Shards[Batch], n_rows: int, seed: int, least_rows: int = 1
    ) -> Self:
        def sampled(batch: Batch) -> Array:
            assert batch.noise is not None
            chosen = uniform(batch.position, seed) * n_rows < _SAMPLE_ROWS
            return np.column_stack([batch.noise[chosen], batch.y[chosen]])

        stated, y = np.concatenate(list(targets.map(sampled))).T
        unexplained = float(_FIRST_SHARE * stated.mean() + LEAST_UNEXPLAINED * (y.var() or 1))
        unit = float(np.median(microaggregated(stated, least_rows))) + unexplained
        return cls(name if isinstance(name, str) else None, float(stated.mean()), unit, unexplained)

    def weights(self, batch: Batch) -> Array:
        stated = self.mean if batch.noise is None else batch.noise
        return np.asarray(batch.weight * self.unit / (stated + self.unexplained))

    def stated(self, rows: Rows) -> Tensor:
        return (self.unit / rows.weight - self.unexplained).clamp_min(0)

    def reweighed(self, rows: Rows, before: "KnownNoise") -> Rows:
        return replace(rows, weight=self.unit / (before.stated(rows) + self.unexplained))
