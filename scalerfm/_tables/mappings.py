"""Rows as a service gets them: a dict, a list of dicts, or one row of a pandas frame."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.sparse import issparse

from scalerfm._tables.stored import StoredTable, in_memory


def is_mapped(data: Any) -> bool:
    """Whether its values go by name. A Series with other labels than text is a column."""
    if hasattr(data, "iloc") and data.ndim == 1:
        return len(data) > 0 and all(isinstance(label, str) for label in data.index)
    if isinstance(data, list | tuple):
        return len(data) > 0 and isinstance(data[0], Mapping)
    return isinstance(data, Mapping) and not issparse(data)  # one sparse format is a dict


def from_mapped(data: Any) -> StoredTable:
    """As `pandas.DataFrame` reads it: a key that a record lacks is null, and a dict of lists has columns."""
    if isinstance(data, list | tuple):
        return _from_records(data)
    if isinstance(data, Mapping) and data and all(map(_is_column, data.values())):
        return _from_columns(data)
    names = tuple(map(str, data.keys()))
    record = {str(name): value for name, value in data.items()}
    return in_memory(names, 1, lambda name: _objects([record[name]]))


def _from_records(records: Sequence[Any]) -> StoredTable:
    for place, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise TypeError(
                f"Item {place} of the list is a {type(record).__name__}, but the first is a dict. "
                "Give a dict for each row."
            )
    keys = dict.fromkeys(key for record in records for key in record)
    by_name = {str(key): key for key in keys}

    def column(name: str) -> Any:
        return _objects([record.get(by_name[name]) for record in records])

    return in_memory(tuple(map(str, keys)), len(records), column)


def _from_columns(data: Mapping[Any, Any]) -> StoredTable:
    columns = {str(name): values for name, values in data.items()}
    first = next(iter(columns))
    n_rows = len(columns[first])
    for name, values in columns.items():
        if len(values) != n_rows:
            raise ValueError(
                f"Column {name!r} has {len(values):,} values, but {first!r} has {n_rows:,}. "
                "Give each column one value a row."
            )

    def column(name: str) -> Any:
        values = columns[name]
        return _objects(values) if isinstance(values, list | tuple) else values

    return in_memory(tuple(map(str, data)), n_rows, column)


def _is_column(values: Any) -> bool:
    return isinstance(values, list | tuple) or getattr(values, "ndim", 0) == 1


def _objects(values: Sequence[Any]) -> Any:
    """One entry for each value, even for one that is itself a list."""
    return np.fromiter(values, object, len(values))
