"""How one column becomes coordinates of about unit spread: a number, a timestamp or a category."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from scalerfm._tables import Column, instants, is_number, labels, numbers
from scalerfm_solvers._machine import Array

ONE_HOT_LEVELS = 16
_FURTHEST = 1e6  # standard deviations; keeps squared distances within float32
_DAY = 86_400.0
# Each cycle's length in days, and the least span of data, in days, that can tell it from a trend.
_CYCLES = {"hour": (1.0, 2.0), "weekday": (7.0, 14.0), "season": (365.2425, 450.0)}


@dataclass(frozen=True)
class Scaling:
    """Centres in float64, so that a small spread about a huge value survives the cast to float32."""

    centre: float
    spread: float  # zero for a constant
    fill: float

    @classmethod
    def fit(cls, values: Array) -> Self:
        known = values[~np.isnan(values)]
        if len(known) == 0 or known.min() == known.max():
            return cls(0.0, 0.0, 0.0)
        low, median, high = np.quantile(known, [0.002, 0.5, 0.998], method="nearest")
        # A few absurd values must not flatten all the others.
        bulk = (known if low == high else known.clip(low, high)) - median
        size = np.abs(bulk).max()
        return cls(float(median + bulk.mean()), float(size * (bulk / size).std()), float(median))

    def __call__(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            scaled = (np.where(np.isnan(values), self.fill, values) - self.centre) / self.spread
        return np.asarray(scaled.clip(-_FURTHEST, _FURTHEST))


@dataclass(frozen=True)
class Number:
    name: str
    scaling: Scaling
    flag_nulls: bool
    tame: bool

    @classmethod
    def fit(cls, name: str, sample: Column, tame: bool) -> Self:
        values = numbers(sample, f"column {name!r}")
        return cls(name, Scaling.fit(values), _some_null(values), tame)

    @property
    def outputs(self) -> list[str]:
        return [self.name] * bool(self.scaling.spread) + [f"{self.name} is null"] * self.flag_nulls

    def encode(self, column: Column) -> list[Array]:
        if not is_number(column.type) and not self.outputs:  # an all-null column never had a type to keep to
            return []
        values, out = numbers(column, f"column {self.name!r}"), []
        if self.scaling.spread:
            out.append(3 * np.arcsinh(self.scaling(values) / 3) if self.tame else self.scaling(values))
        return [*out, np.isnan(values)] if self.flag_nulls else out

    def unseen(self, column: Column) -> Array:
        """The rows that are null, if training had none and the column matters."""
        return _nulls(column, counted=bool(self.scaling.spread) and not self.flag_nulls)


@dataclass(frozen=True)
class Timestamp:
    """A trend, and a point on a circle for each cycle of the calendar that the data resolves."""

    name: str
    zone: str | None
    scaling: Scaling
    cycles: tuple[str, ...]
    flag_nulls: bool

    @classmethod
    def fit(cls, name: str, sample: Column) -> Self:
        zone = getattr(sample.type, "tz", None)
        elapsed, wall = instants(sample, f"column {name!r}", zone)
        days = wall[~np.isnan(wall)] / _DAY
        cycles = tuple(
            cycle
            for cycle, (length, span) in _CYCLES.items()
            if len(days) and np.ptp(days) >= span and np.ptp(days % length) > 0
        )
        return cls(name, zone, Scaling.fit(elapsed), cycles, _some_null(elapsed))

    @property
    def outputs(self) -> list[str]:
        calendar = [f"{self.name} {cycle} {axis}" for cycle in self.cycles for axis in ("cos", "sin")]
        calendar += [f"{self.name} weekend"] * ("weekday" in self.cycles)
        return [self.name] * bool(self.scaling.spread) + calendar + [f"{self.name} is null"] * self.flag_nulls

    def encode(self, column: Column) -> list[Array]:
        elapsed, wall = instants(column, f"column {self.name!r}", self.zone)
        out, days = [self.scaling(elapsed)] if self.scaling.spread else [], wall / _DAY
        missing = np.isnan(elapsed)
        for cycle in self.cycles:
            angle = 2 * math.pi * (days / _CYCLES[cycle][0] % 1)
            out += [np.where(missing, 0, np.cos(angle)), np.where(missing, 0, np.sin(angle))]
        if "weekday" in self.cycles:
            out.append((days + 3) % 7 >= 5)  # day 0 was a Thursday
        return [*out, missing] if self.flag_nulls else out

    def unseen(self, column: Column) -> Array:
        """The rows that are null, if training had none and the column matters."""
        return _nulls(column, counted=bool(self.scaling.spread) and not self.flag_nulls)


@dataclass(frozen=True)
class Category:
    """One-hot codes of the commonest levels. Null is a level, and an unseen level is none of them."""

    name: str
    levels: tuple[str | None, ...]  # commonest first
    n_hot: int

    @classmethod
    def fit(cls, name: str, counts: Counter[str | None]) -> Self:
        ranked = sorted(counts, key=lambda level: (-counts[level], level is None, level))
        if len(ranked) <= ONE_HOT_LEVELS:
            return cls(name, tuple(ranked), len(ranked) if len(ranked) > 1 else 0)
        # A level that was seen once has no other row to learn from.
        levels = tuple(level for level in ranked if counts[level] > 1)
        common = counts.total() / 50
        return cls(name, levels, sum(counts[level] >= common for level in levels[:ONE_HOT_LEVELS]))

    @property
    def outputs(self) -> list[str]:
        return [f"{self.name}={'null' if level is None else level}" for level in self.levels[: self.n_hot]]

    @property
    def has_many_levels(self) -> bool:
        return len(self.levels) > max(self.n_hot, 1)

    @cached_property
    def _codes(self) -> dict[str | None, int]:
        return {level: code for code, level in enumerate(self.levels)}

    def codes(self, column: Column) -> Array:
        """Each row's place in `levels`, or ``len(levels)`` for any other level."""
        distinct, index = labels(column, f"column {self.name!r}")
        return np.array([self._codes.get(level, len(self.levels)) for level in distinct], np.int64)[index]

    def unseen(self, column: Column) -> Array:
        """The rows whose level is not among `levels`."""
        return np.asarray(self.codes(column) == len(self.levels))

    def one_hot(self, codes: Array) -> list[Array]:
        return list(np.arange(self.n_hot)[:, None] == codes)


def _some_null(values: Array) -> bool:
    return bool(0 < np.isnan(values).sum() < len(values))


def _nulls(column: Column, counted: bool) -> Array:
    if not counted:
        return np.zeros(len(column), bool)
    return np.asarray(column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False))
