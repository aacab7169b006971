"""A Parquet dataset as shards: blocks of `BLOCK_ROWS` rows, whatever the files and the row groups.

Files are read directly. Arrow's dataset scanner reads ahead without limit, and holds a large row group whole.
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

from scalerfm._tables.files import INT96_UNIT, naming_file
from scalerfm_solvers._shards import BLOCK_ROWS, Part, Runner, Shards

Block = tuple[int, pa.Table]  # with its first row's position

_MOST_BLOCKS_PER_TASK = 64


class _RowGroup(NamedTuple):
    path: str
    number: int
    keys: dict[str, object]  # the file's partition values


@dataclass(frozen=True)
class _Reader:
    filesystem: fs.FileSystem
    schema: pa.Schema
    filter: ds.Expression | None

    def tables(self, groups: Sequence[_RowGroup], columns: Sequence[str]) -> Iterator[pa.Table]:
        tested = [name for name in self.schema.names if self.filter is not None and name in str(self.filter)]
        schema = pa.schema(map(self.schema.field, dict.fromkeys([*columns, *tested])))
        options = {"buffer_size": 1 << 16, "pre_buffer": False, "coerce_int96_timestamp_unit": INT96_UNIT}
        for path, members in itertools.groupby(groups, lambda group: group.path):
            own = list(members)
            with naming_file(path), self.filesystem.open_input_file(path) as source:
                file = pq.ParquetFile(source, page_checksum_verification=True, **options)
                stored = [name for name in schema.names if name in file.schema_arrow.names]
                numbers = [group.number for group in own]
                # A batch without columns forgets its length.
                for batch in file.iter_batches(BLOCK_ROWS, numbers, stored or file.schema_arrow.names[:1], False):
                    table = pa.table([_column(batch, field, own[0].keys) for field in schema], schema=schema)
                    yield (table if self.filter is None else table.filter(self.filter)).select(columns)

    def counts(self, groups: Sequence[_RowGroup]) -> list[int]:
        return [sum(map(len, self.tables([group], []))) for group in groups]

    def blocks(self, groups: Sequence[_RowGroup], columns: Sequence[str], skip: int, rows: range) -> Iterator[Block]:
        empty = pa.schema(map(self.schema.field, columns)).empty_table()
        return reblocked(self.tables(groups, columns), empty, rows, skip)


@dataclass(frozen=True)
class ParquetTable:
    reader: _Reader
    groups: list[_RowGroup]
    starts: list[int]  # each row group's first position, and then the number of rows

    @staticmethod
    def accepts(dataset: ds.Dataset) -> bool:
        parquet = isinstance(dataset, ds.FileSystemDataset) and isinstance(dataset.format, ds.ParquetFileFormat)
        # Arrow has no public way to ask a dataset for its filter.
        return parquet and dataset.filesystem is not None and hasattr(dataset, "_scan_options")

    @classmethod
    def of(cls, dataset: ds.FileSystemDataset, runner: Runner) -> Self:
        """Under a filter, row groups that their statistics rule out are dropped, and the others are counted."""
        reader = _Reader(dataset.filesystem, dataset.schema, dataset._scan_options.get("filter"))
        files, sizes = [], []
        for fragment in dataset._get_fragments(reader.filter):
            with naming_file(fragment.path):
                kept = fragment if reader.filter is None else fragment.subset(reader.filter, dataset.schema)
                keys, filled = (
                    ds.get_partition_keys(fragment.partition_expression),
                    [g for g in kept.row_groups if g.num_rows],
                )
            files.append([_RowGroup(fragment.path, group.id, keys) for group in filled])
            sizes += [group.num_rows for group in filled]
        if reader.filter is not None and files:
            sizes = list(itertools.chain(*Shards.of(files, runner).map(reader.counts)))
        return cls(reader, list(itertools.chain(*files)), [0, *itertools.accumulate(sizes)])

    @property
    def n_rows(self) -> int:
        return self.starts[-1]

    def read(self, columns: Sequence[str], runner: Runner) -> Shards[Block]:
        """A task starts at the top of a row group and skips to its own rows, so its span is a row group or more."""
        n_rows, largest = self.n_rows, int(np.diff(self.starts).max(initial=1))
        span = BLOCK_ROWS * min(math.ceil(largest / BLOCK_ROWS), _MOST_BLOCKS_PER_TASK) if runner.remote else n_rows
        parts = []
        for start in range(0, n_rows or 1, span or 1):
            rows = range(start, min(start + span, n_rows))
            first, last = np.searchsorted(self.starts, [rows.start, rows.stop - 1], "right").clip(min=1) - 1
            load = partial(self.reader.blocks, self.groups[first : last + 1], columns, start - self.starts[first], rows)
            parts.append(Part(load, math.ceil(len(rows) / BLOCK_ROWS) or 1))
        return Shards(tuple(parts), runner)


def reblocked(tables: Iterable[pa.Table], empty: pa.Table, rows: range, skip: int = 0) -> Iterator[Block]:
    """The rows at these positions, which begin after ``skip`` rows of the tables."""
    waiting, held, tables = [empty], 0, iter(tables)
    for start in rows[::BLOCK_ROWS] or [0]:
        size = min(BLOCK_ROWS, rows.stop - start)
        while held < size:
            if (table := next(tables, None)) is None:
                raise OSError("The data has fewer rows than when it was opened. Do not change it while it is in use.")
            waiting.append(table.slice(skip))
            held, skip = held + max(len(table) - skip, 0), max(skip - len(table), 0)
            waiting = waiting if held else [empty]
        joined = pa.concat_tables(waiting)
        waiting, held = [joined.slice(size)], held - size
        yield start, joined.slice(0, size)


def _column(batch: pa.RecordBatch, field: pa.Field, keys: dict[str, object]) -> pa.Array:
    if field.name in batch.schema.names:
        return batch[field.name].cast(field.type, safe=False)
    return pa.repeat(pa.scalar(keys.get(field.name)), len(batch)).cast(field.type)
