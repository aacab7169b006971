"""How a CSV file is laid out: its delimiter, and the line that holds its header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from scalerfm._tables.levels import same_looking
from scalerfm._tables.spellings import MISSING_MARKS
from scalerfm._tables.units import is_known

_DELIMITERS = "\t;|,"  # a comma is the likeliest to be something else
# The sample is of so many lines, or fewer if they are long. All three are arbitrary.
_MOST_LINES = 500
_LEAST_LINES = 20
_MOST_CHARACTERS = 1 << 18
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\s*')


class _Row(NamedTuple):
    line: int  # on which it ends, from 1
    cells: list[str]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]  # "" where the header's cell is empty
    header_line: int  # from 1: the last line before the data
    sample: list[list[str]]  # the first records

    @classmethod
    def detect(cls, path: str, top: list[str]) -> Self:
        """From the file's `first_lines`."""
        lines = [same_looking(line.removeprefix("\ufeff")) for line in top]
        delimiters = _DELIMITERS
        if lines and (hint := _EXCELS_HINT.fullmatch(lines[0])):
            delimiters = hint[1]
            lines[0] = "\n"
        splits = {each: _rows(path, lines, each) for each in delimiters}
        delimiter = max(splits, key=lambda each: _regularity(splits[each]))
        if not (rows := splits[delimiter]):
            raise ValueError(f"{path} has no rows. Give a file with a header and data.")
        line, names = _header(path, rows)
        if any("\0" in name for name in names):
            raise UnicodeError("The header holds NUL, as UTF-16 does when it is read as UTF-8.")
        body = [row for row in rows if row.line > line and len(row.cells) == len(names)]
        below_header = len(body) > 1 and body[0].line == line + 1
        if below_header and _holds_units(body[0].cells, body[1:]):
            line = body.pop(0).line
        return cls(delimiter, names, line, [row.cells for row in body])


def first_lines(text: Iterable[str]) -> list[str]:
    lines = []
    characters = 0
    for line in text:
        lines.append(line)
        characters += len(line)
        if len(lines) >= (_LEAST_LINES if characters > _MOST_CHARACTERS else _MOST_LINES):
            break
    return lines


def _rows(path: str, lines: list[str], delimiter: str) -> list[_Row]:
    """Those that have any content."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [_Row(reader.line_num, list(map(str.strip, cells))) for cells in reader]
    except csv.Error as error:
        raise ValueError(
            f"{path} cannot be read as CSV near line {reader.line_num}: {error}. Check its quotes."
        ) from error
    return [row for row in rows if any(row.cells)]


def _width(rows: list[_Row]) -> int:
    """The commonest number of cells. Titles are narrow, so a tie goes to the wider."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width] * width, width), default=0)


def _regularity(rows: list[_Row]) -> int:
    width = _width(rows)
    return sum(len(row.cells) == width for row in rows) if width > 1 else 0


def _header(path: str, rows: list[_Row]) -> _Row:
    """The first row that names every column with data. The first may be an unnamed index."""
    width = _width(rows)
    body = [row.cells for row in rows if len(row.cells) == width]
    used = [place for place in range(width) if any(cells[place] for cells in body)]
    needed = used[1:] if len(used) > 2 else used
    for line, cells in rows:
        names = [*cells, *[""] * width][:width]
        if not any(cells[width:]) and all(names[place] for place in needed):
            _check_names(path, line, names, body[-1])
            return _Row(line, names)
    raise ValueError(f"{path} has no line that names all of its {len(used)} columns. Add a header.")


def _holds_units(cells: list[str], below: list[_Row]) -> bool:
    """Whether a row has nothing but units, such as kg or [m/s], above columns of numbers."""
    units = {place: cell.strip("[]()") for place, cell in enumerate(cells) if cell.strip("-")}

    def is_above_numbers(place: int) -> bool:
        return any(_NUMBER.fullmatch(row.cells[place]) for row in below)

    if any(re.search(r"(?<![a-z])\d", unit) for unit in units.values()):  # m2 is a unit, and $2 not
        return False
    return any(map(_is_unit, units.values())) and all(map(is_above_numbers, units))


def _is_unit(cell: str) -> bool:
    """Not n/a or #DIV/0!, though they have a slash."""
    return is_known(cell) and cell.lower() not in MISSING_MARKS and not cell.startswith("#")


def _check_names(path: str, line: int, names: list[str], record: list[str]) -> None:
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    as_numeric_as_data = len(numbers) >= sum(bool(_NUMBER.fullmatch(cell)) for cell in record)
    positions = numbers == list(map(str, range(len(numbers))))  # as pandas names an array's columns
    if as_numeric_as_data and not positions:
        raise ValueError(
            f"Line {line} of {path} should be its header, but holds values such as {numbers[0]!r}. "
            "Add a header that names every column."
        )
    if repeated := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise ValueError(
            f"The header on line {line} of {path} has several columns called {repeated[0]!r}. Rename them."
        )
