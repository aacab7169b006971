"""Which coordinates tell the time, so that a trend can be a line in them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from scalerfm._encoding.columns import Number
from scalerfm._encoding.layout import AnyColumn
from scalerfm._tables import CALENDAR_SECONDS
from scalerfm_solvers._machine import Array


class Clock(NamedTuple):
    """What the encoding alone says of the time. Each field has a value for each coordinate."""

    may_tell: Array
    seconds: Array  # in one unit of a year's, a month's or a day's coordinate, and otherwise 0

    @classmethod
    def of(
        cls,
        order_by: Sequence[str],
        columns: dict[str, AnyColumn],
        outputs: list[tuple[str, tuple[str, ...]]],
    ) -> Self:
        """Only the ``order_by`` columns tell the time, if they are features.

        Another may match the time in every training row and then start again, as the day of the year does.
        """
        seconds = np.zeros(len(outputs))
        if not set(order_by) <= set(columns):
            return cls(np.ones(len(outputs), bool), seconds)
        if len(order_by) > 1:
            for name, unit in zip(order_by, CALENDAR_SECONDS, strict=False):
                if isinstance(column := columns[name], Number):
                    seconds[outputs.index((name, (name,)))] = unit * column.scaling.spread
        return cls(np.array([set(inputs) <= set(order_by) for _, inputs in outputs]), seconds)
