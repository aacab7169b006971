"""Matching labels to those of the fit, whichever type and spelling their route has given them."""

import datetime
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from scalerfm._tables.inference import Dialect, Evidence, ambiguity, settle
from scalerfm._tables.spellings import MISSING_MARKS, SPELLINGS, Kind, present
from scalerfm._tables.values import Column, is_text, labels
from scalerfm_solvers._machine import Array, warn

Label = str | None

_WHOLE = re.compile(r"([-+]?\d{1,99})(\.0*)?", re.ASCII)
_WHOLE_WITH_POINT = re.compile(r"(-?\d+)\.0+")
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", re.ASCII)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_INTERVAL = re.compile(r"([(\[])([^,]+), ([^,]+)([)\]])")
_TRUTH = {"true": "1", "false": "0"}
# The labels that pandas' `read_csv` turns into null.
_LOST_BY_PANDAS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "NaN", "nan"}
_DIGITS = 12  # arbitrary, but short of the 16th, in which CSV parsers differ


class Vocabulary:
    """Known labels, among which later ones are looked up.

    A label matches as it is written, then by its `plain_label`, and then by its `meaning`: so the
    number 1234 finds "01234". Where known labels differ only in spelling, as "07" and "7" do,
    spelling matters, and a number that could be either is an error.
    """

    def __init__(self, levels: Sequence[Label]) -> None:
        self._levels = levels
        self._exact = {level: code for code, level in enumerate(levels)}

    def codes(self, column: Column, name: str) -> Array:
        """Each row's place among the levels, or their number for any other label."""
        distinct, index = labels(column, name)
        return np.array(self._find(distinct, column.type, name), np.int64)[index]

    def labels(self, column: Column, name: str) -> tuple[list[Label], Array]:
        """As `labels`, with each known label spelt as it is here."""
        distinct, index = labels(column, name)
        codes = self._find(distinct, column.type, name)
        pairs = zip(distinct, codes, strict=True)
        known = len(self._levels)
        return [self._levels[code] if code < known else own for own, code in pairs], index

    def _find(self, distinct: list[Label], kind: pa.DataType, name: str) -> list[int]:
        written = is_text(kind)
        if pa.types.is_floating(kind):
            self._refuse_rounded(distinct, name)
        if not written and self._spelling_matters:
            self._refuse_ambiguous(distinct, name)
        found = {label: self._exact.get(label) for label in distinct}
        if strangers := [label for label, code in found.items() if code is None]:
            found |= {label: self._similar(label, written, name) for label in strangers}
            unmatched = [label for label in strangers if label is not None and found[label] is None]
            if written and unmatched and not self._spelling_matters:
                found |= self._respelt(unmatched, name)
        return [len(self._levels) if (code := found[label]) is None else code for label in distinct]

    def _similar(self, label: Label, written: bool, name: str) -> int | None:
        plain = plain_label(label)
        if plain in self._by_plain_label:
            return self._by_plain_label[plain]
        if plain is None:
            return self._lost_by_pandas(name)
        if plain.lower() in MISSING_MARKS:
            return self._by_plain_label.get(None)
        if written and self._spelling_matters:
            return None
        return next(iter(self._by_meaning.get(meaning(plain), [])), None)

    def _lost_by_pandas(self, name: str) -> int | None:
        marks = _LOST_BY_PANDAS & self._exact.keys()
        if len(marks) != 1:
            return None
        (mark,) = marks
        warn(
            f"Training had no nulls in {name}, so its nulls were taken as the level {mark!r}, "
            "which pandas reads as null."
        )
        return self._exact[mark]

    def _respelt(self, written: list[str], name: str) -> dict[Label, int]:
        """Labels such as 1,5 and 14.03.2024, if the levels are numbers or dates."""
        if (own := self._spelling) is None:
            return {}
        kind = SPELLINGS[own].kind
        tests = [each.could_fit for each in SPELLINGS.values() if each.kind is kind]
        written = [label for label in written if any(fits(label.strip()) for fits in tests)]
        evidence = Evidence()
        evidence.add(pa.array(written, pa.string()))
        if not written or not evidence.options(kind):
            return {}
        if (spelling := settle(evidence, kind, own, Dialect)) is None:
            raise ValueError(f"A label of {name} {ambiguity(evidence, kind, lambda _: 'the data')}")
        meanings = zip(written, _meanings(written, spelling), strict=True)
        known = self._by_meaning
        return {label: known[each][0] for label, each in meanings if each in known}

    def _refuse_ambiguous(self, distinct: list[Label], name: str) -> None:
        for label in distinct:
            if label is not None and len(codes := self._by_meaning.get(meaning(label), [])) > 1:
                one, other = (self._levels[code] for code in codes[:2])
                raise ValueError(
                    f"The value {label} in {name} could be the level {one!r} or {other!r}. "
                    "Give the column as text, as it was written."
                )

    def _refuse_rounded(self, distinct: list[Label], name: str) -> None:
        for label in filter(self._by_rounding.__contains__, distinct):
            raise ValueError(
                f"The values in {name} are floats, which have lost the last digits of levels such as "
                f"{self._by_rounding[label]}. pandas and MLflow make floats of integers once one is "
                "null. Give the column as text."
            )

    @cached_property
    def _by_rounding(self) -> dict[Label, str]:
        """The whole numbers that a float cannot hold, by the label that each would get as one."""
        whole = (level for level in self._written if _WHOLE.fullmatch(level))
        rounded = {level: str(int(float(level))) for level in whole}
        return {label: level for level, label in rounded.items() if label != meaning(level)}

    @cached_property
    def _written(self) -> dict[str, int]:
        return {level: code for level, code in self._exact.items() if level is not None}

    @cached_property
    def _by_plain_label(self) -> dict[Label, int]:
        return {plain_label(level): code for level, code in reversed(self._exact.items())}

    @cached_property
    def _spelling(self) -> str | None:
        """That of the levels, if they are all numbers or all dates."""
        evidence = Evidence()
        evidence.add(pa.array(self._written, pa.string()))
        if not evidence.values or not evidence.fitting:
            return None
        return settle(evidence, Kind.ANY, None, Dialect)

    @cached_property
    def _by_meaning(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        meanings = _meanings(list(self._written), self._spelling)
        for each, code in zip(meanings, self._written.values(), strict=True):
            found.setdefault(each, []).append(code)
        return found

    @cached_property
    def _spelling_matters(self) -> bool:
        return len(self._by_meaning) < len(self._written)


def same_looking(text: str) -> str:
    """With accents composed, as they are outside macOS, and with ordinary spaces."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")


def tidy(text: str) -> str:
    """As the cell of a CSV file is read."""
    return same_looking(text).strip()


def plain_label(label: Label) -> Label:
    """Without the differences that never make another label: 7.0 is 7, TRUE is true, "" is null."""
    if label is None or not (text := tidy(label)):
        return None
    if text.lower() in _TRUTH:
        return text.lower()
    whole = _WHOLE_WITH_POINT.fullmatch(text)
    return whole[1] if whole else text


def merge_spellings(counts: Counter[Label]) -> Counter[Label]:
    """Labels with one `plain_label` are counted together, under their commonest spelling."""
    spelling: dict[Label, Label] = {None: None}
    merged: Counter[Label] = Counter()
    for label in sorted(counts, key=lambda label: (-counts[label], label or "")):
        merged[spelling.setdefault(plain_label(label), label)] += counts[label]
    return merged


def meaning(label: str) -> str:
    """One text for all the ways of writing a number, a truth value, a time or a bin."""
    text = tidy(label)
    if whole := _WHOLE.fullmatch(text):
        return str(int(whole[1]))
    if _DECIMAL.fullmatch(text):
        return _number(float(text))
    if _ISO_DATE.match(text):
        return _instant(text)
    if interval := _INTERVAL.fullmatch(text):
        opening, low, high, closing = interval.groups()
        return f"{opening}{meaning(low)}, {meaning(high)}{closing}"
    return _TRUTH.get(text.lower(), text)


def _meanings(written: list[str], spelling: str | None) -> list[str]:
    """A code of digits keeps them all, which as a float it might not."""
    if spelling is None:
        return list(map(meaning, written))
    values = SPELLINGS[spelling].read(present(pa.array(written, pa.string()))).to_pylist()
    pairs = zip(written, values, strict=True)
    return [meaning(own if value is None or own.isdigit() else str(value)) for own, value in pairs]


def _number(value: float) -> str:
    if value.is_integer():
        return str(int(value))
    if float(single := np.float32(value)) == value:  # 0.1 as a float32 is 0.10000000149...
        value = float(str(single))
    return f"{value:.{_DIGITS}g}"


def _instant(text: str) -> str:
    try:
        time = datetime.datetime.fromisoformat(text)
        if time.tzinfo is not None:
            return str(time.astimezone(datetime.UTC))
    except (ValueError, OverflowError):
        return text
    return str(time).removesuffix(" 00:00:00")
