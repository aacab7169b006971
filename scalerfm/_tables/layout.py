"""How a CSV file is laid out: its encoding, its delimiter, and the line that holds its header."""

import codecs
import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from scalerfm_solvers._machine import warn

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_DELIMITERS = "\t;|,"  # a comma is the likeliest to be something else
_SAMPLE_LINES = 500
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Layout:
    encoding: str
    delimiter: str
    names: list[str]  # empty where the header is
    header_line: int  # from 1: the last line before the data

    @classmethod
    def detect(cls, path: str, opened: Callable[[], pa.NativeFile]) -> Self:
        encoding = _encoding(path, opened)
        with io.TextIOWrapper(opened(), encoding, newline="") as text:
            lines = list(itertools.islice(text, _SAMPLE_LINES))
        stated = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None  # Excel's hint
        lines[: bool(stated)] = ["\n"] * bool(stated)
        splits = {each: _rows(path, lines, each) for each in (stated[1] if stated else _DELIMITERS)}
        delimiter = max(splits, key=lambda each: _regularity(splits[each]))
        if not (rows := splits[delimiter]):
            raise ValueError(f"{path} has no rows. Give a file with a header and data.")
        line, names = _header(path, rows)
        if line == rows[-1][0] and len(lines) < _SAMPLE_LINES:
            raise ValueError(f"{path} has a header but no rows. Check the file.")
        return cls(encoding, delimiter, names, line)


def same_looking(text: str) -> str:
    """With accents composed, as they are outside macOS, and with ordinary spaces."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")


def _encoding(path: str, opened: Callable[[], pa.NativeFile]) -> str:
    with opened() as stream:
        start = stream.read(4_096)
    if marked := next((name for mark, name in _BOMS.items() if start.startswith(mark)), None):
        candidates = [marked]
    elif b"\0" in start:
        candidates = ["utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"]
        candidates *= start.count(0) > len(start) / 4
    else:
        candidates = ["utf-8", "cp1252"]
    for name in candidates:
        try:
            with io.TextIOWrapper(opened(), name) as text:
                while text.read(1 << 20):
                    pass
        except UnicodeError:
            continue
        if name == "cp1252":
            warn(f"{path} is not UTF-8, so it was read as Windows-1252. If that is not its encoding, save it as UTF-8.")
        return name
    raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")


def _rows(path: str, lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that have any content, each with the line on which it ends."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        return [
            (reader.line_num, cells) for row in reader if any(cells := [same_looking(cell).strip() for cell in row])
        ]
    except csv.Error as error:
        raise ValueError(
            f"{path} cannot be read as CSV near line {reader.line_num}: {error}. Check its quotes."
        ) from error


def _width(rows: list[tuple[int, list[str]]]) -> int:
    """The commonest number of cells. Titles are narrow, so a tie goes to the wider."""
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda width: (counts[width] * width, width), default=0)


def _regularity(rows: list[tuple[int, list[str]]]) -> int:
    width = _width(rows)
    return sum(len(cells) == width for _, cells in rows) * (width > 1)


def _header(path: str, rows: list[tuple[int, list[str]]]) -> tuple[int, list[str]]:
    """The first row that names every column with data. Only the first may lack a name, as an index does."""
    width = _width(rows)
    body = [cells for _, cells in rows if len(cells) == width]
    used = [place for place in range(width) if any(cells[place] for cells in body)]
    padded = ((line, [*cells, *[""] * width][:width]) for line, cells in rows if not any(cells[width:]))
    line, names = next((row for row in padded if all(row[1][place] for place in used[len(used) > 2 :])), (0, []))
    if not line:
        raise ValueError(f"{path} has no line that names all of its {len(used)} columns. Add a header.")
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    numeric = sum(bool(_NUMBER.fullmatch(cell)) for cell in body[-1])
    if numbers and len(numbers) >= numeric and numbers != list(map(str, range(len(numbers)))):
        raise ValueError(
            f"Line {line} of {path} should be its header, but holds values such as {numbers[0]!r}. "
            "Add a header that names every column."
        )
    if repeated := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise ValueError(
            f"The header on line {line} of {path} has several columns called {repeated[0]!r}. Rename them."
        )
    return line, names
