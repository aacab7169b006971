"""What `explain` returns."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from scalerfm._tables import (
    Column,
    content,
    is_instant,
    is_number,
    is_vector,
    labels,
    listed,
    numbers,
)
from scalerfm_solvers._machine import Array


@dataclass(frozen=True, eq=False)
class Explanation:
    """Shapley values in the target's units. A row's values and its base value sum to its prediction."""

    __module__ = "scalerfm"  # which is what a pickle names

    values: Array  # (n, input columns)
    base_values: Array  # (n,) the mean prediction over the background
    feature_names: list[str]
    data: pa.Table  # the rows' own values
    # Of several outputs or of classes. The values and the base values then have a last axis for them.
    output_names: list[str] | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Self:
        """Rows by place, slice or mask. One row stays a table of one row."""
        places = np.atleast_1d(np.arange(len(self))[rows])
        return replace(
            self,
            values=self.values[places],
            base_values=self.base_values[places],
            data=self.data.take(places),
        )

    def output(self, name: object) -> Self:
        """For one output, or for one class's probability."""
        if str(name) not in (names := self.output_names or []):
            raise ValueError(
                f"The explanation has no output {name!r}. It has {listed(names) or 'only one'}."
            )
        place = names.index(str(name))
        return replace(
            self,
            values=self.values[..., place],
            base_values=self.base_values[:, place],
            output_names=None,
        )

    def __repr__(self) -> str:
        return f"Explanation({len(self):,} rows, {len(self.feature_names):,} columns)"

    def to_shap(self) -> Any:
        """A `shap.Explanation`, for the plots of that package."""
        try:
            import shap
        except ImportError as error:
            raise ImportError("This needs SHAP. Install it with `pip install shap`.") from error

        shown = np.empty(self.values.shape[:2], object)
        for place, column in enumerate(self.data.columns):
            shown[:, place] = _displayed(column)
        return shap.Explanation(
            self.values,
            base_values=self.base_values,
            data=np.stack([_ordered(column) for column in self.data.columns], 1),
            display_data=shown,
            feature_names=self.feature_names,
            output_names=self.output_names,
        )


def _displayed(column: Column) -> Array:
    if is_vector(column.type):
        return np.full(len(column), "[...]", object)
    if is_number(column.type):
        return numbers(column, "the data")
    distinct, index = labels(column, "the data")
    return np.array(["null" if label is None else label for label in distinct], object)[index]


def _ordered(column: Column) -> Array:
    """What SHAP colours and places a point by."""
    if is_vector(column.type):
        return np.full(len(column), np.nan)
    if is_number(column.type):
        return numbers(column, "the data")
    if is_instant(column.type):
        return content(column, "the data")
    return labels(column, "the data")[1].astype(np.float64)
