"""Choosing, for a column of text, the one spelling that fits all of its values.

A column that two spellings fit differently, or that one nearly fits, is in doubt. A doubt is
settled by the rest of the file or by the fit, or else it is reported: it is never a guess.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from scalerfm._tables.spellings import (
    COMMA,
    GROUPED,
    LOOKS_MEASURED,
    POINT,
    SPELLINGS,
    ZONED,
    Kind,
    present,
)
from scalerfm._tables.units import has_decimal_point, has_unit, is_known, is_unit, split_units

FEW_LEVELS = 16  # so many are one-hot coded, which loses nothing if they were numbers after all
_FEW_UNITS = 4  # more words than these after numbers are names, as of streets; arbitrary

_CODE = r"^0\d\d+$|^\d{19,}$"  # as a number, it would lose digits
_PADDED = r"^-?0\d|\.\d*[1-9]0+$"  # 07 and 1.10 may be other labels than 7 and 1.1
_DATE = r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:$|[ T,])"
_ENDS_IN_ZONE = r"(?i):\d\d[\d.,]* ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)$"
_MARKS = (POINT + GROUPED, COMMA + GROUPED)
# The spellings that can both fit a value, and give it different meanings.
_RIVALS = (_MARKS, ("day first", "month first"), ("day first" + ZONED, "month first" + ZONED))


class Example(NamedTuple):
    row: int
    value: str


@dataclass
class Evidence:
    """What the values of one column have shown so far."""

    fitting: list[str] = field(default_factory=lambda: list(SPELLINGS))
    misfits: dict[str, Example] = field(default_factory=dict)  # the first, for each other spelling
    conflicts: dict[tuple[str, str], Example] = field(default_factory=dict)  # for rival spellings
    levels: set[str] = field(default_factory=set)  # complete if there are FEW_LEVELS or fewer
    values: int = 0
    marked_missing: int = 0
    measured: int = 0  # the values that look like a number or a time
    zoned: set[bool] = field(default_factory=set)  # whether each date has a zone
    codes: bool = False
    padded: bool = False

    def add(self, column: pa.Array, first_row: int = 0) -> None:
        encoded = present(column).dictionary_encode()
        distinct = encoded.dictionary  # in order of first appearance
        self.marked_missing += encoded.null_count - column.null_count
        if len(distinct) == 0:
            return

        def example(place: int) -> Example:
            row = pc.index(encoded.indices, place).as_py()
            return Example(first_row + row, distinct[place].as_py())

        self.values += len(encoded) - encoded.null_count
        if len(self.levels) <= FEW_LEVELS:
            self.levels.update(distinct[: FEW_LEVELS + 1].to_pylist())
        measured = pc.match_substring_regex(distinct, LOOKS_MEASURED)
        self.measured += measured.take(encoded.indices).true_count
        could_be_dates = bool(self.options(Kind.INSTANT))
        self._rule_out(distinct, example)
        if could_be_dates and (self.options(Kind.INSTANT) or not self.fitting):
            dates = distinct.filter(pc.match_substring_regex(distinct, _DATE))
            self.zoned.update(pc.match_substring_regex(dates, _ENDS_IN_ZONE).unique().to_pylist())
        if self.fitting:
            self.codes |= pc.match_substring_regex(distinct, _CODE).true_count > 0
            self.padded |= pc.match_substring_regex(distinct, _PADDED).true_count > 0
        for rivals in _RIVALS:
            if rivals not in self.conflicts and set(rivals) <= set(self.fitting):
                one, other = (SPELLINGS[name].read(distinct) for name in rivals)
                if (place := pc.index(pc.not_equal(one, other), True).as_py()) >= 0:
                    self.conflicts[rivals] = example(place)

    def _rule_out(self, distinct: pa.Array, example: Callable[[int], Example]) -> None:
        first = example(0)
        for name in self.fitting:
            if not SPELLINGS[name].could_fit(first.value):
                self.misfits[name] = first
            elif (place := pc.index(SPELLINGS[name].fits(distinct), False).as_py()) >= 0:
                self.misfits[name] = example(place)
        self.fitting = [name for name in self.fitting if name not in self.misfits]

    @property
    def mostly_measured(self) -> bool:
        return self.measured >= self.values / 2

    @property
    def undecided(self) -> bool:
        """Whether further values could still make it anything but labels."""
        return bool(self.fitting) or self.mostly_measured

    @property
    def may_have_units(self) -> bool:
        seen = [*self.levels, *{example.value for example in self.misfits.values()}]
        return any(map(has_unit, seen))

    @property
    def mixes_zones(self) -> bool:
        """Whether some of its times have a zone and others have none."""
        return len(self.zoned) == 2

    def options(self, kind: Kind) -> list[str]:
        """The spellings of that kind which fit every value."""
        return [name for name in self.fitting if _is_of(kind, name)]

    def misfit(self, kind: Kind) -> Example:
        """The value at which the last spelling of that kind failed."""
        return max(example for name, example in self.misfits.items() if _is_of(kind, name))

    def conflict(self, kind: Kind) -> tuple[tuple[str, str], Example] | None:
        """Two spellings that both fit, and a value on which they differ."""
        options = set(self.options(kind))
        return next((each for each in self.conflicts.items() if set(each[0]) <= options), None)


@dataclass
class Measures:
    """What the values of one column have shown so far, taken as numbers with units."""

    numbers: Evidence = field(default_factory=Evidence)
    units: dict[str, Example] = field(default_factory=dict)  # the first of each; "" is for none

    def add(self, column: pa.Array, first_row: int = 0) -> None:
        encoded = present(column).dictionary_encode()
        numbers, units = (part.take(encoded.indices) for part in split_units(encoded.dictionary))
        self.numbers.add(numbers, first_row)
        for unit in units.drop_null().unique()[: FEW_LEVELS + 1].to_pylist():
            row = pc.index(units, unit).as_py()
            self.units.setdefault(unit, Example(first_row + row, encoded[row].as_py()))

    @property
    def undecided(self) -> bool:
        return self.numbers.undecided and len(self.units) <= FEW_LEVELS

    @property
    def are_measures(self) -> bool:
        """Whether these are numbers with units, and not labels that start with a digit."""
        units = [unit for unit in self.units if unit]
        if not units or not self.numbers.mostly_measured or self.numbers.codes:
            return False
        many_values = len(self.numbers.levels) > FEW_LEVELS
        if not (many_values or self.numbers.fitting):  # as with 1 year, 2 years and 10+ years
            return False
        if sum(map(is_known, units)) > len(units) / 2:
            return True
        if len(self.units) == 1:
            return is_unit(units[0], many_values)
        # In 1 low, 2 medium and 3 high, each word has its one number.
        few_units = len(units) <= _FEW_UNITS and len(units) < len(self.numbers.levels)
        return few_units and all(is_unit(unit, many_values) for unit in units)


class Dialect(NamedTuple):
    """What the other columns of a CSV file tell."""

    marks: Collection[str] = ()  # POINT or COMMA, if a column fits only that
    semicolons: bool = False


def settle(
    evidence: Evidence,
    kind: Kind,
    remembered: str | None,
    dialect: Callable[[], Dialect],
    unit: str = "",
) -> str | None:
    """The spelling of a column that has `options`, or None if it stays ambiguous.

    In order of authority: the column's own values, a decimal mark that another column proves, the
    spelling that is ``remembered`` from the fit, and the rule that without semicolons a point
    needs no proof, or what is usual with the ``unit``.
    """
    options = evidence.options(kind)
    if (conflict := evidence.conflict(kind)) is None:
        return options[0]
    rivals, example = conflict
    if rivals != _MARKS:
        return remembered if remembered in options else None

    marks, semicolons = dialect()
    if len(marks) == 1:
        return next(name for name in options if name.removesuffix(GROUPED) in marks)
    if remembered in options:
        return remembered
    if marks or semicolons or not has_decimal_point(unit, example.value):
        return None
    return next(name for name in options if name.startswith(POINT))


def are_rivals(one: str | None, other: str | None) -> bool:
    """Whether they are day first and month first."""
    return any({one, other} == set(rivals) for rivals in _RIVALS[1:])


def ambiguity(evidence: Evidence, kind: Kind, locate: Callable[[int], str]) -> str:
    """Why `settle` gave None, to follow the column's name."""
    conflict = evidence.conflict(kind)
    assert conflict is not None
    rivals, example = conflict
    one, other = (name.removesuffix(GROUPED) for name in rivals)
    remedy = "dates as 2024-12-31"
    if rivals == _MARKS:
        remedy = "numbers without thousands separators, and with other than three decimals"
    return (
        f"is ambiguous: {example.value!r} in {locate(example.row)} reads one way with the {one} "
        f"and another with the {other}. Write {remedy}."
    )


def _is_of(kind: Kind, name: str) -> bool:
    return kind not in (Kind.NUMBER, Kind.INSTANT) or SPELLINGS[name].kind is kind
