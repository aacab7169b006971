"""CSV and TSV files as one table of text.

Arrow splits each file once into scratch Parquet. All other work waits until a column is used.
"""

import bisect
import itertools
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

from scalerfm._runtime import Workspace
from scalerfm._tables.decoding import open_text
from scalerfm._tables.files import Listing, list_files
from scalerfm._tables.folders import from_parquet, within_reach
from scalerfm._tables.inference import Dialect
from scalerfm._tables.layout import Layout, first_lines
from scalerfm._tables.levels import same_looking
from scalerfm._tables.parquet import Block
from scalerfm._tables.records import records
from scalerfm._tables.spellings import COMMA, GROUPED, POINT, SPELLINGS, present
from scalerfm._tables.stamps import Stamp
from scalerfm._tables.stored import StoredTable
from scalerfm._tables.units import split_units
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Runner, Shards, naming_disk_errors

_QUICK_TO_WRITE = {"use_dictionary": False, "write_statistics": False, "store_schema": False}


@dataclass(frozen=True)
class _Origins:
    """Which file each row came from."""

    paths: list[str]
    starts: list[int]

    def locate(self, position: int) -> str:
        file = bisect.bisect_right(self.starts, position) - 1
        return f"data row {position - self.starts[file] + 1:,} of {self.paths[file]}"


def from_delimited(listing: Listing, workspace: Workspace, skip_empty_rows: bool) -> StoredTable:
    copies: list[str] = []
    lengths: list[int] = []
    fullest = Layout(",", [""], 0, [])  # the one with the most records in its sample
    for path in listing.paths:
        stamp = Stamp.of(listing.filesystem, path)
        copies.append(str(workspace.scratch.path / f"{uuid.uuid4().hex}.parquet"))
        name = listing.shown(path)
        with stamp.blamed(), open_text(listing, path, workspace.encoding) as text:
            layout = Layout.detect(name, top := first_lines(text))
            tables = records(name, top, text, layout, skip_empty_rows)
            lengths.append(_write(tables, listing.partition_keys(path), copies[-1]))
        stamp.check()
        if len(layout.sample) > len(fullest.sample):
            fullest = layout

    cells = within_reach(from_parquet(list_files(copies), workspace.runner), workspace)
    names = list(map(listing.shown, listing.paths))
    origins = _Origins(names, [0, *itertools.accumulate(lengths[:-1])])

    def blocks(columns: Sequence[str], runner: Runner) -> Shards[Block]:
        return cells.blocks(columns, runner).map(_tidy_block)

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


def _tidy_block(block: Block) -> Block:
    """Trimmed text, with null for an empty cell."""
    start, table = block
    columns = {}
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if pc.any(pc.starts_with(cells, " ")).as_py():  # Arrow takes a quote after a space for data
            cells = pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1")
        if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
            distinct = pc.unique(cells).drop_null()
            composed = pa.array(map(same_looking, distinct.to_pylist()), pa.string())
            cells = composed.take(pc.index_in(cells, distinct))
        cells = pc.utf8_trim_whitespace(cells)
        columns[name] = pc.if_else(pc.equal(cells, ""), None, cells)
    return start, pa.table(columns)


def _dialect(layout: Layout) -> Dialect:
    """From the first records of every column at once, so that unused columns cost little."""
    cells = split_units(present(pa.array(itertools.chain(*layout.sample), pa.string()))).numbers

    def fitting_columns(mark: str) -> Array:
        fits = SPELLINGS[mark + GROUPED].fits(cells).fill_null(True)
        return np.asarray(fits.to_numpy(zero_copy_only=False).reshape(-1, len(layout.names)).all(0))

    point = fitting_columns(POINT)
    comma = fitting_columns(COMMA)
    proofs = {POINT: point & ~comma, COMMA: comma & ~point}
    marks = [mark for mark, columns in proofs.items() if columns.any()]
    return Dialect(marks, semicolons=layout.delimiter == ";")
