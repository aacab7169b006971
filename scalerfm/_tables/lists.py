"""Columns that hold a list of numbers in each row, such as embeddings."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import scramble

_HASHED_ROWS = 1_024  # at a time: arbitrary


def is_vector(kind: pa.DataType) -> bool:
    tests = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    if not any(test(kind) for test in tests):
        return False
    return bool(pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type))


def lengths(column: pa.ChunkedArray) -> Array:
    """Of each row's list, with -1 for null."""
    return np.asarray(pc.list_value_length(column).fill_null(-1))


def vectors(column: pa.ChunkedArray, size: int, name: str, positions: Array) -> tuple[Array, Array]:
    """The (m, size) float32 lists of the rows that have one, and (n,) which rows those are."""
    if column.null_count == len(column):
        return np.empty((0, size), np.float32), np.zeros(len(column), bool)
    if not is_vector(column.type):
        raise TypeError(f"Expected lists of numbers in {name}, but its type is {column.type}.")
    found = lengths(column)
    known = found >= 0
    if (wrong := known & (found != size)).any():
        row = wrong.argmax()
        raise ValueError(
            f"Row {positions[row]} of {name} has {found[row]:,} numbers, but its other rows have "
            f"{size:,}. Give every row a list of one length, or null."
        )
    values = _flattened(column).reshape(-1, size)
    if not (finite := np.isfinite(values).all(1)).all():
        raise ValueError(
            f"Row {positions[known][finite.argmin()]} of {name} has a number that is missing or "
            "infinite. Fill it in, or set the whole list to null."
        )
    return values, known


def vector_hashes(column: pa.ChunkedArray) -> Array:
    """An int64 for each row, equal where the lists are."""
    hashes = [np.empty(0, np.uint64)]
    for start in range(0, len(column), _HASHED_ROWS):
        some = column.slice(start, _HASHED_ROWS)
        sizes = lengths(some).clip(min=0)
        ends = sizes.cumsum()
        words = (_flattened(some) + np.float32(0)).view(np.uint32)  # adding makes -0 into 0
        multipliers = scramble(np.arange(sizes.max())) | np.uint64(1)
        places = np.arange(len(words)) - np.repeat(ends - sizes, sizes)
        sums = np.append(np.uint64(0), (words * multipliers[places]).cumsum())
        hashes.append(sums[ends] - sums[ends - sizes])
    return np.concatenate(hashes).view(np.int64)


def _flattened(column: pa.ChunkedArray) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(pc.list_flatten(column).to_numpy(zero_copy_only=False), np.float32)
