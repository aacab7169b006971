"""Values that tell a model nothing: a null number or time, or a level that it does not know."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from scalerfm._encoding.columns import Category
from scalerfm._encoding.layout import AnyColumn
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array

_NO_LEVEL = "\0unknown"


def lacking(column: AnyColumn, batch: Batch) -> Array:
    """The rows that lack this column's value."""
    values = batch.columns[column.name]
    if isinstance(column, Category):
        return np.asarray(column.codes(values) == len(column.levels))
    if pa.types.is_floating(values.type):
        return np.asarray(np.isnan(values.to_numpy()))
    return (
        np.asarray(values.is_null(nan_is_null=True))
        if values.null_count
        else np.zeros(len(batch), bool)
    )


def hidden(column: AnyColumn, batch: Batch) -> Batch:
    """The batch as if every row lacked it."""
    blank = pa.repeat(_NO_LEVEL if isinstance(column, Category) else None, len(batch))
    place = batch.columns.column_names.index(column.name)
    return replace(batch, columns=batch.columns.set_column(place, column.name, blank))
