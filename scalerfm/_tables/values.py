"""Arrow columns as NumPy arrays: numbers, instants or labels, with an error for anything else."""

import datetime
import hashlib
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scalerfm._tables.lists import is_vector, vector_hashes
from scalerfm_solvers._machine import Array

Column: TypeAlias = pa.Array | pa.ChunkedArray

_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean
    return any(test(kind) for test in (*tests, is_duration, pa.types.is_null))


def is_duration(kind: pa.DataType) -> bool:
    """A time of day is one too: the time since midnight."""
    return bool(pa.types.is_duration(kind) or pa.types.is_time(kind))


def is_instant(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return is_text(kind.value_type)
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_label(kind: pa.DataType) -> bool:
    return bool(pa.types.is_dictionary(kind) or is_text(kind))


def numbers(column: Column, name: str, alternative: str = "") -> Array:
    """float64, with NaN for null. Durations and times of day are in seconds."""
    column = decoded(column)
    kind = column.type
    if column.null_count == len(column):
        return np.full(len(column), np.nan)
    if not is_number(kind):
        raise TypeError(
            f"Expected numbers in {name}, but {_holding(column)}. Convert it to numbers{alternative}."
        )
    if is_duration(kind):
        return _seconds(column)
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        column = column.cast(pa.float64(), safe=False)
    return _finite(np.asarray(column.to_numpy(zero_copy_only=False), np.float64), name)


def check_finite(column: Column, name: str) -> None:
    if pa.types.is_floating(column.type):
        _finite(np.asarray(column), name)


def _finite(values: Array, name: str) -> Array:
    if np.isinf(values).any():
        raise ValueError(
            f"There is an infinite value in {name}. Remove the row, or set the value to null."
        )
    return values


def instants(column: Column, name: str, zone: str | None) -> tuple[Array, Array]:
    """Seconds since 1970, with NaN for null: elapsed, and on the wall clock of ``zone``."""
    column = decoded(column)
    if column.null_count == len(column):
        return np.full(len(column), np.nan), np.full(len(column), np.nan)
    if not is_instant(column.type):
        raise TypeError(
            f"Expected timestamps in {name}, but {_holding(column)}. Convert it to timestamps."
        )
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if (column.type.tz is None) != (zone is None):
        raise TypeError(
            f"The time zone of {name} is {column.type.tz}, but in training it was {zone}. "
            "Give the column a zone in both or in neither."
        )
    elapsed = _seconds(column)
    if zone is None:
        return elapsed, elapsed
    return elapsed, _seconds(pc.local_timestamp(column.cast(pa.timestamp(column.type.unit, zone))))


def labels(column: Column, name: str) -> tuple[list[str | None], Array]:
    """The distinct values as text, and each row's place among them. 7, 7.0 and "7" are one."""
    column = decoded(column)
    if pa.types.is_nested(column.type):
        raise TypeError(
            f"Expected labels in {name}, but its type is {column.type}. Convert it to text."
        )
    if column.null_count == len(column):
        return [None] if len(column) else [], np.zeros(len(column), np.int64)
    if len(column) == 1 and _is_plain(value := column[0].as_py()):
        return [_text(value)], np.zeros(1, np.int64)  # Arrow's calls would cost more
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        column = pa.array(numbers(column, name) + 0.0, from_pandas=True)  # NaN is null, and -0 is 0
    distinct = pc.unique(column)
    index = np.asarray(pc.index_in(column, distinct), np.int64)
    return list(map(_text, distinct.to_pylist())), index


def fingerprints(distinct: list[str | None], index: Array) -> Array:
    """An int64 for each row of `labels`, equal where those are equal, in any block or process."""
    hashes = (hashlib.blake2b(repr(label).encode(), digest_size=8) for label in distinct)
    digests = b"".join(each.digest() for each in hashes)
    return np.asarray(np.frombuffer(digests, "<i8")[index])


def content(column: Column, name: str) -> Array:
    """Numbers that are equal where the values are, however the column is chunked or encoded."""
    if is_instant(column.type):
        return instants(column, name, getattr(column.type, "tz", None))[0]
    if is_number(column.type):
        return np.nan_to_num(numbers(column, name), nan=-1e300)  # NaN has many patterns of bits
    if is_vector(column.type):
        return vector_hashes(column)
    return fingerprints(*labels(column, name))


def _holding(column: Column) -> str:
    if is_text(column.type):
        return f"it holds text, which starts with {column.drop_null()[0].as_py()!r}"
    return f"its type is {column.type}"


def _is_plain(value: object) -> bool:
    """Text, or a whole number."""
    return isinstance(value, str | int) or (isinstance(value, float) and value.is_integer())


def _text(value: object) -> str | None:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime):  # a date is the same label as its midnight
        return str(value).removesuffix(" 00:00:00")
    return None if value is None else str(value)


def decoded(column: Column) -> Column:
    if not pa.types.is_dictionary(column.type):
        return column
    if isinstance(column, pa.Array):
        return column.dictionary_decode()
    chunks = [chunk.dictionary_decode() for chunk in column.chunks]
    return pa.chunked_array(chunks, column.type.value_type)


def _seconds(column: Column) -> Array:
    ticks = column.cast(pa.int32() if column.type.bit_width == 32 else pa.int64())
    per_second = _TICKS_PER_SECOND[column.type.unit]
    return np.asarray(ticks.to_numpy(zero_copy_only=False), np.float64) / per_second
