"""What a column is for, other than being a feature: the target, the weights, the groups or the time."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from sklearn.exceptions import DataConversionWarning

from scalerfm._tables.classes import Classes
from scalerfm._tables.conversion import to_arrow, untracked
from scalerfm._tables.opening import is_dask, is_dask_frame
from scalerfm._tables.source import Source, listed
from scalerfm._tables.spellings import Kind
from scalerfm._tables.values import Column
from scalerfm_solvers._machine import warn

_MOST_OUTPUTS = 100  # arbitrary. Each adds 16 bytes to a row in the index, and has its own spread


class Outputs(NamedTuple):
    """Two or more targets."""

    names: tuple[str, ...]
    columns: tuple[str | Column, ...]


@dataclass(frozen=True)
class Roles:
    """Each is the name of a column, an Arrow array with a value for every row, or None."""

    y: str | Column | Outputs | None = None
    sample_weight: str | Column | None = None
    groups: str | Column | None = None
    by: str | Column | None = None
    noise_variance: str | Column | float | None = None
    exposure: str | Column | float | None = None
    order_by: tuple[str, ...] = ()
    undated: tuple[float, float] | None = None  # times from the first on are taken as the second
    classes: Classes | None = None  # if y holds labels
    skips_other_classes: bool = False  # whose rows then have no target, and are no error
    chosen: Column | None = None  # a mask: the other rows get no weight

    @classmethod
    def resolve(cls, source: Source, order_by: tuple[str, ...] = (), **given: Any) -> Self:
        source.require(order_by, "order_by")
        resolved: dict[str, Any] = {role: _resolve(source, role, given[role]) for role in given}
        return cls(order_by=order_by, **resolved)

    @property
    def target_names(self) -> list[str]:
        return names_among(*self.y.columns) if isinstance(self.y, Outputs) else names_among(self.y)

    @property
    def names(self) -> list[str]:
        others = self.sample_weight, self.groups, self.by, self.noise_variance, self.exposure
        return self.target_names + names_among(*others)

    @property
    def numeric_names(self) -> list[str]:
        targets = self.target_names if self.classes is None else []
        return targets + names_among(self.sample_weight, self.noise_variance, self.exposure)

    def expected_of(self, source: Source) -> Source:
        """The source, knowing which of its columns must be numbers or times."""
        if self.classes is not None:
            source = with_classes(source, self.y)
        source = source.expecting(Kind.NUMBER, self.numeric_names)
        return source.expecting(Kind.ORDERED, self.order_by)


def with_classes(source: Source, y: object) -> Source:
    """In a CSV file, labels that are plain numbers are read as numbers, as a frame would have them."""
    return source.expecting(Kind.COPIED, names_among(y))


def names_among(*roles: object) -> list[str]:
    return [role for role in roles if isinstance(role, str)]


def as_outputs(y: Any) -> Any:
    """A regression's list of names, frame or matrix as `Outputs`. Any other y stays as it is."""
    if isinstance(y, Outputs):
        return y
    if isinstance(y, list | tuple) and y and all(isinstance(name, str) for name in y):
        names, columns = list(y), list(y)
    elif isinstance(y, pa.Table):
        names, columns = y.column_names, y.columns
    elif hasattr(y, "columns") and len(y.columns) > 1:
        names = list(map(str, y.columns))
        _check_outputs(names)
        columns = [y[name] for name in y.columns]
    elif isinstance(y, list | tuple) or getattr(y, "ndim", 1) == 2:
        matrix = np.asanyarray(untracked(y))
        if matrix.ndim != 2 or matrix.shape[1] < 2:
            return y
        names, columns = [f"y{place}" for place in range(matrix.shape[1])], list(matrix.T)
    else:
        return y
    _check_outputs(names)
    return columns[0] if len(names) == 1 else Outputs(tuple(names), tuple(columns))


def attach_lazy_values(data: Any, **roles: Any) -> tuple[Any, dict[str, Any]]:
    """A Dask Series becomes a column of its Dask DataFrame, so that no process holds its values."""
    for role, values in roles.items():
        if isinstance(values, Outputs):
            columns = {f"{role}{place}": each for place, each in enumerate(values.columns)}
            data, columns = attach_lazy_values(data, **columns)
            roles[role] = values._replace(columns=tuple(columns.values()))
        elif is_dask(values) and is_dask_frame(data):
            from scalerfm_dask._frames import with_values

            roles[role] = f"__{role}__"
            data = with_values(data, values, roles[role])
    return data, roles


def _check_outputs(names: list[str]) -> None:
    if len(names) > _MOST_OUTPUTS:
        raise ValueError(
            f"y has {len(names):,} outputs, and the limit is {_MOST_OUTPUTS}. "
            "If it holds a label for each row, use RFMGPClassifier."
        )
    if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise ValueError(
            f"y names {listed(repeated)} more than once. Give each output once or, if y holds a "
            "label for each row, use RFMGPClassifier."
        )


def _resolve(source: Source, role: str, value: Any) -> Any:
    if value is None or isinstance(value, Classes):
        return value
    if isinstance(value, Outputs):
        return value._replace(columns=tuple(_resolve(source, role, each) for each in value.columns))
    if isinstance(value, str):
        source.require([value], "the target" if role == "y" else role)
        return value
    if role in ("noise_variance", "exposure") and isinstance(value, Real):
        return float(value)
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
