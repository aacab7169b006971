"""The slope of the mean in each numeric column, by central differences of `predict` itself.

A derivative would miss the trees, which are flat between their splits, and the local GP's changes
of neighbours. A difference takes in both, and the trend, the transform and the bounds. With d
numeric columns, a row costs 2 d predictions.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from scalerfm._encoding import Number
from scalerfm._model import Model, PointModel
from scalerfm._tables import Batch, numbers
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array

# In standard deviations of the column. The first is far above float32's rounding of a coordinate.
_SMOOTH_STEP = 0.01
_ROUGH_STEP = 0.2  # arbitrary
_FAR_OUT = 3.0  # standard deviations, past which the step grows as the rounding does


def default_step(model: Model | PointModel) -> float:
    """The Laplace kernel has a kink at every row. Trees and the local GP have small jumps."""
    rough = model.kernel == "laplace"
    if isinstance(model, Model):
        rough = rough or model.posterior_name == "vecchia" or model.posterior.has_trees
    return _ROUGH_STEP if rough else _SMOOTH_STEP


def numeric_columns(model: Model | PointModel) -> list[Number]:
    return [column for column in model.schema.encoder.columns if isinstance(column, Number)]


def slope_table(
    model: Model | PointModel, batch: Batch, step: float, products: Products
) -> pa.Table:
    """In the target's units for each unit of the column, and null where the value is."""
    columns = numeric_columns(model)
    return pa.table({each.name: _slope(model, each, batch, step, products) for each in columns})


def _slope(
    model: Model | PointModel, column: Number, batch: Batch, step: float, products: Products
) -> pa.Array:
    scaling = column.scaling
    if not scaling.spread:  # the column was constant
        return pa.array(np.zeros(len(batch)))
    place = batch.columns.column_names.index(column.name)

    def mean_at(values: Array) -> Array:
        moved = replace(batch, columns=batch.columns.set_column(place, column.name, [values]))
        if isinstance(model, Model):
            return model.for_means.predict(moved, products).mean
        return model.predict(moved, products)

    values = numbers(batch.columns[column.name], f"column {column.name!r}")
    reach = step * np.maximum(scaling.spread, np.abs(values - scaling.centre) / _FAR_OUT)
    below = values - reach
    above = values + reach
    return pa.array((mean_at(above) - mean_at(below)) / (above - below), from_pandas=True)
