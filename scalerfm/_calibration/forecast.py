"""A prediction on its way from the posterior to its quantiles."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from scalerfm._posteriors.base import ByRow, Moments, Posterior, trust, usual_novelty
from scalerfm._posteriors.queries import over_shared_queries
from scalerfm._settings import Settings
from scalerfm._training import Training
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import sample


@dataclass(frozen=True)
class Forecast(ByRow):
    """For n rows, in standardised units."""

    rows: Rows
    moments: Moments
    trust: Tensor
    # Both are the posterior's sd of a new observation, until a noise model replaces them.
    sd: Tensor
    scale: Tensor  # of the bulk of the errors: under heavy tails, well below the sd
    inputs: Tensor  # what the noise model and the quantiles may depend on

    @classmethod
    def of(cls, rows: Rows, moments: Moments, usual: float, blind: bool) -> Self:
        """A ``blind`` one leaves out the row's coordinates, by which a model of the spread would memorise the past."""
        total, mean = moments.total, moments.mean
        summary = torch.stack([total.log(), (moments.novelty + 1e-9).log(), mean, (3 * mean).asinh()], 1)
        inputs, sd = torch.cat([summary, moments.clues, rows.x[:, : 0 if blind else None]], 1), total.sqrt()
        return cls(rows, moments, trust(moments.novelty, usual), sd, sd, inputs)

    @property
    def z(self) -> Tensor:
        return (self.rows.y - self.moments.mean) / self.scale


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
        moments = over_shared_queries(posterior, rows, training.horizon, posterior.rehearse, settings)
        before = training.cutoffs(rows)
        usual = usual_novelty(moments.novelty)
        return cls(Forecast.of(rows, moments, usual, settings.blind_spread), len(training.tuning), before, usual)
