"""The rows that a model learns from."""

from dataclasses import dataclass

from torch import Tensor

from scalerfm._encoding.splits import Horizon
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

    @property
    def can_tune(self) -> bool:
        return len(self.tuning) >= LEAST_TUNING_ROWS

    def cutoffs(self, rows: Rows) -> Tensor | None:
        return None if self.horizon is None else self.horizon.cutoffs(rows)
