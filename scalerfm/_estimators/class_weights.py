"""`class_weight`, as a shift of each class's log odds.

That is what weighing a class's rows does to the best fit, and it leaves the estimates as precise.
"""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from scalerfm._tables import Classes
from scalerfm_solvers._machine import Array


def is_class_weight(given: Any) -> bool:
    if isinstance(given, Mapping):
        return all(isinstance(each, Real) and 0 < float(each) < math.inf for each in given.values())
    return given is None or (isinstance(given, str) and given == "balanced")


def log_class_weights(given: str | Mapping[Any, float] | None, classes: Classes) -> Array:
    if isinstance(given, str):
        return -np.log(np.array(classes.counts, np.float64))
    logarithms = np.zeros(len(classes))
    for label, weight in (given or {}).items():
        logarithms[classes.place(label, "class_weight")] = math.log(weight)
    return logarithms
