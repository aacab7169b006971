"""The raw values by which rows may share an error. Unlike coordinates, they are the same for any fit."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa

from scalerfm._conformal import Calibration, Errors, Traits
from scalerfm._encoding import Category, Number, Timestamp
from scalerfm._setup import Schema
from scalerfm._tables import Batch, Column, content, instants, labels, meaning, numbers
from scalerfm_solvers._machine import Array

_MOST_COLUMNS = 24  # arbitrary
_LARGEST = float(np.finfo(np.float32).max)


def traits_of(schema: Schema, batch: Batch, names: Collection[str] | None = None) -> Traits:
    """Of these input columns, or else of the most important."""
    columns = schema.encoder.columns
    if names is None:
        ranked = np.argsort(-schema.importances, kind="stable")[:_MOST_COLUMNS]
        names = [columns[place].name for place in ranked]
    numeric = {}
    labelled = {}
    for column in (column for column in columns if column.name in names):
        values = batch.columns[column.name]
        name = f"column {column.name!r}"
        if isinstance(column, Category):
            labelled[column.name] = label_hashes(values, name).astype(np.int32)
        elif isinstance(column, Timestamp):
            numeric[column.name] = _compact(instants(values, name, column.zone)[0])
        elif isinstance(column, Number) and column.outputs:
            numeric[column.name] = _compact(numbers(values, name))
    return Traits(batch.position, batch.group, batch.time, numeric, labelled)


def with_held_out_traits(
    errors: Errors, calibration: Calibration, schema: Schema, batch: Batch
) -> Errors:
    """The errors of later rows, with the same columns as the calibration's own have."""
    if (held_out := calibration.errors) is None:
        return errors
    names = {*held_out.traits.numbers, *held_out.traits.labels}
    return replace(errors, traits=traits_of(schema, batch, names))


def label_hashes(values: Column, name: str) -> Array:
    """By meaning, so that a code is the same as "007" and as 7."""
    distinct, index = labels(values, name)
    return text_hashes([label and meaning(label) for label in distinct], index)


def text_hashes(distinct: list[str | None], index: Array) -> Array:
    """An int64 for each row of `labels`, the same in any block or process."""
    return np.asarray(content(pa.array(distinct, pa.string()), "the labels")[index])


def _compact(values: Array) -> Array:
    known = (values + 0.0).clip(-_LARGEST, _LARGEST)
    return np.where(np.isnan(values), -np.inf, known).astype(np.float32)
