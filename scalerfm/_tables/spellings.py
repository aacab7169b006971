"""The ways in which text spells numbers and times, and the marks of a missing value."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scalerfm_solvers._machine import Array


class Kind(Enum):
    """What a column of text is to be read as."""

    ANY = "anything"  # whatever its values show, as for a feature at the fit
    NUMBER = "numbers"
    INSTANT = "dates"
    ORDERED = "numbers or dates"
    LABEL = "labels"  # as written, except that a column of 7.0 or of TRUE is as in a frame
    COPIED = "a copy"  # whatever its values show beyond doubt, and otherwise as written
    TEXT = "text"  # as written


@dataclass(frozen=True)
class Spelling:
    kind: Kind  # NUMBER or INSTANT
    pattern: str  # of a whole value, in any case, and valid for both Python and Arrow
    parse: Callable[[pa.Array], pa.Array]  # of values that match; null for one such as 30 February
    checks: bool = False  # whether `parse` can give such a null

    def could_fit(self, value: str) -> bool:
        """A test of one value, which is far cheaper than a call to Arrow."""
        return re.fullmatch(self.pattern, value, re.IGNORECASE) is not None

    def fits(self, text: pa.Array) -> pa.Array:
        return self.read(text).is_valid() if self.checks else self._matches(text)

    def read(self, text: pa.Array) -> pa.Array:
        """With null for a value that does not fit."""
        return self.parse(pc.if_else(self._matches(text), text, None))

    def _matches(self, text: pa.Array) -> pa.Array:
        return pc.match_substring_regex(text, f"^(?:{self.pattern})$", ignore_case=True)


# In lower case. MySQL writes the last two.
MISSING_MARKS = (
    *("", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "\\n"),
    *("-", "–", "—", "?", ".", "0000-00-00", "0000-00-00 00:00:00"),
)
_MISSING = pa.array(MISSING_MARKS)
_FULL_WIDTH = {
    code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)
}  # as typed in East Asia

_GROUPING = " \u00a0\u202f'’"  # what may part thousands, beside a point or a comma
_CLOCK = (
    r"(?P<hour>\d{1,2})[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?"
    "[ \u202f]?(?P<half>[ap]m)?"
)
# Without a date, 18.00 is a number, and 18.00.00 a time.
_COLON_CLOCK = _CLOCK.replace("[:.]", ":")
_DOTTED_CLOCK = _CLOCK.replace("[:.]", "[.]").replace("?))?", "?))")
_ELAPSED = rf"(?:(?P<days>-?\d+) days?,? ?\+?)?(?:{_COLON_CLOCK})?"  # as pandas writes one
_ZONE = r" ?(?P<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?)?"
_DAY = r"(?P<day>\d{1,2})(?:st|nd|rd|th)?"
_MONTH = r"(?P<month>\d{1,2})"
_NAMED_MONTH = r"(?P<month>[a-z]{3,9})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_MARK = r"[-/.] ?"
_DATES = {
    "year first": rf"(?P<year>\d{{4}}){_MARK}{_MONTH}{_MARK}{_DAY}",
    "day first": f"{_DAY}{_MARK}{_MONTH}{_MARK}{_YEAR}",
    "month first": f"{_MONTH}{_MARK}{_DAY}{_MARK}{_YEAR}",
    "day, named month": rf"(?:[a-z]+, )?{_DAY}\.?[- ]{_NAMED_MONTH},?[- ]{_YEAR}",
    "named month, day": f"(?:[a-z]+, )?{_NAMED_MONTH}[- ]{_DAY},?[- ]{_YEAR}",
}
_PERIOD = r"(?:19|20)\d\d(?:-\d\d|q[1-4]|-\d\d-\d\d/\d{4}-\d\d-\d\d)"  # as pandas writes one
_ENGLISH = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: n for n, name in enumerate(_ENGLISH.split(), 1) for size in (3, 4, 9)}
_MONTHS |= {form.format(number): number for number in range(1, 13) for form in ("{}", "{:02}")}
_WHOLE_DAY = pa.scalar(86_400 * 10**6, pa.duration("us"))
_FIRST_SHORT_YEAR = 69  # 69 is 1969 and 68 is 2068, as in POSIX's strptime

# A value that is surely meant as a number or a time, although no spelling may fit it.
LOOKS_MEASURED = (
    r"^[(\-−+']?(?:[$€£¥]|[A-Z]{3} )?[ \x{a0}]?[\-−]?"
    r"[\d.,]*\d[\d.,' \x{a0}\x{202f}]*(?:[eE][-+]?\d+)?(?:[%$€£¥\-)]| [A-Z]{3})?$"
    r"|^=|^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:$|[ T,])"
)


def present(text: pa.Array) -> pa.Array:
    """Trimmed, with ordinary digits, and with null for the usual marks of a missing value."""
    text = pc.utf8_trim_whitespace(text.cast(pa.string()))
    if (
        pc.string_is_ascii(text).false_count
        and pc.match_substring_regex(text, "[０-９]").true_count
    ):
        narrow = [each and each.translate(_FULL_WIDTH) for each in text.to_pylist()]
        text = pa.array(narrow, pa.string())
    return pc.if_else(pc.is_in(pc.utf8_lower(text), _MISSING), None, text)


def _integers(text: pa.Array) -> pa.Array:
    return text.cast(pa.int64())


def _booleans(text: pa.Array) -> pa.Array:
    return pc.match_substring_regex(text, "true|1", ignore_case=True)


def _decimal_spelling(mark: str, grouped: bool) -> Spelling:
    separators = _GROUPING + {".": ",", ",": "."}[mark]
    whole = r"\d+"
    if grouped:
        thousands = rf"[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+"
        lakhs = rf"[1-9]\d?(?:[{separators}]\d\d)+[{separators}]\d{{3}}"
        whole = f"{whole}|{thousands}|{lakhs}"
    digits = rf"(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+"
    pattern = rf"[-+−]?(?:(?:{digits})(?:e[-+]?\d+)?|inf|infinity)"
    if grouped:
        pattern += rf"|\((?:{digits})\)|(?:{digits})-"  # negative, as accountants write it
    return Spelling(Kind.NUMBER, pattern, partial(_decimals, separators if grouped else ""))


def _decimals(separators: str, text: pa.Array) -> pa.Array:
    if separators:
        text = pc.replace_substring_regex(text, f"[{separators}]", "")
        text = pc.replace_substring_regex(text, r"^\(?(.*)[-)]$", r"-\1")
    text = pc.replace_substring(pc.ascii_ltrim(text, "+"), "−", "-")
    return pc.replace_substring(text, ",", ".").cast(pa.float64())


def _durations(text: pa.Array) -> pa.Array:
    parts = pc.extract_regex(pc.utf8_lower(text), f"^{_ELAPSED}$")
    days = _lookup(pc.struct_field(parts, "days"), lambda digits: float(digits or 0))
    ticks = np.round(1e6 * (86_400 * days + _seconds(parts, most_hours=99)))
    return pa.array(ticks, from_pandas=True).cast(pa.int64()).cast(pa.duration("us"))


def _dotted_times(text: pa.Array) -> pa.Array:
    with_colons = pc.replace_substring(text, ".", ":", max_replacements=2)
    times = _durations(with_colons)
    return pc.if_else(pc.less_equal(times, _WHOLE_DAY), times, None)


def _instant_spellings() -> Iterator[tuple[str, Spelling]]:
    for name, date in _DATES.items():
        pattern = f"{date}(?:(?:t|,? +){_CLOCK}{_ZONE})?"
        for suffix, zoned in ("", False), (ZONED, True):
            parse = partial(_instants, pattern, zoned)
            yield name + suffix, Spelling(Kind.INSTANT, pattern, parse, checks=True)


def _instants(pattern: str, zoned: bool, text: pa.Array) -> pa.Array:
    """In UTC if ``zoned``. A value that has a zone when it should not, or the reverse, is null."""
    parts = pc.extract_regex(pc.utf8_lower(text), f"^{pattern}$")
    year = _lookup(pc.struct_field(parts, "year"), _year)
    month = _lookup(pc.struct_field(parts, "month"), lambda name: _MONTHS.get(name, np.nan))
    day = _field(parts, "day")
    seconds = _seconds(parts, most_hours=24)
    zones = pc.struct_field(parts, "zone")
    offset = _lookup(zones, lambda zone: _offset(zone) if bool(zone) == zoned else np.nan)

    months = np.nan_to_num(12 * (year - 1970) + month - 1).astype(np.int64).astype("datetime64[M]")
    first_day = months.astype("datetime64[D]").astype(np.int64)
    month_length = (months + 1).astype("datetime64[D]").astype(np.int64) - first_day
    valid = (day >= 1) & (day <= month_length) & ~np.isnan(month + offset + seconds)
    # A float64 cannot hold the microseconds of a distant year, so the two parts add as integers.
    midnight = np.nan_to_num(86_400 * (first_day + day - 1) - offset).astype(np.int64)
    ticks = midnight * 10**6 + np.round(1e6 * np.nan_to_num(seconds)).astype(np.int64)
    return pa.array(ticks, mask=~valid).cast(pa.timestamp("us", "UTC" if zoned else None))


def _periods(text: pa.Array) -> pa.Array:
    """The start of each month, quarter or week."""
    for quarter in range(4):
        text = pc.replace_substring_regex(text, f"[qQ]{quarter + 1}", f"-{3 * quarter + 1:02}")
    first_days = pc.utf8_slice_codeunits(pc.binary_join_element_wise(text, "01", "-"), 0, 10)
    return SPELLINGS["year first"].read(first_days)


def _seconds(parts: pa.StructArray, most_hours: int) -> Array:
    """Since midnight, with NaN for a time that no clock shows."""
    hour, minute, second = (_field(parts, name) for name in ("hour", "minute", "second"))
    half = _lookup(pc.struct_field(parts, "half"), lambda name: {"am": 0, "pm": 12}.get(name, -1))
    valid = (hour <= np.where(half < 0, most_hours, 12)) & (minute < 60) & (second < 61)
    hour = np.where(half < 0, hour, hour % 12 + half)
    return np.where(valid, 3_600 * hour + 60 * minute + second, np.nan)


def _year(digits: str) -> float:
    if len(digits) == 4:
        return int(digits)
    return int(digits) + (1900 if int(digits) >= _FIRST_SHORT_YEAR else 2000)


def _offset(zone: str) -> float:
    """Seconds ahead of UTC."""
    if not zone.startswith(("+", "-")):
        return 0
    digits = zone[1:].replace(":", "")
    seconds = 3_600 * int(digits[:2]) + 60 * int(digits[2:] or 0)
    return -seconds if zone[0] == "-" else seconds


def _field(parts: pa.StructArray, name: str) -> Array:
    """0 where the part was left out, and NaN where the value did not match."""
    digits = pc.replace_substring(pc.struct_field(parts, name), ",", ".")
    padded = pc.binary_join_element_wise("0", digits, "")
    return np.asarray(padded.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _lookup(text: pa.Array, meaning: Callable[[str], float]) -> Array:
    """Apply a Python function once to each distinct value. Null gives NaN."""
    encoded = text.dictionary_encode()
    meanings = np.array([*map(meaning, encoded.dictionary.to_pylist()), np.nan], np.float64)
    return np.asarray(meanings[encoded.indices.fill_null(-1).to_numpy()])


# Models store these names. Where several spellings fit a column alike, the first is taken.
INTEGER = "integer"
POINT = "decimal point"
COMMA = "decimal comma"
GROUPED = ", grouped"  # a suffix: thousands may be separated, and a minus written otherwise
DECIMALS = (INTEGER, POINT, COMMA, POINT + GROUPED, COMMA + GROUPED)
BOOLEAN = "boolean"
DURATION = "duration"  # or a time of day
DOTTED_TIME = "dotted time"  # after the dates, since 14.03.24 is likelier to be one
ZONED = ", zoned"  # a suffix: each time has an offset
SPELLINGS = {
    INTEGER: Spelling(Kind.NUMBER, r"-?\d{1,18}", _integers),
    POINT: _decimal_spelling(".", grouped=False),
    COMMA: _decimal_spelling(",", grouped=False),
    POINT + GROUPED: _decimal_spelling(".", grouped=True),
    COMMA + GROUPED: _decimal_spelling(",", grouped=True),
    BOOLEAN: Spelling(Kind.NUMBER, "true|false|1|0", _booleans),
    DURATION: Spelling(Kind.NUMBER, _ELAPSED, _durations, checks=True),
    **dict(_instant_spellings()),
    "period": Spelling(Kind.INSTANT, _PERIOD, _periods, checks=True),
    DOTTED_TIME: Spelling(Kind.NUMBER, _DOTTED_CLOCK, _dotted_times, checks=True),
}
