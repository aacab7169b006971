"""The rows that a model learns from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from torch import Tensor

from scalerfm._encoding.splits import Horizon
from scalerfm._encoding.strata import Strata
from scalerfm_solvers._shards import Rows, Shards

LEAST_TUNING_ROWS = 10  # arbitrary: fewer cannot choose between models


@dataclass(frozen=True)
class Training:
    shards: Shards[Rows]  # every parameter is fitted to these,
    tuning: Rows  # and every choice between models is made on a sample of the others
    everything: Shards[Rows]  # both: a posterior is conditioned on all
    n_rows: int
    mean_weight: float = 1.0  # by which the user's weights were divided
    horizon: Horizon | None = None
    n_levels: tuple[int, ...] = ()  # of each column of Rows.levels
    grouped: bool = False  # by the user
    strata: Strata | None = None  # if y is a class
    noise_unit: float | None = None  # the variance of a row of weight 1, if the noise is known
    least_rows: int = 1  # behind whatever the model stores of them

    @property
    def can_tune(self) -> bool:
        return len(self.tuning) >= LEAST_TUNING_ROWS

    def cutoffs(self, rows: Rows) -> Tensor | None:
        return None if self.horizon is None else self.horizon.cutoffs(rows)

    def map(self, function: Callable[[Rows], Rows]) -> Self:
        return replace(
            self,
            shards=self.shards.map(function),
            tuning=function(self.tuning),
            everything=self.everything.map(function),
        )

    def having(self, place: int) -> Self:
        """For one of several outputs."""
        return self._filtered(partial(Rows.having, place=place))

    def with_outputs(self, places: tuple[int, ...]) -> Self:
        return self._filtered(partial(Rows.with_outputs, places=places))

    def complete(self) -> Self:
        """Only the rows that have every output."""
        return self._filtered(lambda rows: rows[~rows.y.isnan().any(1)])

    def _filtered(self, function: Callable[[Rows], Rows]) -> Self:
        own = self.map(function)
        return replace(own, n_rows=own.everything.reduce(len))
