"""Blocks of raw columns, each row with its target, weight, group and time."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.exceptions import DataConversionWarning

from scalerfm._tables.conversion import to_arrow, untracked
from scalerfm._tables.levels import meaning
from scalerfm._tables.opening import is_dask, is_dask_frame
from scalerfm._tables.parquet import Block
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
from scalerfm_solvers._machine import Array, warn
from scalerfm_solvers._shards import Runner, Shards

# Of several `order_by` columns: the range of each from year to second, and the seconds in each
# from the day on.
_CALENDAR_RANGES = [(1, 9999), (1, 12), (1, 31), (0, 24), (0, 59), (0, 60)]
_CALENDAR_SECONDS = (86_400, 3_600, 60, 1)


@dataclass(frozen=True)
class Batch:
    columns: pa.Table
    position: Array
    y: Array  # NaN where the target is missing
    weight: Array
    group: Array  # the position, when there are no groups
    time: Array
    by: Column | None  # the labels to calibrate or to report by

    def __len__(self) -> int:
        return len(self.position)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled slice of an Arrow column would carry the whole column."""
        rows = np.arange(len(self))
        by = None if self.by is None else self.by.take(rows)
        arrays = self.position, self.y, self.weight, self.group, self.time
        return Batch, (self.columns.take(rows), *arrays, by)

    def where(self, mask: Array) -> Self:
        if mask.all():
            return self
        parts = [getattr(self, field.name) for field in fields(self)]
        return type(self)(*(_filter(part, mask) for part in parts))

    def usable(self) -> Self:
        """Without the rows that have no target or no weight."""
        return self.where(~np.isnan(self.y) & (self.weight > 0))


@dataclass(frozen=True)
class Roles:
    """Each is the name of a column, an Arrow array with a value for every row, or None."""

    y: str | Column | None = None
    sample_weight: str | Column | None = None
    groups: str | Column | None = None
    by: str | Column | None = None
    order_by: tuple[str, ...] = ()
    undated: tuple[float, float] | None = None  # times from the first on are taken as the second

    @classmethod
    def resolve(cls, source: Source, order_by: tuple[str, ...] = (), **given: Any) -> Self:
        source.require(order_by, "order_by")
        resolved: dict[str, Any] = {role: _resolve(source, role, given[role]) for role in given}
        return cls(order_by=order_by, **resolved)

    @property
    def names(self) -> list[str]:
        return _names(self.y, self.sample_weight, self.groups, self.by)

    @property
    def numeric_names(self) -> list[str]:
        return _names(self.y, self.sample_weight)

    def expected_of(self, source: Source) -> Source:
        """The source, knowing which of its columns must be numbers or times."""
        source = source.expecting(Kind.NUMBER, self.numeric_names)
        return source.expecting(Kind.ORDERED, self.order_by)


def attach_lazy_values(data: Any, **roles: Any) -> tuple[Any, dict[str, Any]]:
    """A Dask Series becomes a column of its Dask DataFrame, so that no process holds its values."""
    for role, values in roles.items():
        if is_dask(values) and is_dask_frame(data):
            from scalerfm_dask._frames import with_values

            roles[role] = f"__{role}__"
            data = with_values(data, values, roles[role])
    return data, roles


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
    source = roles.expected_of(source).with_labels(_names(roles.groups, roles.by))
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
        if roles.y is not None:
            label = f"the target {roles.y!r}" if isinstance(roles.y, str) else "the target y"
            batch = replace(batch, y=numbers(take(roles.y), label))
        if roles.sample_weight is not None:
            batch = replace(batch, weight=_weights(take(roles.sample_weight)))
        if roles.groups is not None:
            batch = replace(batch, group=_groups(take(roles.groups)))
        if roles.order_by:
            batch = replace(batch, time=_times(table, roles.order_by, roles.undated))
        return batch if roles.by is None else replace(batch, by=take(roles.by))

    batches = source.read(wanted, runner).map(annotate)
    return batches if source.files else batches.on(runner)


def _names(*roles: str | Column | None) -> list[str]:
    return [role for role in roles if isinstance(role, str)]


def _resolve(source: Source, role: str, value: Any) -> str | Column | None:
    if value is None:
        return None
    if isinstance(value, str):
        source.require([value], "the target" if role == "y" else role)
        return value
    if not isinstance(value, Column) and not (hasattr(value, "iloc") and value.ndim == 1):
        value = np.asanyarray(untracked(value))
        if value.ndim == 2 and value.shape[1] == 1:
            value = value[:, 0]
            if role == "y":  # in scikit-learn's words, which its users filter by
                warn(
                    "A column-vector y was passed when a 1d array was expected. It was flattened.",
                    DataConversionWarning,
                )
        if value.ndim != 1:
            raise ValueError(
                f"{role} must be a column name or one value a row. Got shape {value.shape}."
            )
    if len(value) != source.n_rows:
        raise ValueError(
            f"{role} has {len(value):,} values for {source.n_rows:,} rows. Give one value a row."
        )
    return to_arrow(value, role)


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


def _groups(column: Column) -> Array:
    if column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False).any():
        raise ValueError("groups has a missing value. Give every row a group, its own if need be.")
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
    within_month = zip(parts[2:], _CALENDAR_RANGES[2:], _CALENDAR_SECONDS, strict=False)
    for part, (low, _), unit in within_month:
        seconds += (part - low) * unit
    return np.asarray(seconds)
