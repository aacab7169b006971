"""How one column becomes coordinates of about unit spread: a number, a timestamp or a category."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from scalerfm._encoding.aggregation import microaggregated
from scalerfm._encoding.placeholders import Limits, limits_beyond, placeholder_limits
from scalerfm._tables import Column, Label, Vocabulary, instants, is_number, meaning, numbers
from scalerfm_solvers._machine import Array

ONE_HOT_LEVELS = 16  # arbitrary
_COMMON_LEVEL = 50  # among many, a level needs 1 row in this many to be one-hot; arbitrary
_FURTHEST = 1e6  # standard deviations; keeps squared distances within float32
_TAIL = 0.002  # the share at each end that has no say in the spread; arbitrary
TAME_FROM = 3  # standard deviations, past which a tamed value grows as a logarithm; arbitrary
_DAY = 86_400.0


class _Cycle(NamedTuple):
    days: float
    least_span: float  # the days of data that can tell it from a trend; arbitrary


_CYCLES = {
    "hour": _Cycle(1.0, 2.0),
    "weekday": _Cycle(7.0, 14.0),
    "season": _Cycle(365.2425, 450.0),
}


@dataclass(frozen=True)
class Scaling:
    """(x - centre) / spread in float64, so that a small spread about a huge value survives."""

    centre: float
    spread: float  # zero for a constant
    fill: float  # for a null: the median

    @classmethod
    def fit(cls, values: Array, least_rows: int = 1) -> Self:
        """A column counts as constant unless ``least_rows`` differ from its median."""
        known = values[~np.isnan(values)]
        if (
            not len(known)
            or (known != np.quantile(known, 0.5, method="nearest")).sum() < least_rows
        ):
            return cls(0.0, 0.0, 0.0)
        levels = [_TAIL, 0.5, 1 - _TAIL]
        low, median, high = np.quantile(
            microaggregated(known, least_rows), levels, method="nearest"
        )
        # A few absurd values must not flatten all the others.
        bulk = (known if low == high else known.clip(low, high)) - median
        size = np.abs(bulk).max()  # by which to divide, so that no square overflows
        return cls(float(median + bulk.mean()), float(size * (bulk / size).std()), float(median))

    def __call__(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            scaled = (np.where(np.isnan(values), self.fill, values) - self.centre) / self.spread
        return np.asarray(scaled.clip(-_FURTHEST, _FURTHEST))


@dataclass(frozen=True)
class Number:
    """The standardised value z, or if tamed 3 asinh(z / 3), and a flag if training had nulls."""

    name: str
    scaling: Scaling
    flag_nulls: bool
    tame: bool

    @classmethod
    def fit(cls, name: str, sample: Column, tame: bool, least_rows: int = 1) -> Self:
        values = numbers(sample, f"column {name!r}")
        return cls(name, Scaling.fit(values, least_rows), _some_null(values), tame)

    @classmethod
    def fit_calendar(cls, name: str, sample: Column, tame: bool, least_rows: int = 1) -> Self:
        """A year, month or day has a coordinate even if it is constant, since it will change."""
        number = cls.fit(name, sample, tame, least_rows)
        if number.scaling.spread:
            return number
        value = float(np.median(numbers(sample, f"column {name!r}")))
        return replace(number, scaling=Scaling(value, 1.0, value))

    @property
    def outputs(self) -> list[str]:
        names = [self.name] if self.scaling.spread else []
        return [*names, f"{self.name} is null"] if self.flag_nulls else names

    def read(self, column: Column) -> Array:
        if not (self.scaling.spread or self.flag_nulls or is_number(column.type)):
            return np.zeros(len(column))  # if all null, it never had a type
        return numbers(column, f"column {self.name!r}")


@dataclass(frozen=True)
class Numbers:
    """Several `Number` columns as arrays, so that encoding them takes the calls of one."""

    columns: tuple[Number, ...]
    scaling: Scaling  # whose fields are (c, 1)
    tame: Array  # (c, 1)
    outputs: Array  # of the c values and then the c flags, those that are coordinates, in order

    @classmethod
    def of(cls, columns: Sequence[Number]) -> Self:
        centre, spread, fill = np.array([astuple(each.scaling) for each in columns]).T[..., None]
        tame = np.array([[each.tame] for each in columns])
        is_output = [(each.scaling.spread, each.flag_nulls) for each in columns]
        places, is_flag = np.array(is_output, bool).nonzero()
        scaling = Scaling(centre, spread + (spread == 0), fill)
        return cls(tuple(columns), scaling, tame, places + len(columns) * is_flag)

    def encode(self, table: pa.Table) -> Array:
        """(outputs, n)."""
        values = np.array([each.read(table[each.name]) for each in self.columns])
        scaled = self.scaling(values)
        np.copyto(scaled, TAME_FROM * np.arcsinh(scaled / TAME_FROM), where=self.tame)
        return np.concatenate([scaled, np.isnan(values)], dtype=np.float32)[self.outputs]


@dataclass(frozen=True)
class Timestamp:
    """A trend, and a point on a circle for each cycle of the calendar that the data resolves.

    A placeholder, such as 9999-12-31, has no place on either. Like a null, it has a flag instead.
    """

    name: str
    zone: str | None
    scaling: Scaling
    cycles: tuple[str, ...]
    flag_nulls: bool
    placeholders: Limits

    @classmethod
    def fit(cls, name: str, sample: Column, least_rows: int = 1) -> Self:
        zone = getattr(sample.type, "tz", None)
        elapsed, wall = instants(sample, f"column {name!r}", zone)
        ordinary = ~np.isnan(elapsed)
        limits = placeholder_limits(*np.unique(elapsed[ordinary], return_counts=True))
        for flag in _placeholder_flags(elapsed, limits):
            ordinary &= ~flag
        days = wall[ordinary] / _DAY
        cycles = tuple(name for name, cycle in _CYCLES.items() if _resolves(days, cycle))
        if least_rows > 1:
            limits = limits_beyond(microaggregated(elapsed[ordinary], least_rows), limits)
        scaling = Scaling.fit(elapsed[ordinary], least_rows)
        return cls(name, zone, scaling, cycles, _some_null(elapsed), limits)

    @property
    def outputs(self) -> list[str]:
        parts = [f"{cycle} {axis}" for cycle in self.cycles for axis in ("cos", "sin")]
        if "weekday" in self.cycles:
            parts.append("weekend")
        if self.flag_nulls:
            parts.append("is null")
        for side, limit in zip(("an early", "a late"), self.placeholders, strict=True):
            if limit is not None:
                parts.append(f"is {side} placeholder")
        trend = [self.name] if self.scaling.spread else []
        return trend + [f"{self.name} {part}" for part in parts]

    def encode(self, column: Column) -> list[Array]:
        elapsed, wall = instants(column, f"column {self.name!r}", self.zone)
        null = np.isnan(elapsed)
        placeholders = _placeholder_flags(elapsed, self.placeholders)
        undated = np.any([null, *placeholders], 0)
        days = np.where(undated, np.nan, wall / _DAY)

        coordinates = []
        if self.scaling.spread:
            coordinates.append(self.scaling(np.where(undated, np.nan, elapsed)))
        for cycle in self.cycles:
            angle = 2 * math.pi * (days / _CYCLES[cycle].days % 1)
            coordinates += [np.where(undated, 0, axis(angle)) for axis in (np.cos, np.sin)]
        if "weekday" in self.cycles:
            coordinates.append((days + 3) % 7 >= 5)  # day 0 was a Thursday
        if self.flag_nulls:
            coordinates.append(null)
        return coordinates + placeholders


@dataclass(frozen=True)
class Category:
    """One-hot codes of the commonest levels. Null is a level.

    Where every level has a code, an unseen one gets their average. With no code it would lie off
    the plane of all the training rows, which to a smooth kernel is far away.
    """

    name: str
    levels: tuple[Label, ...]  # commonest first
    n_hot: int
    shares: tuple[float, ...] = ()  # of the rows, if every level has a code

    @classmethod
    def fit(
        cls, name: str, counts: Counter[Label], least_rows: int = 1, most: int | None = None
    ) -> Self:
        """It keeps at ``most`` so many levels, each of which has ``least_rows``."""

        def rank(level: Label) -> tuple[int, bool, str, str]:
            """Ties go by meaning, so that the order is the same for "01234" as for 1234."""
            return -counts[level], level is None, meaning(level or ""), level or ""

        if len(counts) <= ONE_HOT_LEVELS:
            levels = sorted((level for level in counts if counts[level] >= least_rows), key=rank)
            hot = levels if len(levels) > 1 else []
            total = sum(counts[level] for level in hot)
            shares = tuple(counts[level] / total for level in hot)
            return cls(name, tuple(levels), len(hot), shares)
        # A level that was seen once has no other row to learn from.
        least = max(least_rows, 2)
        levels = sorted((level for level in counts if counts[level] >= least), key=rank)[:most]
        common = counts.total() / _COMMON_LEVEL
        n_hot = sum(counts[level] >= common for level in levels[:ONE_HOT_LEVELS])
        return cls(name, tuple(levels), n_hot)

    @property
    def outputs(self) -> list[str]:
        hot = self.levels[: self.n_hot]
        return [f"{self.name}={'null' if level is None else level}" for level in hot]

    @property
    def has_many_levels(self) -> bool:
        return len(self.levels) > max(self.n_hot, 1)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.levels)

    def codes(self, column: Column) -> Array:
        """Each row's place in `levels`, or ``len(levels)`` for any other level."""
        return self._vocabulary.codes(column, f"column {self.name!r}")

    def one_hot(self, codes: Array) -> Array:
        hot = np.arange(self.n_hot)[:, None] == codes
        if self.shares and (unseen := codes == len(self.levels)).any():
            return np.where(unseen, np.array(self.shares)[:, None], hot)
        return np.asarray(hot)


def _resolves(days: Array, cycle: _Cycle) -> bool:
    return bool(len(days) and np.ptp(days) >= cycle.least_span and np.ptp(days % cycle.days) > 0)


def _placeholder_flags(seconds: Array, limits: Limits) -> list[Array]:
    early, late = limits
    flags = [] if early is None else [seconds <= early]
    return flags if late is None else [*flags, seconds >= late]


def _some_null(values: Array) -> bool:
    return bool(0 < np.isnan(values).sum() < len(values))
