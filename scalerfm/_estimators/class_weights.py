"""`class_weight`, as a shift of each class's log odds.

That is what weighing a class's rows does to the best fit, and it leaves the estimates as precise.
"""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from scalerfm._encoding import TrainingTable
from scalerfm_solvers._machine import Array


def is_class_weight(given: Any) -> bool:
    if isinstance(given, Mapping):
        return all(isinstance(each, Real) and 0 < float(each) < math.inf for each in given.values())
    return given is None or (isinstance(given, str) and given == "balanced")


def log_class_weights(given: str | Mapping[Any, float] | None, table: TrainingTable) -> Array:
    """For "balanced", every class gets the same total weight, with the rows' own weights counted."""
    classes = table.roles.classes
    assert classes is not None
    if isinstance(given, str):
        totals = table.targets.reduce(
            lambda batch: np.bincount(batch.y.astype(np.int64), batch.weight, len(classes))
        )
        # A class without any weight has nothing to balance, and must not be raised above the others.
        return np.asarray(-np.log(np.where(totals > 0, totals, totals.max())))
    logarithms = np.zeros(len(classes))
    for label, weight in (given or {}).items():
        logarithms[classes.place(label, "class_weight")] = math.log(weight)
    return logarithms
