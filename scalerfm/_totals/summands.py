"""Where a total finds each row's key, weight, group and time."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from scalerfm._conformal import Errors
from scalerfm._models import Query
from scalerfm._setup import Schema
from scalerfm._tables import Batch, Kind, Roles, Source, names_among, numbers
from scalerfm_solvers._machine import Array

_UNNAMED_KEY = "key"
_LAZY_KEY = "__by__"  # the column that a Dask Series becomes


@dataclass(frozen=True)
class Summands:
    roles: Roles
    by: list[str]  # the keys' columns, unless they were given as values
    weight: str | Array | None

    @classmethod
    def of(
        cls, source: Source, schema: Schema, errors: Errors, by: Any, weights: Any, exposure: Any
    ) -> Self:
        names = _key_columns(source, by)
        source.require(names, "by")
        has_groups = errors.grouped and schema.groups_name in (*source.names, *source.table.index)
        roles = Roles.resolve(
            source,
            schema.order_by if errors.timed else (),
            groups=schema.groups_name if has_groups else None,
            by=None if names else by,
            exposure=exposure,
        )
        return cls(schema.with_exposure(roles, source), names, _weights(source, weights))

    def expected_of(self, source: Source) -> Source:
        """The source, knowing what these columns hold. Any other key is only copied."""
        source = self.roles.expected_of(source).with_labels(
            names_among(self.roles.groups, self.roles.by)
        )
        return source.expecting(Kind.NUMBER, [self.weight] if isinstance(self.weight, str) else [])

    @property
    def columns(self) -> list[str]:
        return [*self.by, self.weight] if isinstance(self.weight, str) else self.by

    @property
    def key_names(self) -> list[str]:
        is_unnamed = self.roles.by is not None or self.by == [_LAZY_KEY]
        return [_UNNAMED_KEY] if is_unnamed else self.by

    def keys(self, batch: Batch) -> dict[str, pa.ChunkedArray]:
        columns = [batch.columns[name] for name in self.by] if batch.by is None else [batch.by]
        return dict(zip(self.key_names, map(_plain, columns), strict=True))

    def weights(self, batch: Batch) -> Array:
        if self.weight is None:
            return np.ones(len(batch))
        if isinstance(self.weight, str):
            weights = numbers(batch.columns[self.weight], "weights")
        else:
            weights = numbers(pa.array(self.weight[batch.position]), "weights")
        if np.isnan(weights).any():
            raise ValueError(
                "weights has a missing value. Give every row a weight. A weight of 0 leaves a row out."
            )
        return weights


def with_groups_and_times(roles: Roles, query: Query, schema: Schema) -> Roles:
    """Those of the fit, if the rows have them all. They show which errors are shared, and their lack is no error."""
    if schema.groups_name is None and not schema.order_by:
        return roles
    try:
        own = Roles.resolve(query.source, schema.order_by, groups=schema.groups_name)
        sum(query.map("Reading", [], own, len))
    except (ValueError, TypeError):
        return roles
    return replace(roles, groups=own.groups, order_by=own.order_by)


def _weights(source: Source, weights: Any) -> str | Array | None:
    """Unlike a sample weight, one may be negative."""
    if weights is None:
        return None
    if isinstance(weights, str):
        source.require([weights], "weights")
        return weights
    values = np.asarray(weights)
    if values.shape != (source.n_rows,):
        raise ValueError(
            f"weights has shape {values.shape} for {source.n_rows:,} rows. "
            "Give a column name, or one value a row."
        )
    return values


def _key_columns(source: Source, by: Any) -> list[str]:
    """A list of text names columns, unless it has a value for each row and some are no column."""
    if isinstance(by, str):
        return [by]
    if not isinstance(by, list | tuple) or not all(isinstance(each, str) for each in by):
        return []
    are_values = len(by) == source.n_rows and not set(by) <= set(source.names)
    return [] if are_values else list(dict.fromkeys(by))


def _plain(column: Any) -> Any:
    """Without a dictionary, whose codes would differ from block to block."""
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
