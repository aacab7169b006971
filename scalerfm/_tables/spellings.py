"""The ways in which text spells numbers and times. Each reading gives null for a value that it does not fit."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scalerfm_solvers._machine import Array

_MISSING = pa.array(["na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "\\n", "-", "–", "—", "?", "."])
_SPACES = " \u00a0\u202f'’"
_TIME = r"(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?[ \x{202f}]?(?P<half>[ap]m)?"
_ZONE = r" ?(?P<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?)?"
_DAY, _MONTH, _YEAR = r"(?P<day>\d{1,2})(?:st|nd|rd|th)?", r"(?P<month>\d{1,2})", r"(?P<year>\d{4}|\d\d)"
_NAMED_MONTH, _MARK = r"(?P<month>[a-z]{3,9})\.?", r"[-/.] ?"
_DATES = {
    "year first": rf"(?P<year>\d{{4}}){_MARK}{_MONTH}{_MARK}{_DAY}",
    "day first": f"{_DAY}{_MARK}{_MONTH}{_MARK}{_YEAR}",
    "month first": f"{_MONTH}{_MARK}{_DAY}{_MARK}{_YEAR}",
    "day, named month": rf"(?:[a-z]+, )?{_DAY}\.?[- ]{_NAMED_MONTH},?[- ]{_YEAR}",
    "named month, day": f"(?:[a-z]+, )?{_NAMED_MONTH}[- ]{_DAY},?[- ]{_YEAR}",
}
_ENGLISH = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: number for number, name in enumerate(_ENGLISH.split(), 1) for size in (3, 4, 9)}
_MONTHS |= {form.format(number): number for number in range(1, 13) for form in ("{}", "{:02}")}
# A value that is surely meant as a number or a time, although no reading may fit it.
LOOKS_MEASURED = (
    r"^[(\-−+']?(?:[$€£¥]|[A-Z]{3} )?[ \x{a0}]?[\-−]?[\d.,]*\d[\d.,' \x{a0}\x{202f}]*(?:[eE][-+]?\d+)?"
    r"(?:[%$€£¥\-)]| [A-Z]{3})?$|^=|^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:$|[ T,])"
)


def present(text: pa.Array) -> pa.Array:
    """With null for the usual marks of a missing value."""
    return pc.if_else(pc.is_in(pc.utf8_lower(text), _MISSING), None, text)


def _only(text: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(text, f"^(?:{pattern})$", ignore_case=True), text, None)


def _integers(text: pa.Array) -> pa.Array:
    return _only(text, r"-?\d{1,18}").cast(pa.int64())


def _booleans(text: pa.Array) -> pa.Array:
    return pc.equal(pc.utf8_lower(_only(text, "true|false")), "true")


def _decimals(point: str, text: pa.Array) -> pa.Array:
    marks = _SPACES + {".": ",", ",": "."}[point]
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+|[1-9]\d?(?:[{marks}]\d\d)+[{marks}]\d{{3}}"  # the last is Indian
    number = _only(text, rf"[-+−]?(?:(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:e[-+]?\d+)?|inf|infinity)")
    plain = pc.replace_substring_regex(number, f"^\\+|[{marks}]", "")
    return pc.replace_substring(pc.replace_substring(plain, "−", "-"), ",", ".").cast(pa.float64())


def _times(text: pa.Array) -> pa.Array:
    seconds = _seconds(pc.extract_regex(pc.utf8_lower(text), f"^{_TIME}$"), most_hours=99)
    return pa.array(np.round(1e6 * seconds), from_pandas=True).cast(pa.int64()).cast(pa.duration("us"))


def _instants(date: str, zoned: bool, text: pa.Array) -> pa.Array:
    parts = pc.extract_regex(pc.utf8_lower(text), f"^{date}(?:(?:t|,? +){_TIME}{_ZONE})?$")
    year, day = _field(parts, "year"), _field(parts, "day")
    year = year + (year < 100) * np.where(year < 69, 2000, 1900)
    month = _lookup(pc.struct_field(parts, "month"), lambda name: _MONTHS.get(name, np.nan))
    offset = _lookup(pc.struct_field(parts, "zone"), lambda zone: _offset(zone) if bool(zone) == zoned else np.nan)
    months = np.nan_to_num(12 * (year - 1970) + month - 1).astype(np.int64).astype("datetime64[M]")
    first, following = ((months + step).astype("datetime64[D]").astype(np.int64) for step in (0, 1))
    valid = (day >= 1) & (day <= following - first) & ~np.isnan(month + offset + (seconds := _seconds(parts, 24)))
    ticks = np.nan_to_num(86_400 * (first + day - 1) - offset).astype(np.int64) * 10**6
    ticks += np.round(1e6 * np.nan_to_num(seconds)).astype(np.int64)
    return pa.array(ticks, mask=~valid).cast(pa.timestamp("us", "UTC" if zoned else None))


def _seconds(parts: pa.StructArray, most_hours: int) -> Array:
    hour, minute, second = (_field(parts, name) for name in ("hour", "minute", "second"))
    half = _lookup(pc.struct_field(parts, "half"), lambda name: {"am": 0, "pm": 12}.get(name, -1))
    valid = (hour <= np.where(half < 0, most_hours, 12)) & (minute < 60) & (second < 61)
    return np.where(valid, 3_600 * np.where(half < 0, hour, hour % 12 + half) + 60 * minute + second, np.nan)


def _offset(zone: str) -> float:
    digits = (zone[1:].replace(":", "") + "00")[:4]
    return (
        int(zone[0] + "1") * (3_600 * int(digits[:2]) + 60 * int(digits[2:]))
        if digits.isdigit() and zone[:1] in ("+", "-")
        else 0
    )


def _field(parts: pa.StructArray, name: str) -> Array:
    """0 where the part was left out, and NaN where the value did not match."""
    text = pc.binary_join_element_wise("0", pc.replace_substring(pc.struct_field(parts, name), ",", "."), "")
    return np.asarray(text.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _lookup(text: pa.Array, meaning: Callable[[str], float]) -> Array:
    encoded = text.dictionary_encode()
    meanings = np.array([*map(meaning, encoded.dictionary.to_pylist()), np.nan], np.float64)
    return np.asarray(meanings[encoded.indices.fill_null(-1).to_numpy()])


POINT, COMMA = "decimal point", "decimal comma"
READINGS: dict[str, Callable[[pa.Array], pa.Array]] = {
    "integer": _integers,
    POINT: partial(_decimals, "."),
    COMMA: partial(_decimals, ","),
    "boolean": _booleans,
    "time": _times,
    **{
        name + ", zoned" * zoned: partial(_instants, date, zoned)
        for name, date in _DATES.items()
        for zoned in (False, True)
    },
}
