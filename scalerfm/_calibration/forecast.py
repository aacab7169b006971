"""A prediction on its way from the posterior to its quantiles."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from scalerfm._posteriors.base import Moments, Posterior, over_shared_queries, trust, usual_novelty, visiting_order
from scalerfm._settings import Settings
from scalerfm._training import Training
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import sample


@dataclass(frozen=True)
class Forecast:
    """For n rows, in standardised units."""

    rows: Rows
    moments: Moments
    trust: Tensor
    # Both are the posterior's sd of a new observation, until a noise model replaces them.
    sd: Tensor
    scale: Tensor  # of the bulk of the errors: under heavy tails, well below the sd
    blind: bool  # to the row's coordinates, by which a model of the spread would memorise the past's episodes

    @classmethod
    def of(cls, rows: Rows, moments: Moments, usual: float, blind: bool) -> Self:
        return cls(rows, moments, trust(moments.novelty, usual), moments.total.sqrt(), moments.total.sqrt(), blind)

    @property
    def inputs(self) -> Tensor:
        """What the noise model and the quantiles may depend on."""
        moments = self.moments
        summary = torch.stack(
            [moments.total.log(), (moments.novelty + 1e-9).log(), moments.mean, (3 * moments.mean).asinh()], 1
        )
        return torch.cat([summary, moments.clues, self.rows.x[:, : 0 if self.blind else None]], 1)

    @property
    def z(self) -> Tensor:
        return (self.rows.y - self.moments.mean) / self.scale

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(
            self.rows[rows], self.moments[rows], self.trust[rows], self.sd[rows], self.scale[rows], self.blind
        )


@dataclass(frozen=True)
class Rehearsal:
    """Leave-one-out forecasts of the tuning rows, followed by those of a sample of the training rows."""

    forecast: Forecast
    n_tuning: int
    before: Tensor | None
    usual: float

    @classmethod
    def run(cls, posterior: Posterior, training: Training, n_rows: int, settings: Settings) -> Self:
        rows = Rows.concatenate([training.tuning, sample(training.shards, n_rows, settings.seed("rehearsal"))])
        visited = rows[order := visiting_order(posterior, rows)]
        parts = over_shared_queries(posterior, visited, training.cutoffs(visited), posterior.rehearse, settings)
        moments, before = Moments.concatenate(parts)[order.argsort()], training.cutoffs(rows)
        usual = usual_novelty(moments.novelty)
        return cls(Forecast.of(rows, moments, usual, settings.blind_spread), len(training.tuning), before, usual)
