"""A spreadsheet's serial dates, such as 45365, which only a column's name tells from numbers."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from scalerfm._tables.values import Column, numbers

SERIAL_DAYS = "days since 1899-12-30"  # their unit. Models store this name

_UNIX_EPOCH = 25_569
_RANGE = (10_959, 73_051)  # from 1930 to 2100
# From 1990 to 2050. Counts of days from Unix's epoch or SAS's end below this, and astronomers' above.
_LATEST = (32_874, 54_789)
_MOSTLY = 0.9  # arbitrary: the rest may be placeholders
_DATE_WORDS = {"date", "datetime", "timestamp", "day", "dt", "dob", "birthdate", "datum", "fecha"}
_TIME_WORDS = {"time", "start", "end", "when", "created", "updated", "week", "month", "period"}
_OF_AMOUNTS = {"per", "to", "by", "of"}  # as in sales_per_day and year_to_date


def names_a_date(name: str) -> bool:
    """As do Date, order_day, saleDate, date_of_birth and created_at."""
    *others, last = words = _words(name)
    if others and others[-1] in _OF_AMOUNTS:
        return False
    is_date = last in _DATE_WORDS or words[0] in ("date", "datum", "fecha")
    return is_date or (bool(others) and last in ("at", "on") and others[-1].endswith("ed"))


def may_name_a_date(name: str) -> bool:
    """As do start, pickup_time and invoicedate."""
    *others, last = _words(name)
    if others and others[-1] in _OF_AMOUNTS:
        return False
    return names_a_date(name) or last in _TIME_WORDS or last.endswith(("date", "datum"))


class Serials(NamedTuple):
    """How far a column's numbers look like serial dates."""

    share: float  # of those that are not null
    latest: float

    @classmethod
    def among(cls, columns: Iterable[Column]) -> Self:
        """It stops as soon as most are seen to be none."""
        serials = known = 0
        latest = 0.0
        for column in columns:
            values = np.asarray(column.cast(pa.float64(), safe=False).drop_null())
            inside = values[(values >= _RANGE[0]) & (values < _RANGE[1])]
            serials += len(inside)
            known += int((~np.isnan(values)).sum())
            latest = float(inside.max(initial=latest))
            if serials < known / 2:
                break
        return cls(serials / max(known, 1), latest)

    @property
    def certain(self) -> bool:
        return self.share == 1 and _LATEST[0] <= self.latest < _LATEST[1]

    @property
    def likely(self) -> bool:
        return self.share >= _MOSTLY


def as_dates(column: Column) -> pa.Array:
    """To the second, since a fraction of a day is seldom written in full."""
    days = numbers(column, "a column of serial dates") - _UNIX_EPOCH
    seconds = pa.array(np.round(86_400 * days), from_pandas=True)
    return seconds.cast(pa.int64()).cast(pa.timestamp("s"))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)] or [""]
