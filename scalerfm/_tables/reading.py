"""How each column of text is read: decided by all of its values, and by what the fit decided."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from scalerfm._tables.inference import FEW_LEVELS, Evidence, ambiguity, are_rivals, settle
from scalerfm._tables.spellings import BOOLEAN, DURATION, INTEGER, POINT, SPELLINGS, Kind, present
from scalerfm._tables.stored import StoredTable
from scalerfm._tables.values import Column, decoded, is_duration, is_instant, is_number, is_text
from scalerfm_solvers._machine import warn
from scalerfm_solvers._shards import IN_MEMORY

# A column's reading is the name of a spelling, None to leave it as it is, or one of these.
_NULLS = "nulls"  # text without a value
_CODES = "codes"  # a pandas category, which Parquet has stored as plain numbers

# A model remembers a spelling, or one of these where the fit saw none.
_TYPED_NUMBER = "number"

_LEAST_REPEATS = 10  # of each level on average, for a few numbers and words to be labels; arbitrary


@dataclass(frozen=True)
class Readings:
    """Decides how to read one table's columns. Each is surveyed once, and only if it is used."""

    table: StoredTable
    _evidence: dict[str, Evidence] = field(default_factory=dict)
    _decided: dict[tuple[str, Kind | None], str | None] = field(default_factory=dict)

    def decide(
        self,
        kinds: Mapping[str, Kind | None],
        remembered: Mapping[str, str],
    ) -> dict[str, str]:
        """The reading of each column that needs one. With no kind, only untyped text is read."""
        new = {name: kind for name, kind in kinds.items() if (name, kind) not in self._decided}
        surveyed = [name for name in new if self._needs_evidence(name, new[name], remembered)]
        self._survey([name for name in surveyed if name not in self._evidence])
        for name, kind in new.items():
            if name in surveyed:
                reading = self._of_text(name, kind or Kind.ANY, remembered.get(name))
            else:
                reading = _CODES if kind is Kind.ANY and self._is_coded(name) else None
            if kind is Kind.NUMBER and name in remembered and self.table.named:
                self._check_units(name, reading, remembered[name])
            self._decided[name, kind] = reading
        readings = {name: self._decided[name, kind] for name, kind in kinds.items()}
        return {name: reading for name, reading in readings.items() if reading is not None}

    def to_remember(self, kinds: Mapping[str, Kind | None]) -> dict[str, str]:
        """What a model keeps of these columns, for `decide` to use on later data."""
        readings = self.decide(kinds, {})
        spellings = {}
        for name in kinds:
            reading = readings.get(name)
            if reading in SPELLINGS:
                # Dates such as 01/01/2024 fit both orders alike, so they prove neither.
                if not any(are_rivals(reading, other) for other in self._evidence[name].fitting):
                    spellings[name] = reading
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

    def _survey(self, names: list[str]) -> None:
        """One pass at most. It ends with the first block unless some column might not be labels."""
        found = {name: Evidence() for name in names}
        for name in found.keys() & self.table.keys.keys():
            found[name].add(self.table.keys[name])
        if in_rows := [name for name in names if name not in self.table.keys]:
            for start, block in self.table.blocks(in_rows, IN_MEMORY):
                for name in in_rows:
                    found[name].add(_text(block[name]), start)
                in_rows = [name for name in in_rows if _undecided(found[name])]
                if not in_rows:
                    break
        self._evidence.update(found)

    def _of_text(self, name: str, kind: Kind, remembered: str | None) -> str | None:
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
            misfit = evidence.misfits[str(remembered)]
            warn(
                f"Column {name!r} had the {remembered} in training, but has {misfit.value!r} in "
                f"{self._place(name, misfit.row)}, so all of it was read with the {spelling}."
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
            if many and INTEGER not in evidence.fitting:
                self._warn_of_labels(
                    name, "holds numbers or dates, but its type is a category. Convert it."
                )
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
        doubt = self._doubt(name, kind)
        if kind is not Kind.ANY or evidence.mixes_zones:
            raise ValueError(f"Column {name!r} {doubt}")
        n_levels = len(evidence.levels)
        repeated = n_levels <= min(FEW_LEVELS, evidence.values / _LEAST_REPEATS)
        if not (repeated or name in self.table.keys):
            raise ValueError(
                f"Column {name!r} {doubt} If it holds labels, name it in `categorical_features`."
            )
        self._warn_of_labels(name, doubt)

    def _warn_of_labels(self, name: str, doubt: str) -> None:
        warn(
            f"Column {name!r} {doubt} It was taken as labels: if that is right, name it in `categorical_features`."
        )

    def _doubt(self, name: str, kind: Kind) -> str:
        evidence = self._evidence[name]
        if evidence.options(kind):
            return ambiguity(evidence, kind, lambda row: self._place(name, row))
        misfit = evidence.misfit(kind)
        example = f"{misfit.value!r} in {self._place(name, misfit.row)}"
        if evidence.mixes_zones:
            return f"mixes times with and without a time zone, as at {example}. Give all of them one, or none."
        opening = "looks like numbers or dates" if kind is Kind.ANY else f"should hold {kind.value}"
        return f"{opening}, but has {example}. Write its values plainly and in one way."

    def _place(self, name: str, row: int) -> str:
        return "the name of a folder" if name in self.table.keys else self.table.locate(row)

    def _check_units(self, name: str, reading: str | None, remembered: str) -> None:
        """A bare number does not say whether it counts seconds or days."""
        stored = self.table.type_of(name)
        if reading not in SPELLINGS and (pa.types.is_null(stored) or not is_number(stored)):
            return
        if (reading == DURATION or is_duration(stored)) != (remembered == DURATION):
            then = "durations" if remembered == DURATION else "numbers"
            now = "numbers" if remembered == DURATION else "durations"
            raise TypeError(
                f"Column {name!r} holds {now}, but in training it held {then}. Convert it to {then}."
            )


def read_column(column: pa.ChunkedArray, reading: str) -> Column:
    if reading == _NULLS:
        return pa.nulls(len(column))
    if reading == _CODES:
        return pc.dictionary_encode(column)
    encoded = _text(column).dictionary_encode()  # dates and partition keys repeat
    return SPELLINGS[reading].read(present(encoded.dictionary)).take(encoded.indices)


def _text(column: pa.ChunkedArray) -> pa.Array:
    return decoded(column).combine_chunks()


def _undecided(evidence: Evidence) -> bool:
    return bool(evidence.fitting) or evidence.mostly_measured
