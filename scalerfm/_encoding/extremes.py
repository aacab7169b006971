"""Finding the masses of a target: its least and its greatest value, where many rows have them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scalerfm._encoding.target import Target
from scalerfm._tables import Batch
from scalerfm_solvers._shards import Shards

_LEAST_SHARE = 0.02  # of the weight. A smaller mass lies outside most 95% intervals
_LEAST_ROWS = 10  # from which to learn its chance


class _Least(NamedTuple):
    """The least of some values, and the rows that have it."""

    value: float = np.inf
    rows: int = 0
    weight: float = 0.0

    @classmethod
    def of(cls, batch: Batch, sign: int) -> "_Least":
        least = (sign * batch.y).min(initial=np.inf)
        weights = batch.weight[sign * batch.y == least]
        return cls(float(least), len(weights), float(weights.sum()))

    def plus(self, other: "_Least") -> "_Least":
        if self.value != other.value:
            return min(self, other)
        return _Least(self.value, self.rows + other.rows, self.weight + other.weight)


def with_masses(target: Target, targets: Shards[Batch]) -> Target:
    """One pass. A constant target has none."""

    def ends(batch: Batch) -> tuple[_Least, _Least, float]:
        batch = target.plausible(batch)
        return _Least.of(batch, 1), _Least.of(batch, -1), float(batch.weight.sum())

    low, high, weight = targets.reduce(
        ends, lambda a, b: (a[0].plus(b[0]), a[1].plus(b[1]), a[2] + b[2])
    )
    if low.value == -high.value:
        return target

    def is_mass(end: _Least) -> bool:
        return end.rows >= _LEAST_ROWS and end.weight >= _LEAST_SHARE * weight

    masses = low.value if is_mass(low) else None, -high.value if is_mass(high) else None
    return replace(target, masses=masses)
