"""A Parquet dataset as shards: blocks of `BLOCK_ROWS` rows, whatever the files and the row groups.

Files are read directly. Arrow's dataset scanner reads ahead without limit, and holds a large row
group whole.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs as fs
import pyarrow.parquet as pq

from scalerfm._tables.conversion import plain, plain_schema
from scalerfm._tables.files import naming_file
from scalerfm._tables.remote import without_readahead
from scalerfm._tables.stamps import Stamp
from scalerfm_solvers._shards import BLOCK_ROWS, Part, Runner, Shards

Block = tuple[int, pa.Table]  # with its first row's position

INT96_UNIT = "ms"  # Spark's INT96 times overflow as nanoseconds
_MOST_BLOCKS_PER_TASK = 64  # arbitrary: a longer row group is shared between tasks
_FILE_OPTIONS = {
    "buffer_size": 1 << 16,  # with no buffer, a column's whole chunk is read at once
    "pre_buffer": False,
    "coerce_int96_timestamp_unit": INT96_UNIT,
    "page_checksum_verification": True,
}


class _RowGroup(NamedTuple):
    file: Stamp
    number: int
    keys: dict[str, object]  # the file's partition values


@dataclass(frozen=True)
class _Reader:
    filesystem: fs.FileSystem
    schema: pa.Schema
    filter: ds.Expression | None

    def tables(self, groups: Sequence[_RowGroup], columns: Sequence[str]) -> Iterator[pa.Table]:
        for file, own in itertools.groupby(groups, lambda group: group.file):
            yield from file.watch(self.filesystem, self._of_one_file(list(own), columns))

    def _of_one_file(self, groups: list[_RowGroup], columns: Sequence[str]) -> Iterator[pa.Table]:
        condition = "" if self.filter is None else str(self.filter)
        tested = [name for name in self.schema.names if name and name in condition]
        schema = pa.schema(map(self.schema.field, dict.fromkeys([*columns, *tested])))
        path = groups[0].file.path
        with naming_file(path), self.filesystem.open_input_file(path) as source:
            file = pq.ParquetFile(source, **_FILE_OPTIONS)
            in_file = file.schema_arrow.names
            # A batch without columns forgets its length.
            stored = sorted(set(schema.names) & set(in_file)) or in_file[:1]
            numbers = [group.number for group in groups]
            for batch in file.iter_batches(BLOCK_ROWS, numbers, stored, use_threads=False):
                arrays = [_column(batch, field, groups[0].keys) for field in schema]
                table = pa.table(arrays, schema=schema)
                if self.filter is not None:
                    table = table.filter(self.filter)
                yield table.select(columns)

    def counts(self, groups: Sequence[_RowGroup]) -> list[int]:
        return [sum(map(len, self.tables([group], []))) for group in groups]

    def blocks(
        self,
        groups: Sequence[_RowGroup],
        columns: Sequence[str],
        skip: int,
        rows: range,
    ) -> Iterator[Block]:
        empty = pa.schema(map(self.schema.field, columns)).empty_table()
        return reblocked(self.tables(groups, columns), empty, rows, skip)


@dataclass(frozen=True)
class ParquetTable:
    reader: _Reader
    groups: list[_RowGroup]
    starts: list[int]  # each row group's first position, and then the number of rows

    @staticmethod
    def accepts(dataset: ds.Dataset) -> bool:
        in_files = isinstance(dataset, ds.FileSystemDataset)
        parquet = in_files and isinstance(dataset.format, ds.ParquetFileFormat)
        # Arrow has no public way to ask a dataset for its filter.
        return parquet and dataset.filesystem is not None and hasattr(dataset, "_scan_options")

    @classmethod
    def of(cls, dataset: ds.FileSystemDataset, runner: Runner) -> Self:
        """A filter drops the row groups that their statistics rule out, and counts the others."""
        condition = dataset._scan_options.get("filter")
        filesystem = without_readahead(dataset.filesystem)
        reader = _Reader(filesystem, plain_schema(dataset.schema), condition)
        files: list[list[_RowGroup]] = []
        sizes: list[int] = []
        for fragment in dataset._get_fragments(condition):
            with naming_file(fragment.path):
                stamp = Stamp.of(filesystem, fragment.path)
                kept = fragment if condition is None else fragment.subset(condition, dataset.schema)
                keys = ds.get_partition_keys(fragment.partition_expression)
                filled = [group for group in kept.row_groups if group.num_rows]
            files.append([_RowGroup(stamp, group.id, keys) for group in filled])
            sizes += [group.num_rows for group in filled]
        if condition is not None and files:
            sizes = list(itertools.chain(*Shards.of(files, runner).map(reader.counts)))
        return cls(reader, list(itertools.chain(*files)), [0, *itertools.accumulate(sizes)])

    @property
    def n_rows(self) -> int:
        return self.starts[-1]

    def read(self, columns: Sequence[str], runner: Runner) -> Shards[Block]:
        """A task skips from the top of a row group to its own rows, so it spans a group or more."""
        n_rows = span = self.n_rows
        if runner.remote:
            largest = int(np.diff(self.starts).max(initial=1))
            span = BLOCK_ROWS * min(math.ceil(largest / BLOCK_ROWS), _MOST_BLOCKS_PER_TASK)
        parts = []
        for start in range(0, n_rows or 1, span or 1):
            rows = range(start, min(start + span, n_rows))
            ends = [rows.start, rows.stop - 1]
            first, last = np.searchsorted(self.starts, ends, "right").clip(min=1) - 1
            groups = self.groups[first : last + 1]
            load = partial(self.reader.blocks, groups, columns, start - self.starts[first], rows)
            parts.append(Part(load, math.ceil(len(rows) / BLOCK_ROWS) or 1))
        return Shards(tuple(parts), runner)


def reblocked(
    tables: Iterable[pa.Table],
    empty: pa.Table,
    rows: range,
    skip: int = 0,
) -> Iterator[Block]:
    """The rows at these positions, which begin after ``skip`` rows of the tables."""
    tables = iter(tables)
    waiting = [empty]
    held = 0
    for start in rows[::BLOCK_ROWS] or [0]:
        size = min(BLOCK_ROWS, rows.stop - start)
        while held < size:
            if (table := next(tables, None)) is None:
                raise OSError(
                    "The data has fewer rows than when it was opened. Do not change it while it is in use."
                )
            if skip < len(table):
                waiting.append(table.slice(skip))
                held += len(table) - skip
            skip = max(skip - len(table), 0)
        joined = pa.concat_tables(waiting)
        waiting = [joined.slice(size)]
        held -= size
        yield start, joined.slice(0, size)


def _column(batch: pa.RecordBatch, field: pa.Field, keys: dict[str, object]) -> pa.Array:
    """From the file, or else from its folder's name, or else null."""
    if (place := batch.schema.get_field_index(field.name)) >= 0:
        stored = plain(batch.column(place), batch.schema.field(place).metadata)
        return stored.cast(field.type, safe=False)
    return pa.repeat(pa.scalar(keys.get(field.name)), len(batch)).cast(field.type)
