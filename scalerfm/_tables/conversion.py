"""From the columns of other libraries to Arrow's plain types, with no value changed on the way."""

import datetime
import json
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from scalerfm._tables.spellings import MISSING_MARKS
from scalerfm._tables.values import Column

_REFUSALS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)
_BRACKETS = {"right": "(]", "left": "[)", "both": "[]", "neither": "()"}  # by the closed side


def untracked(values: Any) -> Any:
    """A tensor as an array, and anything else as it is."""
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def to_arrow(values: Any, name: str) -> Column:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return plain(values)
    if hasattr(getattr(values, "array", values), "sp_values"):  # pandas' sparse columns
        values = np.asarray(values)
    dtype = getattr(values, "dtype", None)
    if getattr(dtype, "kind", "") == "c":
        raise ValueError(
            f"Complex data not supported, in {name}. Give its real and imaginary parts separately."
        )
    objects = isinstance(dtype, np.dtype) and dtype.kind == "O"
    try:
        return plain(_from_objects(values, name) if objects else pa.array(values, from_pandas=True))
    except _REFUSALS as error:
        raise TypeError(
            f"The values of {name} have no common type. Make them all numbers or all text: {error}"
        ) from error


def plain(column: Column, metadata: dict[bytes, bytes] | None = None) -> Column:
    """Polars' views become ordinary text, and pandas' intervals and periods the text of a CSV file.

    Until pandas has registered those two types, only a field's ``metadata`` tells of them.
    """
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _plain_dictionary(column)
    if pa.types.is_string_view(kind):  # which Arrow can neither filter nor take from
        return column.cast(pa.large_string())
    if isinstance(kind, pa.ExtensionType):
        extension = kind.extension_name
        details = kind.__arrow_ext_serialize__()
    elif metadata and b"ARROW:extension:name" in metadata:
        extension = metadata[b"ARROW:extension:name"].decode()
        details = metadata.get(b"ARROW:extension:metadata")
    else:
        return column
    if extension == "pandas.period":
        return _periods(_storage(column), json.loads(details)["freq"])
    if extension == "pandas.interval":
        return _intervals(_storage(column), json.loads(details)["closed"])
    return column


def plain_table(table: pa.Table) -> pa.Table:
    columns = [plain(table[place], field.metadata) for place, field in enumerate(table.schema)]
    return pa.table(columns, table.column_names)


def plain_schema(schema: pa.Schema) -> pa.Schema:
    """The types that `plain` gives."""
    fields = [(field.name, plain(pa.nulls(0, field.type), field.metadata).type) for field in schema]
    return pa.schema(fields, schema.metadata)


def wide_integers_as_text(frame: Any) -> tuple[Any, list[str]]:
    """A Polars frame or query without 128-bit integers, which Arrow lacks, and their names."""
    types = frame.collect_schema()
    wide = [name for name, dtype in types.items() if str(dtype) in ("Int128", "UInt128")]
    return frame.cast(dict.fromkeys(wide, str)) if wide else frame, wide


def _from_objects(values: Any, name: str) -> Column:
    try:
        column = pa.array(values, from_pandas=True)
    except _REFUSALS:  # a spreadsheet's column of numbers may have "-" for a missing one
        values = [None if _is_mark(value) else value for value in values]
        column = pa.array(values, from_pandas=True)
    if not (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
        return column

    # Arrow gives every value the type of the first: it would drop times of day, or invent zones.
    valid = column.is_valid().to_pylist()
    times = [value if known else None for value, known in zip(values, valid, strict=True)]
    if len({getattr(time, "tzinfo", None) is None for time in times if time is not None}) > 1:
        raise ValueError(
            f"The times in {name} mix some with a time zone and some without. Give a zone to all of them, or to none."
        )
    if pa.types.is_date(column.type) and any(isinstance(time, datetime.datetime) for time in times):
        return pa.array(np.array(times, "datetime64[us]"), from_pandas=True)
    return column


def _is_mark(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() in MISSING_MARKS


def _plain_dictionary(column: Column) -> Column:
    kind = column.type
    if pa.types.is_string_view(kind.value_type):
        return column.cast(pa.dictionary(kind.index_type, pa.large_string()))
    if not isinstance(kind.value_type, pa.ExtensionType):
        return column
    if isinstance(column, pa.ChunkedArray):
        return pa.chunked_array(map(_plain_dictionary, column.chunks or [pa.nulls(0, kind)]))
    return pa.DictionaryArray.from_arrays(column.indices, plain(column.dictionary))


def _storage(column: Column) -> pa.Array:
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return getattr(array, "storage", array)


def _periods(ordinals: pa.Array, frequency: str) -> pa.Array:
    # Pandas wrote them, and alone knows what its frequencies mean.
    import pandas as pd  # type: ignore[import-untyped]

    encoded = ordinals.dictionary_encode()
    periods = [pd.Period(ordinal=each, freq=frequency) for each in encoded.dictionary.to_pylist()]
    text = pa.array(map(str, periods), pa.string()).take(encoded.indices)
    return text.cast(pa.int64()) if frequency.startswith(("Y", "A")) else text


def _intervals(ends: pa.StructArray, closed: str) -> pa.Array:
    opening, closing = tuple(_BRACKETS[closed])
    form = opening + "{left}, {right}" + closing
    return pa.array([each and form.format_map(each) for each in ends.to_pylist()], pa.string())
