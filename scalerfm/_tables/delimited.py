"""CSV and TSV files, which Arrow splits once into scratch Parquet files of text."""

import io
import posixpath
import re
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as csv
import pyarrow.parquet as pq

from scalerfm._tables.files import Listing
from scalerfm._tables.inference import Evidence, Spellings
from scalerfm._tables.layout import Layout, same_looking
from scalerfm_solvers._shards import Folder, naming_disk_errors

_SUFFIX = re.compile(r"\.(csv|tsv|tab|txt)(\.(gz|bz2|zst))?$", re.IGNORECASE)
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|average)\b.{0,20}", re.IGNORECASE)


def is_delimited(path: str) -> bool:
    return _SUFFIX.search(path) is not None


def split_delimited(listing: Listing, folder: Folder) -> tuple[list[str], Spellings]:
    """Write each file's cells as text in scratch Parquet, and find out how each column is spelt."""
    columns: dict[str, Evidence] = {}
    written, semicolons = [], False
    for path in listing.paths:
        opened = partial(listing.filesystem.open_input_stream, path)
        layout, rows, writer = Layout.detect(path, opened), 0, None
        semicolons |= layout.delimiter == ";"
        written.append(str(folder.path / f"{uuid.uuid4().hex}.parquet"))
        partitions = [
            part.split("=", 1) for part in posixpath.relpath(path, listing.base).split("/")[:-1] if "=" in part
        ]
        for table in _cells(path, opened(), layout):
            for name, value in partitions:
                table = table.append_column(name, pa.repeat(value, len(table)))
            for name in table.column_names:
                columns.setdefault(name, Evidence()).add(table[name].combine_chunks(), path, rows)
            with naming_disk_errors(folder.path):
                writer = writer or pq.ParquetWriter(written[-1], table.schema)
                writer.write_table(table)
            rows += len(table)
        if writer is None:
            raise ValueError(f"{path} has a header but no rows. Check the file.")
        writer.close()
    return written, Spellings.of(columns, semicolons)


def _cells(path: str, stream: pa.NativeFile, layout: Layout) -> Iterator[pa.Table]:
    """Trimmed text, with null for an empty cell, and without empty rows."""
    ragged = []

    def on_ragged(row: Any) -> str:
        if row.text.strip(f' \t\x1a"{layout.delimiter}') and not row.text.startswith("#"):
            ragged.append(
                f"has {row.actual_columns} cells where the others have {row.expected_columns}: {row.text[:80]!r}"
            )
            return "error"
        return "skip"

    numbers, last = list(map(str, range(len(layout.names)))), None
    with io.TextIOWrapper(stream, layout.encoding, newline="") as text:
        for _ in range(layout.header_line):
            text.readline()
        try:
            for batch in csv.open_csv(
                _Utf8(text),
                csv.ReadOptions(column_names=numbers, block_size=1 << 23, use_threads=False),
                csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True, invalid_row_handler=on_ragged),
                csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
            ):
                if len(table := _tidied(path, batch, layout.names)):
                    yield (last := table)
        except pa.ArrowInvalid as error:
            cause = f"A row {ragged[0]}" if ragged else str(error)
            raise ValueError(
                f"{path} cannot be read. {cause}. Repair or remove that row, and check its quotes."
            ) from error
    if last is not None:
        _refuse_totals(path, last)


def _tidied(path: str, batch: pa.RecordBatch, names: list[str]) -> pa.Table:
    columns = {}
    for place, (name, cells) in enumerate(zip(names, batch.columns, strict=True)):
        # Arrow takes a quote after a space for part of the value.
        cells = pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1")
        if not pc.all(pc.string_is_ascii(cells)).as_py():  # labels that look the same must be the same
            cells = pa.array(map(same_looking, cells.to_pylist()), pa.string())
        cells = pc.utf8_trim_whitespace(cells)
        if pc.match_substring_regex(cells, r"(?:[\r\n].*){50}").true_count:
            raise ValueError(
                f"A cell of column {name!r} in {path} spans over 50 lines. Close the quote that starts it."
            )
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
        if name or (cells.null_count < len(cells) and place > min(j for j, each in enumerate(names) if each)):
            if not name:
                raise ValueError(f"Column {place + 1} of {path} has values but no name. Name it in the header.")
            columns[name] = cells
    table = pa.table(columns)
    return table.filter(np.any([column.is_valid().to_numpy(zero_copy_only=False) for column in columns.values()], 0))


def _refuse_totals(path: str, table: pa.Table) -> None:
    name, cell = next((name, cell) for name, cell in table[-1:].to_pylist()[0].items() if cell is not None)
    if _TOTAL.fullmatch(cell) and pc.equal(table[name], cell).combine_chunks().true_count == 1:
        raise ValueError(
            f"The last row of {path} starts with {cell!r}, so it looks like a summary. Remove or rename it."
        )


class _Utf8(io.RawIOBase):
    """The rest of a text file, as the bytes that Arrow reads."""

    def __init__(self, text: io.TextIOBase) -> None:
        self._text = text

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._text.read(size // 4).encode()
