"""Arrays, frames and datasets behind one interface: named columns that can be read in blocks."""

import difflib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from scipy.sparse import issparse

from scalerfm._data.parquet import DatasetShards, open_parquet
from scalerfm_solvers._shards import BLOCK_ROWS, MemoryShards, Shards


@dataclass(frozen=True)
class Source:
    names: tuple[str, ...]
    named: bool  # False for an array, whose columns are called x0, x1, ...
    n_rows: int
    read: Callable[[Sequence[str]], Shards[tuple[int, pa.Table]]]  # blocks, each with its first position
    files: tuple[str, ...] = ()

    def require(self, names: Sequence[str], purpose: str) -> None:
        counts = Counter(self.names)
        if missing := [name for name in names if name not in counts]:
            similar = difflib.get_close_matches(missing[0], self.names, n=1)
            hint = f"Did you mean {similar[0]!r}? " if similar else ""
            raise ValueError(
                f"The data has no column {listed(missing)}, needed for {purpose}. "
                f"{hint}Add it, or use its columns: {listed(self.names)}."
            )
        if repeated := [name for name in names if counts[name] > 1]:
            raise ValueError(f"The data has several columns called {listed(repeated)}. Rename them.")

    def renamed(self, names: Sequence[str]) -> "Source":
        """The same columns, by position, under other names."""
        original = dict(zip(names, self.names, strict=True))

        def read(columns: Sequence[str]) -> Shards[tuple[int, pa.Table]]:
            blocks = self.read([original[name] for name in columns])
            return blocks.map(lambda block: (block[0], block[1].rename_columns(list(columns))))

        return replace(self, names=tuple(names), read=read)


def listed(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def open_source(data: Any) -> Source:
    if isinstance(data, str | os.PathLike):
        data = open_parquet(data)
    if isinstance(data, ds.Dataset):
        files = tuple(data.files) if isinstance(data, ds.FileSystemDataset) else ()
        return Source(
            tuple(data.schema.names), True, data.count_rows(), lambda names: DatasetShards(data, names), files
        )
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        names = tuple(map(str, data.columns))
        return _in_memory(names, True, len(data), lambda j: data.iloc[:, j])
    if hasattr(data, "__arrow_c_stream__") and not hasattr(data, "iloc"):
        table = pa.table(data)
        return _in_memory(tuple(table.column_names), True, len(table), table.column)
    if issparse(data):
        raise TypeError("Sparse input is not supported. Convert it with .toarray().")
    array = data if isinstance(data, np.ma.MaskedArray) else np.asarray(data)
    if array.dtype.kind in "US" and not isinstance(data, np.ndarray):
        array = np.asarray(data, dtype=object)  # or a list's numbers would become text
    if array.ndim != 2:
        raise ValueError(
            f"The data must be a 2D array, a frame, an Arrow table or dataset, or a Parquet path. Got a "
            f"{type(data).__name__} of shape {array.shape}. Reshape your data with .reshape(-1, 1) for one "
            "column, or .reshape(1, -1) for one row."
        )
    return _in_memory(tuple(f"x{j}" for j in range(array.shape[1])), False, len(array), lambda j: array[:, j])


def to_arrow(values: Any, name: str) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if getattr(getattr(values, "dtype", None), "kind", "") == "c":
        raise ValueError(f"Complex data not supported, in {name}. Give its real and imaginary parts separately.")
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError) as error:
        raise TypeError(
            f"The values of {name} have no common type. Make them all numbers or all text: {error}"
        ) from error


def _in_memory(names: tuple[str, ...], named: bool, n_rows: int, column: Callable[[int], Any]) -> Source:
    place = {name: j for j, name in enumerate(names)}

    def read(columns: Sequence[str]) -> Shards[tuple[int, pa.Table]]:
        table = pa.table({name: to_arrow(column(place[name]), f"column {name!r}") for name in columns})
        return MemoryShards((start, table.slice(start, BLOCK_ROWS)) for start in range(0, n_rows or 1, BLOCK_ROWS))

    return Source(names, named, n_rows, read)
