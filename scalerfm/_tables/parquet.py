"""A Parquet dataset as shards: blocks of `BLOCK_ROWS` rows, whatever the files and the row groups.

Files are read directly. Arrow's dataset scanner reads ahead without limit, and holds a large row
group whole.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import BLOCK_ROWS, Part, Runner, Shards

Block = tuple[int, pa.Table]  # with its first row's position

INT96_UNIT = "ms"  # Spark's INT96 times overflow as nanoseconds
_MOST_BLOCKS_PER_TASK = 64  # arbitrary: a longer row group is shared between tasks
# A task also reads up to a block of its neighbours' rows, and this many make that a small share.
_ENOUGH_BLOCKS_PER_TASK = 12
_TASKS_PER_SLOT = 2  # at least, where there are the blocks for it: arbitrary
_LEAST_BUFFER_BYTES = 1 << 16  # for a column. With no buffer, its whole chunk is read at once
_REMOTE_BUFFER_BYTES = 1 << 25  # for all the columns, where each refill is a request: arbitrary
_FIELD_ID = b"PARQUET:field_id"
_FILE_OPTIONS = {
    "pre_buffer": False,
    "coerce_int96_timestamp_unit": INT96_UNIT,
    "page_checksum_verification": True,
}


class DataFile(NamedTuple):
    """What a lake's log says of one of its files."""

    filesystem: fs.FileSystem
    path: str
    keys: dict[str, object]  # the values of columns that the file may lack
    stored_names: Callable[[pa.Schema], dict[str, str]]  # of the table's columns, given the file's
    deleted: Array | None  # sorted positions in the file


class _RowGroup(NamedTuple):
    file: Stamp
    number: int
    keys: dict[str, object]  # the file's partition values
    stored_names: dict[str, str] | None = None  # if they may differ from the table's
    deleted: Array | None = None  # positions in this group


@dataclass(frozen=True)
class _Reader:
    schema: pa.Schema
    filter: ds.Expression | None

    def tables(
        self, groups: Sequence[_RowGroup], columns: Sequence[str], most_buffer: float = math.inf
    ) -> Iterator[pa.Table]:
        share = min(_REMOTE_BUFFER_BYTES / max(len(columns), 1), most_buffer)
        for file, own in itertools.groupby(groups, lambda group: group.file):
            local = isinstance(file.filesystem, fs.LocalFileSystem)
            buffer = int(max(0 if local else share, _LEAST_BUFFER_BYTES))
            yield from file.watch(self._of_one_file(list(own), columns, buffer))

    def _of_one_file(
        self, groups: list[_RowGroup], columns: Sequence[str], buffer: int
    ) -> Iterator[pa.Table]:
        condition = "" if self.filter is None else str(self.filter)
        tested = [name for name in self.schema.names if name and name in condition]
        schema = pa.schema(map(self.schema.field, dict.fromkeys([*columns, *tested])))
        stamp = groups[0].file
        with naming_file(stamp.path), stamp.filesystem.open_input_file(stamp.path) as source:
            file = pq.ParquetFile(source, buffer_size=buffer, **_FILE_OPTIONS)
            in_file = file.schema_arrow.names
            # A batch without columns forgets its length.
            wanted = {_stored_name(name, groups[0]) for name in schema.names}
            stored = sorted({name for name in in_file if name in wanted}) or in_file[:1]
            numbers = [group.number for group in groups]
            batches = file.iter_batches(BLOCK_ROWS, numbers, stored, use_threads=False)
            for batch in _without_deleted(batches, groups, file.metadata):
                arrays = [_column(batch, field, groups[0]) for field in schema]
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
        of_last: int | None,
    ) -> Iterator[Block]:
        """``of_last`` is the number of rows to read from the last group, if that is not all of it."""
        empty = pa.schema(map(self.schema.field, columns)).empty_table()
        if of_last is None:
            return reblocked(self.tables(groups, columns), empty, rows, skip)
        # What is left in a buffer was fetched in vain, so it gets a quarter of a byte a row.
        last = self.tables(groups[-1:], columns, most_buffer=of_last / 4)
        tables = itertools.chain(self.tables(groups[:-1], columns), last)
        return reblocked(tables, empty, rows, skip)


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
        reader = _Reader(plain_schema(dataset.schema), condition)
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

    @classmethod
    def of_files(cls, schema: pa.Schema, files: Iterable[DataFile]) -> Self:
        groups: list[_RowGroup] = []
        starts = [0]
        for file in files:
            with naming_file(file.path), file.filesystem.open_input_file(file.path) as source:
                stamp = Stamp.of(file.filesystem, file.path)
                footer = pq.ParquetFile(source, **_FILE_OPTIONS)
            names = file.stored_names(footer.schema_arrow)
            deleted = np.empty(0, np.int64) if file.deleted is None else file.deleted
            sizes = [footer.metadata.row_group(n).num_rows for n in range(footer.num_row_groups)]
            bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            for number, (start, end) in enumerate(bounds):
                own = deleted[slice(*deleted.searchsorted([start, end]))] - start
                if remaining := end - start - len(own):
                    groups.append(_RowGroup(stamp, number, file.keys, names, own))
                    starts.append(starts[-1] + remaining)
        return cls(_Reader(plain_schema(schema), None), groups, starts)

    @property
    def n_rows(self) -> int:
        return self.starts[-1]

    def read(self, columns: Sequence[str], runner: Runner) -> Shards[Block]:
        n_blocks = math.ceil(self.n_rows / BLOCK_ROWS) or 1
        edges = self._task_edges(n_blocks, runner.slots) if runner.remote else [0, n_blocks]
        parts = []
        for first_block, end_block in itertools.pairwise(edges):
            start = first_block * BLOCK_ROWS
            rows = range(start, min(end_block * BLOCK_ROWS, self.n_rows))
            ends = [rows.start, rows.stop - 1]
            first, last = np.searchsorted(self.starts, ends, "right").clip(min=1) - 1
            groups = self.groups[first : last + 1]
            skip = start - self.starts[first]
            ends_group = not groups or rows.stop == self.starts[last + 1]
            of_last = None if ends_group else rows.stop - self.starts[last]
            load = partial(self.reader.blocks, groups, columns, skip, rows, of_last)
            parts.append(Part(load, end_block - first_block))
        return Shards(tuple(parts), runner)

    def _task_edges(self, n_blocks: int, slots: int) -> list[int]:
        """A task must read from the top of a row group, so it starts at the first block below one."""
        least = min(max(n_blocks // (_TASKS_PER_SLOT * slots), 1), _ENOUGH_BLOCKS_PER_TASK)
        edges = [0]
        for edge in [*(math.ceil(start / BLOCK_ROWS) for start in self.starts), n_blocks]:
            while edge - edges[-1] > _MOST_BLOCKS_PER_TASK:
                edges.append(edges[-1] + _MOST_BLOCKS_PER_TASK)
            if edge - edges[-1] >= (1 if edge == n_blocks else least):
                edges.append(edge)
        return edges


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


def _without_deleted(
    batches: Iterable[pa.RecordBatch], groups: list[_RowGroup], metadata: pq.FileMetaData
) -> Iterator[pa.RecordBatch]:
    """The batches are these groups of one file, end to end."""
    sizes = (metadata.row_group(group.number).num_rows for group in groups)
    placed = zip(groups, itertools.accumulate(sizes, initial=0), strict=False)
    shifted = [top + group.deleted for group, top in placed if group.deleted is not None]
    deleted = np.concatenate([np.empty(0, np.int64), *shifted])
    start = 0
    for batch in batches:
        own = deleted[slice(*deleted.searchsorted([start, start + len(batch)]))] - start
        start += len(batch)
        yield batch.take(np.delete(np.arange(len(batch)), own)) if len(own) else batch


def names_by_id(in_file: pa.Schema) -> dict[int, str]:
    """Of the file's columns that have a field ID."""
    marked = (field for field in in_file if _FIELD_ID in (field.metadata or {}))
    return {int(field.metadata[_FIELD_ID]): field.name for field in marked}


def _stored_name(name: str, group: _RowGroup) -> str | None:
    return name if group.stored_names is None else group.stored_names.get(name)


def _column(batch: pa.RecordBatch, field: pa.Field, group: _RowGroup) -> pa.Array:
    """From the file, or else from its partition's values, or else null."""
    name = _stored_name(field.name, group)
    if name is not None and (place := batch.schema.get_field_index(name)) >= 0:
        stored = plain(batch.column(place), batch.schema.field(place).metadata)
        return stored.cast(field.type, safe=False)
    key = group.keys.get(field.name)
    if pa.types.is_date32(field.type) and isinstance(key, int):  # Iceberg's days since 1970
        return pa.repeat(pa.scalar(key, field.type), len(batch))
    return pa.repeat(pa.scalar(key), len(batch)).cast(field.type)
