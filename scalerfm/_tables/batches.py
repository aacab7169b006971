"""Blocks of raw columns, each row with its target, weight, group and time."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from scalerfm._tables.classes import Classes
from scalerfm._tables.levels import meaning
from scalerfm._tables.parquet import Block
from scalerfm._tables.roles import Outputs, Roles, names_among, with_classes
from scalerfm._tables.source import Source
from scalerfm._tables.spellings import Kind
from scalerfm._tables.values import (
    Column,
    decoded,
    fingerprints,
    instants,
    is_instant,
    labels,
    numbers,
)
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Runner, Shards

# Of several `order_by` columns: the range of each from year to second, and the mean seconds in each.
_CALENDAR_RANGES = [(1, 9999), (1, 12), (1, 31), (0, 24), (0, 59), (0, 60)]
_YEAR = 365.2425 * 86_400
CALENDAR_SECONDS = (_YEAR, _YEAR / 12, 86_400, 3_600, 60, 1)
_OR_CLASSIFY = " or, for classes, use RFMGPClassifier (--classify on the command line)"


@dataclass(frozen=True)
class Batch:
    columns: pa.Table
    position: Array
    y: Array  # (n,) or (n, t), with NaN where a target is missing
    weight: Array
    group: Array  # the position, when there are no groups
    time: Array
    by: Column | None  # the labels to calibrate or to report by
    noise: Array | None = None  # the variances, where they are stated
    exposure: Array | None = None  # over which a count was made, where it is stated

    def __len__(self) -> int:
        return len(self.position)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled slice of an Arrow column would carry the whole column."""
        rows = np.arange(len(self))
        by = None if self.by is None else self.by.take(rows)
        arrays = self.position, self.y, self.weight, self.group, self.time
        return Batch, (self.columns.take(rows), *arrays, by, self.noise, self.exposure)

    def where(self, mask: Array) -> Self:
        if mask.all():
            return self
        parts = [getattr(self, field.name) for field in fields(self)]
        return type(self)(*(_filter(part, mask) for part in parts))

    @property
    def unlabelled(self) -> Array:
        missing = np.isnan(self.y)
        return np.asarray(missing if missing.ndim == 1 else missing.all(1))

    @property
    def exposures(self) -> Array:
        """1 where none is stated."""
        return np.ones(len(self)) if self.exposure is None else self.exposure

    @property
    def is_usable(self) -> Array:
        """Which rows have a target, a weight and an exposure."""
        return np.asarray(~self.unlabelled & (self.weight > 0) & (self.exposures > 0))

    def usable(self) -> Self:
        return self.where(self.is_usable)

    def output(self, place: int) -> Self:
        """With one of several outputs. A batch that was read without targets stays as it is."""
        return self if self.y.ndim == 1 else replace(self, y=self.y[:, place].copy())

    def having(self, place: int) -> Self:
        """Only the rows that have this output."""
        return self.output(place).usable()


def read_batches(
    source: Source,
    columns: Sequence[str],
    roles: Roles,
    runner: Runner,
) -> Shards[Batch]:
    if isinstance(roles.by, str) and source.kinds.get(roles.by) is Kind.INSTANT:
        # A feature such as 2024Q1 is read as a date, but its groups keep their names.
        source = source.with_written_copy(roles.by, "__by__")
        roles = replace(roles, by="__by__")
    wanted = list(dict.fromkeys([*columns, *roles.names, *roles.order_by]))
    source = roles.expected_of(source).with_labels(names_among(roles.groups, roles.by))
    if not wanted:
        # A table without columns forgets its length. One that is not in use might be unreadable.
        wanted = ["__any__"]
        source = source.with_written_copy(next(iter(source.kinds or source.names)), *wanted)

    def annotate(block: Block) -> Batch:
        start, table = block
        n = len(table)

        def take(role: str | Column) -> Column:
            return table[role] if isinstance(role, str) else role.slice(start, n)

        position = np.arange(start, start + n)
        batch = Batch(table, position, np.zeros(n), np.ones(n), position, np.zeros(n), None)
        if isinstance(roles.y, Outputs):
            outputs = zip(*roles.y, strict=True)
            ys = [numbers(take(column), target_label(name)) for name, column in outputs]
            batch = replace(batch, y=np.stack(ys, 1))
        elif roles.classes is not None:
            y = roles.classes.codes(take(roles.y), target_label(roles.y), roles.skips_other_classes)
            batch = replace(batch, y=y)
        elif roles.y is not None:
            batch = replace(batch, y=numbers(take(roles.y), target_label(roles.y), _OR_CLASSIFY))
        if isinstance(stated := roles.noise_variance, float):
            batch = replace(batch, noise=_variances(pa.repeat(stated, n), batch))
        elif stated is not None:
            batch = replace(batch, noise=_variances(take(stated), batch))
        if (over := roles.exposure) is not None:
            column = pa.repeat(over, n) if isinstance(over, float) else take(over)
            batch = replace(batch, exposure=_exposures(column, batch, roles))
        if roles.sample_weight is not None:
            batch = replace(batch, weight=_weights(take(roles.sample_weight)))
        if roles.chosen is not None:
            batch = replace(batch, weight=batch.weight * _weights(take(roles.chosen)))
        if roles.groups is not None:
            batch = replace(batch, group=_groups(take(roles.groups)))
        if roles.order_by:
            batch = replace(batch, time=_times(table, roles.order_by, roles.undated))
        return batch if roles.by is None else replace(batch, by=take(roles.by))

    batches = source.read(wanted, runner).map(annotate)
    return batches if source.files else batches.on(runner)


def count_classes(source: Source, y: str | Column, runner: Runner) -> Classes:
    """One pass over the labels."""
    name = target_label(y)
    batches = read_batches(with_classes(source, y), [], Roles(by=y), runner)
    return Classes.count(batches.map(lambda batch: Classes.tally(batch.by, name)), name)


def target_label(y: object) -> str:
    return f"the target {y!r}" if isinstance(y, str) else "the target y"


def _filter(part: Any, mask: Array) -> Any:
    if part is None:
        return None
    return part[mask] if isinstance(part, np.ndarray) else part.filter(mask)


def _weights(column: Column) -> Array:
    weight = numbers(column, "sample_weight")
    if not (weight >= 0).all():
        raise ValueError(
            "sample_weight has a negative or missing value. Give every row a weight of 0 or more."
        )
    return weight


def _variances(column: Column, batch: Batch) -> Array:
    variances = numbers(column, "noise_variance")
    if (wrong := ~(variances >= 0) & ~batch.unlabelled).any():
        row = wrong.argmax()
        raise ValueError(
            f"Row {batch.position[row]} has noise_variance {variances[row]:g}. "
            "Give every row a variance of 0 or more: the square of its standard error."
        )
    return np.asarray(np.nan_to_num(variances).clip(min=0))


def _exposures(column: Column, batch: Batch, roles: Roles) -> Array:
    """A row without a target needs none."""
    name = f"the exposure {roles.exposure!r}" if isinstance(roles.exposure, str) else "exposure"
    exposure = numbers(column, name)
    if (wrong := ~(exposure >= 0) & ~batch.unlabelled).any():
        row = wrong.argmax()
        found = "missing" if np.isnan(exposure[row]) else f"{exposure[row]:g}"
        raise ValueError(
            f"In row {batch.position[row]}, {name} is {found}. Give every row an exposure of 0 or more."
        )
    if (wrong := (exposure == 0) & (batch.output(0).y > 0)).any():
        row = wrong.argmax()
        raise ValueError(
            f"In row {batch.position[row]}, {name} is 0, but {target_label(roles.y)} is positive. "
            "No event can happen at zero exposure: correct or remove the row."
        )
    return np.asarray(np.nan_to_num(exposure).clip(min=0))


def _groups(column: Column) -> Array:
    if column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False).any():
        raise ValueError(
            "groups has a missing value. Give every row a group. A group may have a single row."
        )
    distinct, index = labels(column, "groups")
    # By meaning, so that the split is the same whether a code comes as "007" or as 7.
    return fingerprints([label and meaning(label) for label in distinct], index)


def _times(table: pa.Table, names: tuple[str, ...], undated: tuple[float, float] | None) -> Array:
    """Seconds for a timestamp or for (year, month, ...), and otherwise the column's numbers."""
    first = decoded(table[names[0]])
    label = f"order_by column {names[0]!r}"
    if len(names) > 1:
        parts = np.stack([numbers(table[name], f"order_by column {name!r}") for name in names])
        time = _calendar_seconds(parts, names)
    elif is_instant(first.type):
        time, _ = instants(first, label, getattr(first.type, "tz", None))
    else:
        time = numbers(first, label)
    if np.isnan(time).any():
        raise ValueError(
            f"order_by={names} has a missing value. Give every row a time, or filter those out."
        )
    return time if undated is None else np.where(time >= undated[0], undated[1], time)


def _calendar_seconds(parts: Array, names: tuple[str, ...]) -> Array:
    """Seconds since 1970 from (parts, n) numbers, with NaN where any part is missing."""
    ranges = zip(parts, _CALENDAR_RANGES, strict=False)
    outside = any(((part < low) | (part > high)).any() for part, (low, high) in ranges)
    if outside or len(parts) > len(_CALENDAR_RANGES):
        raise ValueError(
            "Several order_by columns must be year, month, day, hour, minute and second, as far "
            f"as they go. {names} are out of those ranges: combine them into one column."
        )
    months = 12 * (parts[0] - 1970) + parts[1] - 1
    starts = np.nan_to_num(months).astype(np.int64).astype("datetime64[M]").astype("datetime64[s]")
    seconds = np.where(np.isnan(months), np.nan, starts.astype(np.float64))
    within_month = zip(parts[2:], _CALENDAR_RANGES[2:], CALENDAR_SECONDS[2:], strict=False)
    for part, (low, _), unit in within_month:
        seconds += (part - low) * unit
    return np.asarray(seconds)
