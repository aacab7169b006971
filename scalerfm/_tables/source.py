"""Arrays, frames and datasets behind one interface: named columns that can be read in blocks."""

import difflib
import math
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import torch
from scipy.sparse import issparse

from scalerfm._runtime import Workspace
from scalerfm._tables.delimited import is_delimited, split_delimited
from scalerfm._tables.files import is_location, list_files, open_parquet
from scalerfm._tables.inference import Spellings
from scalerfm._tables.parquet import Block, ParquetTable, reblocked
from scalerfm_solvers._shards import BLOCK_ROWS, Part, Runner, Shards


@dataclass(frozen=True)
class Source:
    names: tuple[str, ...]
    named: bool  # False for an array, whose columns are called x0, x1, ...
    n_rows: int
    blocks: Callable[[Sequence[str], Runner], Shards[Block]]  # read by this process, unless there are files
    files: tuple[str, ...] = ()
    spellings: Spellings | None = None  # where the blocks are text

    def read(self, columns: Sequence[str], runner: Runner) -> Shards[Block]:
        if (spellings := self.spellings) is None:
            return self.blocks(columns, runner)
        spellings.check(columns)
        return self.blocks(columns, runner).map(lambda block: (block[0], spellings.read(block[1])))

    def with_labels(self, names: Collection[str]) -> "Source":
        """Say which columns are labels, which a CSV file cannot."""
        return self if self.spellings is None else replace(self, spellings=self.spellings.as_labels(names))

    def as_written(self, names: Collection[str]) -> "Source":
        """Columns that are only copied need no reading."""
        return self if self.spellings is None else replace(self, spellings=self.spellings.as_text(names))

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

        def read(columns: Sequence[str], runner: Runner) -> Shards[Block]:
            blocks = self.read([original[name] for name in columns], runner)
            return blocks.map(lambda block: (block[0], block[1].rename_columns(list(columns))))

        return replace(self, names=tuple(names), blocks=read, spellings=None)


def listed(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def is_dask(data: Any) -> bool:
    return hasattr(data, "__dask_graph__")


def is_dask_frame(data: Any) -> bool:
    return is_dask(data) and hasattr(data, "columns")


def open_source(data: Any, workspace: Workspace) -> Source:
    if is_dask_frame(data):
        from scalerfm_dask._frames import write_frame

        data = write_frame(data, workspace.scratch, workspace.client)
    elif hasattr(data, "sink_parquet"):  # a lazy Polars query, which is run once
        data.sink_parquet(path := workspace.scratch.path / f"{uuid.uuid4().hex}.parquet")
        data = path
    if is_location(data) and all(map(is_delimited, (listing := list_files(data)).paths)):
        text, spellings = split_delimited(listing, workspace.scratch)
        return replace(open_source(text, workspace), files=tuple(listing.paths), spellings=spellings)
    if is_location(data):
        data = open_parquet(listing)
    if isinstance(data, ds.Dataset) and ParquetTable.accepts(data):
        files = ParquetTable.of(data, workspace.runner)
        return Source(tuple(data.schema.names), True, files.n_rows, files.read, tuple(data.files))
    if isinstance(data, ds.Dataset):
        return _scanned(data)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        names = tuple(map(str, data.columns))
        return _in_memory(names, True, len(data), [column for _, column in data.items()].__getitem__)
    if hasattr(data, "__arrow_c_stream__") and not hasattr(data, "iloc"):
        table = data if isinstance(data, pa.Table) else pa.table(data)
        return _in_memory(tuple(table.column_names), True, len(table), table.column)
    if issparse(data):
        raise TypeError("Sparse input is not supported. Convert it with .toarray().")
    array = data if isinstance(data, np.ma.MaskedArray) else np.asarray(untracked(data))
    if array.dtype.kind in "US" and not isinstance(data, np.ndarray):
        array = np.asarray(data, dtype=object)  # or a list's numbers would become text
    if array.ndim != 2:
        raise ValueError(
            f"The data must be a 2D array, a frame, an Arrow table or dataset, or a path. Got a "
            f"{type(data).__name__} of shape {array.shape}. Reshape your data with .reshape(-1, 1) for one "
            "column, or .reshape(1, -1) for one row."
        )
    names = tuple(f"x{j}" for j in range(array.shape[1]))
    return (
        _numeric(names, array)
        if array.dtype.kind in "biuf"
        else _in_memory(names, False, len(array), lambda j: array[:, j])
    )


def untracked(values: Any) -> Any:
    """A tensor as an array, and anything else as it is."""
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def to_arrow(values: Any, name: str) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _without_views(values)
    if getattr(getattr(values, "dtype", None), "kind", "") == "c":
        raise ValueError(f"Complex data not supported, in {name}. Give its real and imaginary parts separately.")
    try:
        return _without_views(pa.array(values, from_pandas=True))
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError) as error:
        raise TypeError(
            f"The values of {name} have no common type. Make them all numbers or all text: {error}"
        ) from error


def _without_views(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Polars gives text as views, which Arrow can neither filter nor take from."""
    kind = column.type
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        return column.cast(pa.dictionary(kind.index_type, pa.large_string()))
    return column.cast(pa.large_string()) if pa.types.is_string_view(kind) else column


def _scanned(dataset: ds.Dataset) -> Source:
    """Any other dataset, through Arrow's own scanner."""
    n_rows = dataset.count_rows()

    def read(columns: Sequence[str], runner: Runner) -> Shards[Block]:
        def load() -> Iterator[Block]:
            scanner = dataset.scanner(columns=list(columns), batch_size=BLOCK_ROWS, use_threads=False)
            tables = (pa.Table.from_batches([batch]) for batch in scanner.to_batches())
            return reblocked(tables, scanner.projected_schema.empty_table(), range(n_rows))

        return Shards((Part(load, math.ceil(n_rows / BLOCK_ROWS) or 1),))

    return Source(tuple(dataset.schema.names), True, n_rows, read)


def _numeric(names: tuple[str, ...], array: Any) -> Source:
    """Converted a block at a time, since the array may be a memory map."""

    def read(columns: Sequence[str], runner: Runner) -> Shards[Block]:
        def block(start: int) -> Block:
            rows = array[start : start + BLOCK_ROWS].astype(array.dtype.newbyteorder("="), order="F")
            return start, pa.table({name: to_arrow(rows[:, int(name[1:])], f"column {name!r}") for name in columns})

        return Shards.of(range(0, len(array) or 1, BLOCK_ROWS)).map(block)

    return Source(names, False, len(array), read)


def _in_memory(names: tuple[str, ...], named: bool, n_rows: int, column: Callable[[int], Any]) -> Source:
    place = {name: j for j, name in enumerate(names)}

    def read(columns: Sequence[str], runner: Runner) -> Shards[Block]:
        table = pa.table({name: to_arrow(column(place[name]), f"column {name!r}") for name in columns})
        return Shards.of((start, table.slice(start, BLOCK_ROWS)) for start in range(0, n_rows or 1, BLOCK_ROWS))

    return Source(names, named, n_rows, read)
