"""Splitting a CSV file into records, so that none is lost or invented. Cells stay as written."""

import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as csv

from scalerfm._tables.layout import Layout
from scalerfm_solvers._machine import Array

# What Arrow asks for at once, of which `_Utf8` gives about a quarter. Arrow reads many blocks
# ahead, so they are small, except that each column has a fixed cost in each. All are arbitrary.
_BLOCK_BYTES = (1 << 23, 1 << 26)  # the least and the most
_BLOCK_BYTES_PER_COLUMN = 1 << 14
_EMPTY_CELL = r'^[\s\x{a0}]*(?:"\s*"\s*)?$'
_MANY_LINES = r"(?:[\r\n].*){50}"  # arbitrary; an unclosed quote swallows the rest of the file
_CODE_FENCE = "```"  # of a table that was copied from Markdown
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|average)\b.{0,20}", re.IGNORECASE)


def records(
    path: str,
    top: list[str],
    rest: io.TextIOBase,
    layout: Layout,
    skip_empty: bool,
) -> Iterator[pa.Table]:
    """Of a file whose ``top`` lines have been read, and whose ``rest`` has not.

    There is one table at least. A row of empty cells is a record, unless ``skip_empty``.
    """
    places = list(map(str, range(len(layout.names))))
    short_lines = _ShortLines(layout.delimiter, skip_empty)
    header = layout.delimiter.join(places) + "\n"
    block_bytes = int(np.clip(_BLOCK_BYTES_PER_COLUMN * len(places), *_BLOCK_BYTES))
    read = csv.ReadOptions(block_size=block_bytes, use_threads=False)
    parse = csv.ParseOptions(
        delimiter=layout.delimiter,
        newlines_in_values=True,
        ignore_empty_lines=len(places) > 1,  # in a single column, an empty line is a null
        invalid_row_handler=short_lines.judge,
    )
    convert = csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string()), check_utf8=False)
    last = None
    try:
        text = _Utf8(header + "".join(top[layout.header_line :]), rest)
        for batch in csv.open_csv(text, read, parse, convert):
            short_lines.check_against(batch)
            table = _named(path, batch, layout.names)
            _refuse_open_quotes(path, table)
            empty = _empty_rows(table)
            filled = table.filter(~empty) if empty.any() else table
            last = filled if len(filled) else last
            yield filled if skip_empty else table
    except ConnectionError:
        raise
    except (pa.ArrowInvalid, OSError) as error:  # the latter, as of a gzip file that is cut short
        raise ValueError(f"{path} cannot be read. {short_lines.fault or error}") from error
    if last is None:
        yield pa.table({name: pa.array([], pa.string()) for name in layout.names if name})
    else:
        _refuse_totals(path, last)


class _Utf8(io.RawIOBase):
    """Text as the bytes that Arrow reads."""

    def __init__(self, top: str, rest: io.TextIOBase) -> None:
        self._top = io.StringIO(top, newline="")
        self._rest = rest

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        characters = size // 4  # each takes up to 4 bytes
        text = self._top.read(characters)
        return (text + self._rest.read(characters - len(text))).encode()


class _ShortLines:
    """Tells a blank line or a comment, which is skipped, from a damaged record."""

    def __init__(self, delimiter: str, skip_empty: bool) -> None:
        self._delimiter = delimiter
        self._blank = ' \t\x1a"'.replace(delimiter, "") + (delimiter if skip_empty else "")
        self._comment: str | None = None
        self._records_start_with_hash = False
        self.fault = ""

    def judge(self, row: Any) -> str:
        if not row.text.strip(self._blank) or row.text == _CODE_FENCE:
            return "skip"
        shape = f"has {row.actual_columns} cells where the others have {row.expected_columns}"
        fault = (
            f"A row {shape}: {row.text[:80]!r}. Repair or remove that row, and check its quotes."
        )
        if self._is_comment(row.text):
            self._comment = fault
            return "skip"
        self.fault = fault
        return "error"

    def check_against(self, batch: pa.RecordBatch) -> None:
        """Where records start with #, no line that does can be taken for a comment."""
        self._records_start_with_hash |= pc.starts_with(batch.column(0), "#").true_count > 0
        if self._comment and self._records_start_with_hash:
            self.fault = self._comment
            raise pa.ArrowInvalid(self.fault)

    def _is_comment(self, line: str) -> bool:
        """Prose or a rule after a #. A space follows a comma in prose, but not in a record."""
        cells = re.search(re.escape(self._delimiter) + r"(\S|$)", line)
        return not cells and re.fullmatch(r"#(.* .*|\W*)", line) is not None


def _named(path: str, batch: pa.RecordBatch, names: list[str]) -> pa.Table:
    """Without the columns that have no name: an index on the left, and empty ones anywhere."""
    first_named = next(place for place, name in enumerate(names) if name)
    for place, name in enumerate(names):
        if not name and place > first_named and not _empty_cells(batch.column(place)).all():
            raise ValueError(
                f"Column {place + 1} of {path} has values but no name. Name it in the header."
            )
    return pa.table({name: cells for name, cells in zip(names, batch.columns, strict=True) if name})


def _empty_cells(cells: pa.Array) -> Array:
    return np.asarray(pc.match_substring_regex(cells, _EMPTY_CELL).to_numpy(zero_copy_only=False))


def _empty_rows(table: pa.Table) -> Array:
    """Each column rules out nearly every row, so few are looked at."""
    empty = np.ones(len(table), bool)
    for cells in table.itercolumns():
        if not empty.any():
            break
        empty[empty] = _empty_cells(cells.filter(empty))
    return empty


def _refuse_open_quotes(path: str, table: pa.Table) -> None:
    for name, column in zip(table.column_names, table.columns, strict=True):
        content = column.chunk(0).buffers()[2].to_pybytes()  # searched faster than cell by cell
        has_line_ends = b"\n" in content or b"\r" in content
        if has_line_ends and pc.any(pc.match_substring_regex(column, _MANY_LINES)).as_py():
            raise ValueError(
                f"A cell of column {name!r} in {path} spans over 50 lines. Close the quote that starts it."
            )


def _refuse_totals(path: str, table: pa.Table) -> None:
    cells = ((name, table[name][-1].as_py()) for name in table.column_names)
    name, cell = next((name, cell) for name, cell in cells if cell.strip())
    if _TOTAL.fullmatch(cell.strip()) and pc.sum(pc.equal(table[name], cell)).as_py() == 1:
        raise ValueError(
            f"The last row of {path} starts with {cell!r}, so it looks like a summary. Remove or rename it."
        )
