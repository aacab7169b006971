"""A table as it is stored, in memory or in a dataset, before any of its text is read."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds

from scalerfm._tables.conversion import (
    plain,
    plain_schema,
    plain_table,
    to_arrow,
    wide_integers_as_text,
)
from scalerfm._tables.inference import Dialect
from scalerfm._tables.parquet import Block, ParquetTable, reblocked
from scalerfm_solvers._shards import BLOCK_ROWS, Part, Runner, Shards

# What pandas and Dask call an index without a name. Other libraries keep the column, unmarked.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def _row(position: int) -> str:
    return f"row {position + 1:,}"


@dataclass(frozen=True)
class StoredTable:
    names: tuple[str, ...]
    n_rows: int
    blocks: Callable[[Sequence[str], Runner], Shards[Block]]  # workers read them only from `files`
    type_of: Callable[[str], pa.DataType]
    named: bool = True  # False for an array, whose columns are called x0, x1, ...
    files: tuple[str, ...] = ()
    index: tuple[str, ...] = ()  # not among `names`, but they can be asked for
    categorical: Collection[str] = ()  # the columns that their writer typed as categories
    untyped: Collection[str] = ()  # text that may stand for any type: CSV cells and folders' names
    keys: Mapping[str, pa.Array] = field(default_factory=dict)  # each partition column's values
    delimited: bool = False
    dialect: Callable[[], Dialect] = Dialect
    locate: Callable[[int], str] = _row  # a row's position, as a message gives it


def pandas_columns(schema: pa.Schema) -> dict[str, str]:
    """The columns of the frame that pandas wrote, in order, each with Arrow's name for its type."""
    types = {}
    for column in _pandas(schema).get("columns", []):
        is_text = column["numpy_type"] in ("str", "string")
        types[str(column["field_name"])] = "unicode" if is_text else column["pandas_type"]
    return types


def from_dataset(dataset: ds.Dataset, runner: Runner) -> StoredTable:
    schema = plain_schema(dataset.schema)
    if ParquetTable.accepts(dataset):
        files = ParquetTable.of(dataset, runner)
        return replace(_with_schema(schema, files.n_rows, files.read), files=tuple(dataset.files))

    n_rows = dataset.count_rows()

    def scan(columns: Sequence[str], _: Runner) -> Shards[Block]:
        def load() -> Iterator[Block]:
            scanner = dataset.scanner(list(columns), batch_size=BLOCK_ROWS, use_threads=False)
            tables = (plain_table(pa.Table.from_batches([batch])) for batch in scanner.to_batches())
            empty = plain_table(scanner.projected_schema.empty_table())
            return reblocked(tables, empty, range(n_rows))

        return Shards((Part(load, math.ceil(n_rows / BLOCK_ROWS) or 1),))

    return _with_schema(schema, n_rows, scan)


def from_arrow(table: pa.Table) -> StoredTable:
    place = {name: j for j, name in enumerate(table.column_names)}

    def column(name: str) -> Any:
        return plain(table[place[name]], table.field(place[name]).metadata)

    stored = in_memory(tuple(place), len(table), column)
    return _with_schema(table.schema, len(table), stored.blocks, stored.type_of)


def from_pandas(frame: Any) -> StoredTable:
    series = {str(name): column for name, column in frame.items()}
    named_levels = (name for name in frame.index.names if name is not None)
    levels = {str(name): name for name in named_levels if str(name) not in series}

    def column(name: str) -> Any:
        return series[name] if name in series else frame.index.get_level_values(levels[name])

    categorical = {name for name, each in series.items() if hasattr(each.dtype, "categories")}
    names, unnamed = _without_index(list(map(str, frame.columns)), ())
    stored = in_memory(names, len(frame), column)
    return replace(stored, index=(*unnamed, *levels), categorical=categorical)


def from_polars(frame: Any) -> StoredTable:
    """A column at a time, since Arrow has no type for some that may never be used."""
    frame, wide = wide_integers_as_text(frame)
    names, index = _without_index(frame.columns, ())
    stored = in_memory(names, len(frame), lambda name: frame.get_column(name).to_arrow())
    types = {name: type(dtype).__name__ for name, dtype in frame.schema.items()}
    categorical = {name for name, kind in types.items() if kind in ("Categorical", "Enum")}
    return replace(stored, index=index, categorical=categorical, untyped=wide)


def from_array(array: Any) -> StoredTable:
    place = {f"x{j}": j for j in range(array.shape[1])}
    if array.dtype.kind not in "biuf":
        stored = in_memory(tuple(place), len(array), lambda name: array[:, place[name]])
        return replace(stored, named=False)

    native = array.dtype.newbyteorder("=")

    def read(columns: Sequence[str], _: Runner) -> Shards[Block]:
        """Converted a block at a time, since the array may be a memory map."""

        def block(start: int) -> Block:
            rows = array[start : start + BLOCK_ROWS].astype(native, order="F")
            arrays = [to_arrow(rows[:, place[name]], f"column {name!r}") for name in columns]
            return start, pa.table(arrays, list(columns))

        return Shards.of(range(0, len(array) or 1, BLOCK_ROWS)).map(block)

    return StoredTable(tuple(place), len(array), read, lambda _: pa.float64(), named=False)


def in_memory(names: tuple[str, ...], n_rows: int, values: Callable[[str], Any]) -> StoredTable:
    """Only the columns that are used are converted, and each only once."""

    @cache
    def column(name: str) -> Any:
        return to_arrow(values(name), f"column {name!r}")

    def read(columns: Sequence[str], _: Runner) -> Shards[Block]:
        table = pa.table({name: column(name) for name in columns})
        starts = range(0, n_rows or 1, BLOCK_ROWS)
        return Shards.of((start, table.slice(start, BLOCK_ROWS)) for start in starts)

    return StoredTable(names, n_rows, read, lambda name: column(name).type)


def _with_schema(
    schema: pa.Schema,
    n_rows: int,
    blocks: Callable[[Sequence[str], Runner], Shards[Block]],
    type_of: Callable[[str], pa.DataType] | None = None,
) -> StoredTable:
    """With what the schema says of the index and of categories."""
    types = dict(zip(schema.names, schema.types, strict=True))
    categorical = {name for name, kind in types.items() if pa.types.is_dictionary(kind)}
    categorical |= {name for name, kind in pandas_columns(schema).items() if kind == "categorical"}
    names, index = _without_index(schema.names, _pandas(schema).get("index_columns", []))
    type_of = type_of or types.__getitem__
    return StoredTable(names, n_rows, blocks, type_of, index=index, categorical=categorical)


def _without_index(
    names: Sequence[str],
    marked: Collection[Any],
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    index = tuple(name for name in names if name in marked or _UNNAMED_INDEX.fullmatch(name))
    return tuple(name for name in names if name not in index), index


def _pandas(schema: pa.Schema) -> dict[str, Any]:
    return dict(json.loads((schema.metadata or {}).get(b"pandas", "{}")))
