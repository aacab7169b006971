"""Where each column's coordinates go. It is worked out once, so that a record pays only for its values."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from scalerfm._encoding.columns import Category, Number, Numbers, Timestamp
from scalerfm._encoding.vector import Vector
from scalerfm_solvers._machine import Array

AnyColumn = Number | Timestamp | Category | Vector

_NUMBERS_TOGETHER = 8  # few enough that a wide table has a task for each thread, in little memory


class Part(NamedTuple):
    """What is encoded in one go."""

    columns: Numbers | Timestamp | Category | Vector
    places: Array  # of its coordinates
    of_codes: slice = slice(0)  # its place among the many-level categories, if it is one


class Layout(NamedTuple):
    parts: tuple[Part, ...]
    n_codes: int
    first_mean: int  # the target means follow the columns' own coordinates
    width: int  # with nothing else, there is one coordinate of zeros

    @classmethod
    def of(cls, columns: Sequence[AnyColumn], n_means: int) -> Self:
        edges = list(itertools.accumulate((len(each.outputs) for each in columns), initial=0))
        places = itertools.starmap(np.arange, itertools.pairwise(edges))
        parts, numbers = [], []
        n_codes = 0
        for column, own in zip(columns, places, strict=True):
            if isinstance(column, Number):
                numbers.append((column, own))
            elif isinstance(column, Category) and column.has_many_levels:
                parts.append(Part(column, own, slice(n_codes, n_codes + 1)))
                n_codes += 1
            else:
                parts.append(Part(column, own))
        for start in range(0, len(numbers), _NUMBERS_TOGETHER):
            together, their_places = zip(*numbers[start : start + _NUMBERS_TOGETHER], strict=True)
            parts.append(Part(Numbers.of(together), np.concatenate(their_places)))
        return cls(tuple(parts), n_codes, edges[-1], max(edges[-1] + n_means, 1))
