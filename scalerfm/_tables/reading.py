"""How each column of text is read: decided by all of its values, and by what the fit decided."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from scalerfm._tables.inference import (
    FEW_LEVELS,
    Evidence,
    Example,
    Measures,
    ambiguity,
    are_rivals,
    settle,
)
from scalerfm._tables.serials import (
    SERIAL_DAYS,
    Serials,
    as_dates,
    may_name_a_date,
    names_a_date,
)
from scalerfm._tables.spellings import (
    BOOLEAN,
    DECIMALS,
    DOTTED_TIME,
    DURATION,
    INTEGER,
    POINT,
    SPELLINGS,
    Kind,
    present,
)
from scalerfm._tables.stored import StoredTable
from scalerfm._tables.units import split_units
from scalerfm._tables.values import Column, decoded, is_duration, is_instant, is_number, is_text
from scalerfm_solvers._machine import warn
from scalerfm_solvers._shards import IN_MEMORY

# In place of the name of a spelling:
_NULLS = "nulls"  # text without a value
_CODES = "codes"  # a pandas category, which Parquet has stored as plain numbers
_TYPED_NUMBER = "number"  # numbers that are stored as such

_MEASURABLE = (None, Kind.ANY, Kind.NUMBER, Kind.ORDERED)
_DURATIONS = (DURATION, DOTTED_TIME)
_LEAST_REPEATS = 10  # of each level on average, for a few numbers and words to be labels; arbitrary

Surveyed = TypeVar("Surveyed", Evidence, Measures)


class Reading(NamedTuple):
    """How a column is read. A model keeps it as text, such as "decimal point in bhp"."""

    spelling: str
    unit: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        spelling, _, unit = text.partition(" in ")
        return cls(spelling, unit)

    def __str__(self) -> str:
        return f"{self.spelling} in {self.unit}" if self.unit else self.spelling

    def read(self, column: pa.ChunkedArray) -> Column:
        if self.spelling == _NULLS:
            return pa.nulls(len(column))
        if self.spelling == _CODES:
            return pc.dictionary_encode(column)
        if self.unit == SERIAL_DAYS:
            return as_dates(Reading(self.spelling).read(column))
        if self.spelling == _TYPED_NUMBER:
            return column
        encoded = _text(column).dictionary_encode()  # dates and partition keys repeat
        distinct = present(encoded.dictionary)
        if self.unit:
            distinct = split_units(distinct).numbers
        return SPELLINGS[self.spelling].read(distinct).take(encoded.indices)


@dataclass(frozen=True)
class Readings:
    """Decides how to read one table's columns. Each is surveyed once, and only if it is used."""

    table: StoredTable
    _evidence: dict[str, Evidence] = field(default_factory=dict)
    _measures: dict[str, Measures] = field(default_factory=dict)
    _decided: dict[tuple[str, Kind | None], Reading | None] = field(default_factory=dict)

    def decide(
        self,
        kinds: Mapping[str, Kind | None],
        remembered: Mapping[str, str],
    ) -> dict[str, Reading]:
        """The reading of each column that needs one. With no kind, only untyped text is read."""
        new = {name: kind for name, kind in kinds.items() if (name, kind) not in self._decided}
        text = [name for name in new if self._needs_evidence(name, new[name], remembered)]
        self._survey(text, Evidence, self._evidence)
        measurable = [name for name in text if new[name] in _MEASURABLE]
        with_units = [name for name in measurable if self._evidence[name].may_have_units]
        self._survey(with_units, Measures, self._measures)

        for name, kind in new.items():
            fitted = Reading.parse(remembered[name]) if name in remembered else None
            if name in text:
                reading = self._of_text(name, kind or Kind.ANY, fitted)
            else:
                reading = Reading(_CODES) if kind is Kind.ANY and self._is_coded(name) else None
            if kind is Kind.NUMBER and fitted and self.table.named:
                self._check_durations(name, reading, fitted.spelling)
            self._decided[name, kind] = self._as_serials(name, kind, reading, fitted) or reading
        readings = {name: self._decided[name, kind] for name, kind in kinds.items()}
        return {name: reading for name, reading in readings.items() if reading is not None}

    def to_remember(self, kinds: Mapping[str, Kind | None]) -> dict[str, str]:
        """What a model keeps of these columns, for `decide` to use on later data."""
        readings = self.decide(kinds, {})
        spellings = {}
        for name in kinds:
            reading = readings.get(name)
            if reading and reading.unit:
                spellings[name] = str(reading)
            elif reading and (spelling := reading.spelling) in SPELLINGS:
                # Dates such as 01/01/2024 fit both orders alike, so they prove neither.
                if not any(are_rivals(spelling, other) for other in self._evidence[name].fitting):
                    spellings[name] = spelling
            elif is_duration(stored := self.table.type_of(name)):
                spellings[name] = DURATION
            elif is_number(stored) and not pa.types.is_null(stored):
                spellings[name] = _TYPED_NUMBER
        return spellings

    def _is_coded(self, name: str) -> bool:
        stored = self.table.type_of(name)
        return name in self.table.categorical and (is_number(stored) or is_instant(stored))

    def _needs_evidence(self, name: str, kind: Kind | None, remembered: Collection[str]) -> bool:
        if kind is Kind.TEXT:
            return False
        if name in self.table.untyped:
            return True
        if kind in (None, Kind.COPIED) or (kind is Kind.LABEL and name not in remembered):
            return False
        return is_text(self.table.type_of(name))

    def _survey(
        self, names: list[str], start_one: Callable[[], Surveyed], known: dict[str, Surveyed]
    ) -> None:
        """One pass at most. It ends with the first block unless some column might not be labels."""
        found = {name: start_one() for name in names if name not in known}
        for name in found.keys() & self.table.keys.keys():
            found[name].add(self.table.keys[name])
        if in_rows := [name for name in found if name not in self.table.keys]:
            for start, block in self.table.blocks(in_rows, IN_MEMORY):
                for name in in_rows:
                    found[name].add(_text(block[name]), start)
                in_rows = [name for name in in_rows if found[name].undecided]
                if not in_rows:
                    break
        known.update(found)

    def _of_text(self, name: str, kind: Kind, fitted: Reading | None) -> Reading | None:
        if kind in _MEASURABLE and self._has_units(name, kind, fitted):
            return self._of_measures(name, kind, fitted)
        if fitted and fitted.unit == SERIAL_DAYS and self._evidence[name].options(Kind.ANY):
            kind = Kind.INSTANT if self._evidence[name].options(Kind.INSTANT) else Kind.NUMBER
        spelling = self._spelling(name, kind, fitted.spelling if fitted else None)
        return None if spelling is None else Reading(spelling)

    def _has_units(self, name: str, kind: Kind, fitted: Reading | None) -> bool:
        if name not in self._measures:
            return False
        if fitted and fitted.unit:
            return True
        # "2 days" is a duration.
        return not self._evidence[name].options(kind) and self._measures[name].are_measures

    def _of_measures(self, name: str, kind: Kind, fitted: Reading | None) -> Reading | None:
        """All must have one unit: the fit's, if there was one, in which bare numbers are too."""
        measures = self._measures[name]
        numbers = measures.numbers
        unit = fitted.unit if fitted else next(filter(None, measures.units))
        allowed = (unit, "") if fitted else (unit,)
        strangers = [example for each, example in measures.units.items() if each not in allowed]
        if kind is Kind.ANY and name in self.table.categorical:
            self._notice_category(name)
            return None

        if not set(numbers.fitting) & set(DECIMALS):
            example = self._example(name, max(numbers.misfits[each] for each in DECIMALS))
            doubt = f"looks like numbers in {unit!r}, but has {example}. Repair that value."
        elif strangers and fitted:
            then = f"numbers in {unit!r}" if unit else "numbers without a unit"
            doubt = (
                f"held {then} in training, but has {self._example(name, strangers[0])}. Convert it."
            )
        elif strangers:
            one, other = (
                self._example(name, each) for each in (measures.units[unit], strangers[0])
            )
            doubt = f"mixes units: it has {one}, and {other}. Convert its values to one unit."
        elif spelling := settle(
            numbers, Kind.NUMBER, fitted.spelling if fitted else None, self.table.dialect, unit
        ):
            return Reading(spelling, unit)
        else:
            doubt = ambiguity(numbers, Kind.NUMBER, lambda row: self._place(name, row))
        self._refuse_or_take_as_labels(name, kind, doubt)
        return None

    def _as_serials(
        self, name: str, kind: Kind | None, reading: Reading | None, fitted: Reading | None
    ) -> Reading | None:
        """The reading of numbers that are a spreadsheet's dates. In doubt, they stay numbers."""
        was_serial = fitted is not None and fitted.unit == SERIAL_DAYS
        may_be_serial = kind in (Kind.ANY, Kind.ORDERED) and not fitted and may_name_a_date(name)
        if not (was_serial or may_be_serial):
            return None
        if reading is None:
            stored = self.table.type_of(name)
            if not (pa.types.is_integer(stored) or pa.types.is_floating(stored)):
                return None
            reading = Reading(_TYPED_NUMBER)
        elif reading.unit or reading.spelling not in DECIMALS:
            return None
        if was_serial:
            return reading._replace(unit=SERIAL_DAYS)

        blocks = self.table.blocks([name], IN_MEMORY)
        serials = Serials.among(reading.read(block[name]) for _, block in blocks)
        # As `order_by` they stay numbers, since `horizon` is given in their unit.
        if serials.certain and kind is Kind.ANY and names_a_date(name):
            return reading._replace(unit=SERIAL_DAYS)
        if serials.likely:
            warn(
                f"Column {name!r} may hold a spreadsheet's serial dates, but was read as numbers, "
                "which have no weekdays or seasons. If they are dates, write them as 2024-12-31."
            )
        return None

    def _spelling(self, name: str, kind: Kind, remembered: str | None) -> str | None:
        evidence = self._evidence[name]
        if kind is Kind.LABEL:
            return self._of_labels(name, remembered)
        if kind is Kind.COPIED:
            plain = evidence.values and not evidence.codes and evidence.fitting
            return settle(evidence, kind, None, self.table.dialect) if plain else None
        if kind is Kind.ANY and name not in self.table.untyped:
            return self._of_typed_feature(name)
        if not evidence.values:
            return _NULLS
        if not evidence.options(kind):
            self._refuse_near_miss(name, kind)
            return None
        if kind is Kind.ANY and evidence.codes:
            return None

        spelling = settle(evidence, kind, remembered, self.table.dialect)
        if spelling is None:
            raise ValueError(f"Column {name!r} {self._doubt(name, kind)}")
        if are_rivals(spelling, remembered) and remembered not in evidence.fitting:
            example = self._example(name, evidence.misfits[str(remembered)])
            warn(
                f"Column {name!r} had the {remembered} in training, but has {example}, "
                f"so all of it was read with the {spelling}."
            )
        return spelling

    def _of_labels(self, name: str, remembered: str | None) -> str | None:
        """Labels are read only where no two can merge that should not."""
        evidence = self._evidence[name]
        if not evidence.values:
            return None
        if remembered in evidence.fitting and remembered not in (INTEGER, POINT):
            return remembered
        first = next(iter(evidence.fitting), None)
        if first == BOOLEAN or (first == POINT and not evidence.padded and not evidence.codes):
            return first
        return None

    def _of_typed_feature(self, name: str) -> str | None:
        """As in a CSV file, unless the type says labels. A doubt is only a warning."""
        evidence = self._evidence[name]
        many = len(evidence.levels) > FEW_LEVELS
        if evidence.mixes_zones:
            raise ValueError(f"Column {name!r} {self._doubt(name, Kind.ANY)}")
        # Any reader would have made numbers of plain whole numbers, so as text they are codes.
        whole = INTEGER in evidence.fitting and not evidence.marked_missing
        if not evidence.values or evidence.codes or whole:
            return None
        if not evidence.fitting:
            if evidence.mostly_measured and many:
                self._warn_of_labels(name, self._doubt(name, Kind.ANY))
            return None
        if name in self.table.categorical:
            if INTEGER not in evidence.fitting:
                self._notice_category(name)
            return None
        spelling = settle(evidence, Kind.ANY, None, self.table.dialect)
        if spelling is None:
            self._warn_of_labels(name, self._doubt(name, Kind.ANY))
        return spelling

    def _refuse_near_miss(self, name: str, kind: Kind) -> None:
        """Anything else stays text, and is refused by whatever needs numbers of it."""
        evidence = self._evidence[name]
        if not (evidence.mostly_measured or evidence.mixes_zones):
            return
        if evidence.mixes_zones:
            raise ValueError(f"Column {name!r} {self._doubt(name, kind)}")
        self._refuse_or_take_as_labels(name, kind, self._doubt(name, kind))

    def _refuse_or_take_as_labels(self, name: str, kind: Kind, doubt: str) -> None:
        """A feature may be labels if its type is text, or if it has a few levels that often repeat."""
        if kind is not Kind.ANY:
            raise ValueError(f"Column {name!r} {doubt}")
        evidence = self._evidence[name]
        repeated = len(evidence.levels) <= min(FEW_LEVELS, evidence.values / _LEAST_REPEATS)
        if name in self.table.untyped and not (repeated or name in self.table.keys):
            raise ValueError(
                f"Column {name!r} {doubt} If it holds labels, name it in `categorical_features`."
            )
        self._warn_of_labels(name, doubt)

    def _notice_category(self, name: str) -> None:
        if len(self._evidence[name].levels) > FEW_LEVELS:
            doubt = "holds numbers or dates, but its type is a category. Convert it."
            self._warn_of_labels(name, doubt)

    def _warn_of_labels(self, name: str, doubt: str) -> None:
        warn(
            f"Column {name!r} {doubt} It was taken as labels: if that is right, name it in `categorical_features`."
        )

    def _doubt(self, name: str, kind: Kind) -> str:
        evidence = self._evidence[name]
        if evidence.options(kind):
            return ambiguity(evidence, kind, lambda row: self._place(name, row))
        example = self._example(name, evidence.misfit(kind))
        if evidence.mixes_zones:
            return f"mixes times with and without a time zone, as at {example}. Give all of them one, or none."
        opening = "looks like numbers or dates" if kind is Kind.ANY else f"should hold {kind.value}"
        return f"{opening}, but has {example}. Write its values plainly and in one way."

    def _example(self, name: str, example: Example) -> str:
        return f"{example.value!r} in {self._place(name, example.row)}"

    def _place(self, name: str, row: int) -> str:
        return "the name of a folder" if name in self.table.keys else self.table.locate(row)

    def _check_durations(self, name: str, reading: Reading | None, remembered: str) -> None:
        """A bare number does not say whether it counts seconds or days."""
        stored = self.table.type_of(name)
        spelling = reading.spelling if reading else None
        if spelling not in SPELLINGS and (pa.types.is_null(stored) or not is_number(stored)):
            return
        were_durations = remembered in _DURATIONS
        if (spelling in _DURATIONS or is_duration(stored)) != were_durations:
            then, now = ("durations", "numbers") if were_durations else ("numbers", "durations")
            raise TypeError(
                f"Column {name!r} holds {now}, but in training it held {then}. Convert it to {then}."
            )


def _text(column: pa.ChunkedArray) -> pa.Array:
    return decoded(column).combine_chunks()
