"""A prediction on its way from the posterior to its quantiles."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from scalerfm._encoding import Training
from scalerfm._posteriors import ByRow, Moments, Posterior, novelty_threshold_of, over_shared_queries, trust
from scalerfm._runtime import Settings
from scalerfm_solvers._shards import Rows, sample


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
    def of(cls, rows: Rows, moments: Moments, novelty_threshold: float, blind: bool) -> Self:
        """A ``blind`` one leaves out the row's coordinates, by which a model of the spread would memorise the past."""
        total, mean = moments.total, moments.mean
        summary = torch.stack([total.log(), (moments.novelty + 1e-9).log(), mean, (3 * mean).asinh()], 1)
        inputs, sd = torch.cat([summary, moments.error_features, rows.x[:, : 0 if blind else None]], 1), total.sqrt()
        return cls(rows, moments, trust(moments.novelty, novelty_threshold), sd, sd, inputs)

    @property
    def z(self) -> Tensor:
        return (self.rows.y - self.moments.mean) / self.scale


@dataclass(frozen=True)
class LeaveOneOut:
    """Leave-one-out forecasts of the tuning rows, followed by those of a sample of the training rows."""

    forecast: Forecast
    n_tuning: int
    before: Tensor | None
    novelty_threshold: float

    @classmethod
    def run(cls, posterior: Posterior, training: Training, n_rows: int, settings: Settings) -> Self:
        rows = Rows.concatenate([training.tuning, sample(training.shards, n_rows, settings.seed("rehearsal"))])
        moments = over_shared_queries(posterior, rows, training.horizon, posterior.leave_one_out, settings)
        before = training.cutoffs(rows)
        novelty_threshold = novelty_threshold_of(moments.novelty)
        return cls(
            Forecast.of(rows, moments, novelty_threshold, settings.blind_spread),
            len(training.tuning),
            before,
            novelty_threshold,
        )
