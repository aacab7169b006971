"""Blocks of raw columns, each row with its target, weight, group and time."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.exceptions import DataConversionWarning

from scalerfm._tables.parquet import Block
from scalerfm._tables.source import Source, is_dask, is_dask_frame, to_arrow, untracked
from scalerfm._tables.values import Column, fingerprints, instants, is_instant, numbers
from scalerfm_solvers._machine import Array, warn
from scalerfm_solvers._shards import Runner, Shards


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
        return Batch, (self.columns.take(rows), self.position, self.y, self.weight, self.group, self.time, by)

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

    @classmethod
    def resolve(cls, source: Source, order_by: tuple[str, ...] = (), **given: Any) -> Self:
        source.require(order_by, "order_by")
        return cls(order_by=order_by, **{role: _resolve(source, role, value) for role, value in given.items()})

    @property
    def names(self) -> list[str]:
        return [each for each in (self.y, self.sample_weight, self.groups, self.by) if isinstance(each, str)]


def attach_lazy_values(data: Any, **roles: Any) -> tuple[Any, dict[str, Any]]:
    """Values that come as a Dask Series become a column of their Dask DataFrame, so that no process holds them."""
    for role, values in roles.items():
        if is_dask(values) and is_dask_frame(data):
            from scalerfm_dask._frames import with_values

            data, roles[role] = with_values(data, values, f"__{role}__"), f"__{role}__"
    return data, roles


def read_batches(source: Source, columns: Sequence[str], roles: Roles, runner: Runner) -> Shards[Batch]:
    # A table without columns forgets its length.
    wanted = list(dict.fromkeys([*columns, *roles.names, *roles.order_by])) or source.names[:1]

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
            batch = replace(batch, time=_times(table, roles.order_by))
        return batch if roles.by is None else replace(batch, by=take(roles.by))

    source = source.with_labels(
        [each for each in (roles.groups, roles.by) if isinstance(each, str) and each not in columns]
    )
    batches = source.read(wanted, runner).map(annotate)
    return batches if source.files else batches.on(runner)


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
            raise ValueError(f"{role} must be a column name or one value a row. Got shape {value.shape}.")
    if len(value) != source.n_rows:
        raise ValueError(f"{role} has {len(value):,} values for {source.n_rows:,} rows. Give one value a row.")
    return to_arrow(value, role)


def _filter(part: Any, mask: Array) -> Any:
    if part is None:
        return None
    return part[mask] if isinstance(part, np.ndarray) else part.filter(mask)


def _weights(column: Column) -> Array:
    weight = numbers(column, "sample_weight")
    if not (weight >= 0).all():
        raise ValueError("sample_weight has a negative or missing value. Give every row a weight of 0 or more.")
    return weight


def _groups(column: Column) -> Array:
    if column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False).any():
        raise ValueError("groups has a missing value. Give every row a group, its own if need be.")
    return fingerprints(column, "groups")


def _times(table: pa.Table, names: tuple[str, ...]) -> Array:
    """Seconds for a timestamp or for (year, month, ...) columns, and otherwise the column's own numbers."""
    first, label = table[names[0]], f"order_by column {names[0]!r}"
    if len(names) > 1:
        parts = np.stack([numbers(table[name], f"order_by column {name!r}") for name in names])
        time = _calendar_seconds(parts, names)
    elif is_instant(first.type):
        time, _ = instants(first, label, getattr(first.type, "tz", None))
    else:
        time = numbers(first, label)
    if np.isnan(time).any():
        raise ValueError(f"order_by={names} has a missing value. Give every row a time, or filter those out.")
    return time


def _calendar_seconds(parts: Array, names: tuple[str, ...]) -> Array:
    ranges = [(1, 9999), (1, 12), (1, 31), (0, 24), (0, 59), (0, 60)]
    if len(parts) > 6 or any(((p < low) | (p > high)).any() for p, (low, high) in zip(parts, ranges, strict=False)):
        raise ValueError(
            f"Several order_by columns must be year, month, day, hour, minute and second, as far as they go. "
            f"{names} are out of those ranges: combine them into one column."
        )
    months = np.nan_to_num(12 * (parts[0] - 1970) + parts[1] - 1).astype(np.int64).astype("datetime64[M]")
    seconds = months.astype("datetime64[s]").astype(np.float64) + 0 * (parts[0] + parts[1])
    for part, (low, _), unit in zip(parts[2:], ranges[2:], (86400, 3600, 60, 1), strict=False):
        seconds += (part - low) * unit
    return np.asarray(seconds)
