"""The slope of the mean in each numeric column, by central differences of `predict` itself.

A derivative would miss the trees, which are flat between their splits, and the local GP's changes
of neighbours. A difference takes in both, and the trend, the transform and the bounds. With d
numeric columns, a row costs 2 d predictions.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from scalerfm._encoding import Number
from scalerfm._heads import Head
from scalerfm._tables import Batch, numbers
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array

# In standard deviations of the column. The first is far above float32's rounding of a coordinate.
_SMOOTH_STEP = 0.01
_ROUGH_STEP = 0.2  # arbitrary
_FAR_OUT = 3.0  # standard deviations, past which the step grows as the rounding does


def default_step(head: Head) -> float:
    return _ROUGH_STEP if head.is_rough else _SMOOTH_STEP


def numeric_columns(head: Head) -> list[Number]:
    return [column for column in head.schema.encoder.columns if isinstance(column, Number)]


def slope_tables(head: Head, batch: Batch, step: float, products: Products) -> list[pa.Table]:
    """One table, or one for each class: target units for each unit of a column, and null where it is."""
    columns = numeric_columns(head)
    shape = len(batch), len(head.labels or [None])
    slopes = [_slope(head, each, batch, step, products, shape) for each in columns]
    names = [column.name for column in columns]
    return [
        pa.table([pa.array(each[:, place], from_pandas=True) for each in slopes], names)
        for place in range(shape[1])
    ]


def _slope(
    head: Head,
    column: Number,
    batch: Batch,
    step: float,
    products: Products,
    shape: tuple[int, int],
) -> Array:
    scaling = column.scaling
    if not scaling.spread:  # the column was constant
        return np.zeros(shape)
    place = batch.columns.column_names.index(column.name)

    def mean_at(values: Array) -> Array:
        moved = replace(batch, columns=batch.columns.set_column(place, column.name, [values]))
        return head.for_means.predict(moved, products).mean.reshape(shape)

    values = numbers(batch.columns[column.name], f"column {column.name!r}")
    reach = step * np.maximum(scaling.spread, np.abs(values - scaling.centre) / _FAR_OUT)
    below = values - reach
    above = values + reach
    return np.asarray((mean_at(above) - mean_at(below)) / (above - below)[:, None])
