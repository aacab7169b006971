"""Choosing, for each column of text, the one spelling that fits all of its values.

A column that two spellings fit differently, or that one nearly fits, is an error when it is used: never a guess.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from scalerfm._tables.spellings import COMMA, LOOKS_MEASURED, POINT, READINGS, present

_CODE = r"^0\d\d+$|^\d{19,}$"  # as a number, it would lose digits


@dataclass
class Evidence:
    """What the values of one column have shown so far."""

    fitting: list[str] = field(default_factory=lambda: list(READINGS))
    values: int = 0
    measured: int = 0
    misfit: str = ""  # where the last reading failed
    conflicts: dict[tuple[str, str], str] = field(default_factory=dict)  # a value that two readings differ on
    codes: bool = False

    def add(self, text: pa.Array, where: str, first_row: int) -> None:
        text = present(text)
        self.values += len(text) - text.null_count
        self.measured += pc.match_substring_regex(text, LOOKS_MEASURED).true_count
        self.codes |= pc.match_substring_regex(text, _CODE).true_count > 0
        read, furthest = {}, -1
        for name in self.fitting:
            # Most readings fail on the first few values.
            for part in text[:100], text:
                values = READINGS[name](part)
                if failed := values.null_count > part.null_count:
                    furthest = max(furthest, pc.index(pc.and_(part.is_valid(), values.is_null()), True).as_py())
                    break
            if not failed:
                read[name] = values
        if furthest >= 0 and not read:
            self.misfit = f"{text[furthest].as_py()!r} in data row {first_row + furthest + 1:,} of {where}"
        self.fitting = list(read)
        for pair in (POINT, COMMA), ("day first", "month first"), ("day first, zoned", "month first, zoned"):
            if pair in self.conflicts or not all(name in read for name in pair):
                continue
            if (place := pc.index(pc.not_equal(*(read[name] for name in pair)), True).as_py()) >= 0:
                self.conflicts[pair] = f"{text[place].as_py()!r} in data row {first_row + place + 1:,} of {where}"


@dataclass(frozen=True)
class Spellings:
    readings: dict[str, str]  # a column that is not here is text
    faults: dict[str, str]

    @classmethod
    def of(cls, columns: dict[str, Evidence], semicolons: bool) -> Self:
        """A decimal mark that one column proves holds for the others. Without semicolons, a point needs no proof."""
        proved = {each.fitting[0] for each in columns.values() if each.fitting in ([POINT], [COMMA])}
        readings, faults = {}, {}
        for name, column in columns.items():
            doubt = next((pair for pair in column.conflicts if set(pair) <= set(column.fitting)), None)
            if doubt == (POINT, COMMA) and len(proved) == 1:
                readings[name] = next(iter(proved))
            elif doubt == (POINT, COMMA) and not (semicolons or proved or "," in column.conflicts[doubt].split()[0]):
                readings[name] = POINT
            elif doubt is not None:
                fix = (
                    "numbers without thousands separators, and with other than three decimals"
                    if POINT in doubt
                    else "dates as 2024-12-31"
                )
                faults[name] = (
                    f"is ambiguous: {column.conflicts[doubt]} reads one way with the {doubt[0]} "
                    f"and another with the {doubt[1]}. Write {fix}."
                )
            elif column.fitting and not (column.codes and POINT in column.fitting):
                readings[name] = column.fitting[0] if column.values else "empty"
            elif not column.fitting and column.measured >= column.values / 2:
                faults[name] = (
                    f"looks like numbers or dates, but has {column.misfit}. Write its values plainly and in one way, "
                    "or name it in `categorical_features`."
                )
        return cls(readings, faults)

    def as_labels(self, names: Collection[str]) -> Self:
        """Labels stay as they are written, except that 7.0 is 7 and TRUE is True, as in any other table."""
        return self.as_text([name for name in names if self.readings.get(name) not in (POINT, "boolean")])

    def as_text(self, names: Collection[str]) -> Self:
        readings, faults = ({k: v for k, v in each.items() if k not in names} for each in (self.readings, self.faults))
        return replace(self, readings=readings, faults=faults)

    def check(self, names: Collection[str]) -> None:
        for name in filter(self.faults.__contains__, names):
            raise ValueError(f"Column {name!r} {self.faults[name]}")

    def read(self, table: pa.Table) -> pa.Table:
        def column(name: str) -> Any:
            if (reading := self.readings.get(name)) is None:
                return table[name]
            return (
                pa.nulls(len(table)) if reading == "empty" else READINGS[reading](present(table[name].combine_chunks()))
            )

        return pa.table(list(map(column, table.column_names)), table.column_names)
