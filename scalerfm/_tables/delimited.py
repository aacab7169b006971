"""CSV and TSV files as one table of text.

Arrow splits each file once into scratch Parquet. All other work waits until a column is used.
"""

import bisect
import itertools
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scalerfm._runtime import Workspace, without_secrets
from scalerfm._tables.decoding import UNDECODABLE, choose_encoding
from scalerfm._tables.files import Listing, list_files
from scalerfm._tables.folders import from_parquet, within_reach
from scalerfm._tables.inference import Dialect
from scalerfm._tables.layout import Layout
from scalerfm._tables.levels import same_looking
from scalerfm._tables.parquet import Block
from scalerfm._tables.records import records
from scalerfm._tables.spellings import COMMA, GROUPED, POINT, SPELLINGS, present
from scalerfm._tables.stamps import Stamp
from scalerfm._tables.stored import StoredTable
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Runner, Shards, naming_disk_errors

_SUFFIX = re.compile(r"\.(csv|tsv|tab|txt)(\.(gz|bz2|zst))?$", re.IGNORECASE)
_QUICK_TO_WRITE = {"use_dictionary": False, "write_statistics": False, "store_schema": False}


@dataclass(frozen=True)
class _Origins:
    """Which file each row came from."""

    paths: list[str]
    encodings: list[str]
    starts: list[int]

    def file_of(self, position: int) -> int:
        return bisect.bisect_right(self.starts, position) - 1

    def locate(self, position: int) -> str:
        file = self.file_of(position)
        return f"data row {position - self.starts[file] + 1:,} of {self.paths[file]}"


def is_delimited(path: str) -> bool:
    return _SUFFIX.search(path) is not None


def from_delimited(listing: Listing, workspace: Workspace, skip_empty_rows: bool) -> StoredTable:
    copies: list[str] = []
    encodings: list[str] = []
    lengths: list[int] = []
    fullest = Layout(",", [""], 0, [])  # the one with the most records in its sample
    for path in listing.paths:
        stamp = Stamp.of(listing.filesystem, path)
        copies.append(str(workspace.scratch.path / f"{uuid.uuid4().hex}.parquet"))
        opened = partial(listing.filesystem.open_input_stream, path)
        name = without_secrets(path)
        with stamp.blamed(listing.filesystem):
            with opened() as stream:
                encodings.append(choose_encoding(name, stream, workspace.encoding))
            layout = Layout.detect(name, opened(), encodings[-1])
            with opened() as stream:
                tables = records(name, stream, encodings[-1], layout, skip_empty_rows)
                lengths.append(_write(tables, listing.partition_keys(path), copies[-1]))
        stamp.check(listing.filesystem)
        if len(layout.sample) > len(fullest.sample):
            fullest = layout

    cells = within_reach(from_parquet(list_files(copies), workspace.runner), workspace)
    names = list(map(without_secrets, listing.paths))
    origins = _Origins(names, encodings, [0, *itertools.accumulate(lengths[:-1])])

    def blocks(columns: Sequence[str], runner: Runner) -> Shards[Block]:
        return cells.blocks(columns, runner).map(partial(_tidy_block, origins))

    return replace(
        cells,
        blocks=blocks,
        files=tuple(listing.paths),
        untyped={*cells.names, *cells.index},
        delimited=True,
        dialect=cache(partial(_dialect, fullest)),
        locate=origins.locate,
    )


def _write(tables: Iterator[pa.Table], keys: dict[str, str | None], path: str) -> int:
    """With a column for each partition key that the file lacks. Gives the number of rows."""
    n_rows = 0
    with ExitStack() as stack:
        writer = None
        for table in tables:
            for name, value in keys.items():
                if name not in table.column_names:
                    table = table.append_column(name, pa.repeat(value or "", len(table)))
            with naming_disk_errors(Path(path).parent):
                if writer is None:
                    writer = pq.ParquetWriter(path, table.schema, **_QUICK_TO_WRITE)
                    stack.enter_context(writer)
                writer.write_table(table)
            n_rows += len(table)
    return n_rows


def _tidy_block(origins: _Origins, block: Block) -> Block:
    """Trimmed text, with null for an empty cell."""
    start, table = block
    columns = {}
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if pc.any(pc.starts_with(cells, " ")).as_py():  # Arrow takes a quote after a space for data
            cells = pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1")
        if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
            _refuse_undecodable(origins, start, name, cells)
            distinct = pc.unique(cells).drop_null()
            composed = pa.array(map(same_looking, distinct.to_pylist()), pa.string())
            cells = composed.take(pc.index_in(cells, distinct))
        cells = pc.utf8_trim_whitespace(cells)
        columns[name] = pc.if_else(pc.equal(cells, ""), None, cells)
    return start, pa.table(columns)


def _refuse_undecodable(origins: _Origins, start: int, name: str, cells: pa.ChunkedArray) -> None:
    marks = pc.extract_regex(cells, UNDECODABLE)
    if (row := pc.index(marks.is_valid(), True).as_py()) >= 0:
        file = origins.file_of(start + row)
        raise ValueError(
            f"Column {name!r} has a byte that is not {origins.encodings[file]}, on line "
            f"{marks[row]['line'].as_py()} of {origins.paths[file]}. "
            "Repair that line, or name the file's `encoding` (--encoding)."
        )


def _dialect(layout: Layout) -> Dialect:
    """From the first records of every column at once, so that unused columns cost little."""
    cells = present(pa.array(itertools.chain(*layout.sample), pa.string()))

    def fitting_columns(mark: str) -> Array:
        fits = SPELLINGS[mark + GROUPED].fits(cells).fill_null(True)
        return np.asarray(fits.to_numpy(zero_copy_only=False).reshape(-1, len(layout.names)).all(0))

    point = fitting_columns(POINT)
    comma = fitting_columns(COMMA)
    proofs = {POINT: point & ~comma, COMMA: comma & ~point}
    marks = [mark for mark, columns in proofs.items() if columns.any()]
    return Dialect(marks, semicolons=layout.delimiter == ";")
