"""Streaming tables to one file, in each format, and finding the columns of such a file again."""

import base64
import csv
import datetime
import io
import itertools
import json
import math
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from scalerfm._tables import Format, Suffix, decoded, is_label

_TABBED = (".tsv", ".tab")
_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r])"  # how a cell begins that a spreadsheet would run
_NUMBER = r"^[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?$"  # which is harmless, though it may begin so
_JSON_ROWS = 4_096  # that are Python's objects at a time: arbitrary
_HEADER_BYTES = 1 << 20  # in which a line of column names is looked for: arbitrary


def write_file(tables: Iterator[pa.Table], file: Path, suffix: Suffix) -> None:
    """There must be a table at least. A file without a suffix is Parquet."""
    # The file is opened here, so that it is certain to be closed before it is renamed.
    with file.open("wb") as raw, pa.output_stream(raw, suffix.compression) as sink:
        match suffix.format:
            case Format.CSV:
                options = pyarrow.csv.WriteOptions(delimiter=_delimiter(suffix))
                tables = map(_without_formulas, tables)
                _write_with(pyarrow.csv.CSVWriter, tables, sink, write_options=options)
            case Format.JSON_LINES:
                _write_json_lines(tables, sink)
            case Format.FEATHER:
                _write_with(pa.ipc.new_file, map(_without_dictionaries, tables), sink)
            case Format.ORC:
                _write_orc(map(_without_dictionaries, tables), sink)
            case _:
                write_parquet(tables, sink)


def write_parquet(tables: Iterator[pa.Table], sink: pa.NativeFile) -> None:
    _write_with(pq.ParquetWriter, tables, sink)


def column_names(file: Any, suffix: Suffix) -> list[str] | None:
    """Of an open file that `write_file` may have written. None if it is text without a line."""
    is_parquet = file.read(4) == b"PAR1"  # under any name
    file.seek(0)
    if is_parquet:
        return list(pq.read_schema(file).names)
    if suffix.format is Format.FEATHER:
        return list(pa.ipc.open_file(file).schema.names)
    if suffix.format is Format.ORC:
        from pyarrow.orc import ORCFile  # which some builds of Arrow lack

        return list(ORCFile(file).schema.names)

    top = pa.input_stream(file, suffix.compression).read(_HEADER_BYTES)
    if not top:
        return None
    text = io.StringIO(top.decode(errors="replace"), newline="")
    if suffix.format is Format.JSON_LINES:
        record = json.loads(text.readline())
        return list(record) if isinstance(record, dict) else []
    try:
        return next(csv.reader(text, delimiter=_delimiter(suffix)))
    except csv.Error:
        return []


def _delimiter(suffix: Suffix) -> str:
    return "\t" if suffix.text in _TABBED else ","


def _write_with(
    writer_class: Any, tables: Iterator[pa.Table], sink: pa.NativeFile, **options: Any
) -> None:
    first = next(tables)
    with writer_class(sink, first.schema, **options) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _write_orc(tables: Iterator[pa.Table], sink: pa.NativeFile) -> None:
    from pyarrow.orc import ORCWriter

    with ORCWriter(sink) as writer:
        for table in tables:
            try:
                writer.write(table)
            except pa.ArrowNotImplementedError as error:
                raise TypeError(f"ORC cannot hold a column: {error}. Write Parquet.") from error


def _without_dictionaries(table: pa.Table) -> pa.Table:
    """Each block has its own, where Feather allows one for the file, and ORC none."""
    return pa.table(list(map(decoded, table.columns)), names=table.column_names)


def _write_json_lines(tables: Iterator[pa.Table], sink: pa.NativeFile) -> None:
    for table in tables:
        for batch in table.to_batches(_JSON_ROWS):
            records = map(_as_json, batch.to_pylist())
            lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
            sink.write("".join(lines).encode())


def _as_json(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null. Times are in ISO 8601."""
    match value:
        case float():
            return value if math.isfinite(value) else None
        case None | int() | str():
            return value
        case dict():
            return {name: _as_json(each) for name, each in value.items()}
        case list() | tuple():
            return list(map(_as_json, value))
        case datetime.date() | datetime.time():
            return value.isoformat()
        case Decimal():
            return float(value)
        case bytes():
            return base64.b64encode(value).decode()
        case _:
            return str(value)


def _without_formulas(table: pa.Table) -> pa.Table:
    names = _escaped(pa.array(table.column_names)).to_pylist()
    return pa.table([_escaped(column) for column in table.columns], names=names)


def _escaped(column: pa.Array) -> pa.Array:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    is_bytes = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
    if not (is_label(column.type) or is_bytes):
        return column
    text = column.cast(pa.large_string())
    is_number = pc.match_substring_regex(text, _NUMBER)
    return pc.if_else(is_number, text, pc.replace_substring_regex(text, _FORMULA, r"'\1"))
