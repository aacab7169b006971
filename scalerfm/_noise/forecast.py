"""A prediction on its way from the posterior to its quantiles."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from scalerfm._encoding import Training, microaggregated
from scalerfm._noise.basis import KernelBasis
from scalerfm._noise.options import BasisOptions
from scalerfm._posteriors import (
    ByRow,
    Moments,
    novelty_threshold_of,
    trust,
)
from scalerfm_solvers._shards import Rows

_MOMENT_INPUTS = 4  # the first of `Forecast.inputs`


@dataclass(frozen=True)
class Forecast(ByRow):
    """For n rows, in standardised units."""

    rows: Rows
    moments: Moments
    trust: Tensor
    # Both are the posterior's sd of a new observation, until a noise model replaces them.
    sd: Tensor
    scale: Tensor  # of the bulk of the errors: under heavy tails, well below the sd
    inputs: Tensor  # (n, f) what the noise model and the quantiles may depend on

    @classmethod
    def of(
        cls, rows: Rows, moments: Moments, novelty_threshold: float, with_coordinates: bool
    ) -> Self:
        """By the rows' coordinates, a model of the spread can memorise episodes of the past."""
        total = moments.total
        log_novelty = (moments.novelty + 1e-9).log()
        summary = torch.stack(
            [total.log(), log_novelty, moments.mean, (3 * moments.mean).asinh()], 1
        )
        inputs = [summary, moments.error_features]
        if with_coordinates:
            inputs.append(rows.x)
        sd = total.sqrt()
        trusted = trust(moments.novelty, novelty_threshold)
        return cls(rows, moments, trusted, sd, sd, torch.cat(inputs, 1))

    @property
    def inputs_without_moments(self) -> Tensor:
        """A left-out mean falls as the row's own target rises, so a model of the target must not see it."""
        return self.inputs[:, _MOMENT_INPUTS:]

    @property
    def z(self) -> Tensor:
        return (self.rows.y - self.moments.mean) / self.scale


@dataclass(frozen=True)
class LeaveOneOut:
    """Forecasts of rows from all the others: of the tuning rows, then of some training rows."""

    forecast: Forecast
    n_tuning: int
    before: Tensor | None  # each row's cutoff in time
    novelty_threshold: float
    least_rows: int = 1  # behind whatever is stored of them
    options: BasisOptions = field(default_factory=BasisOptions)  # of the models fitted to them

    @classmethod
    def of(cls, rows: Rows, moments: Moments, training: Training, with_coordinates: bool) -> Self:
        if training.noise_unit is not None:
            moments = moments.weighed(rows.weight)
        threshold = novelty_threshold_of(microaggregated(moments.novelty, training.least_rows))
        forecast = Forecast.of(rows, moments, threshold, with_coordinates)
        held_out = cls(
            forecast, len(training.tuning), training.cutoffs(rows), threshold, training.least_rows
        )
        return held_out if training.noise_unit is not None else held_out.by_weight()

    def __len__(self) -> int:
        return len(self.forecast.rows)

    def at(self, marks: Tensor) -> Self:
        chosen = self._at(marks.nonzero()[:, 0])
        return replace(chosen, n_tuning=int(marks[: self.n_tuning].sum()))

    def basis(self, inputs: Tensor, outputs: int, generator: torch.Generator) -> KernelBasis:
        """An untrained model of these rows' inputs. A row that `by_weight` has repeated counts once."""
        if self.least_rows == 1:
            return KernelBasis.start(inputs, outputs, self.options, generator)
        _, repeats = self.forecast.rows.position.unique_consecutive(return_counts=True)
        distinct = inputs[repeats.cumsum(0) - 1]
        return KernelBasis.start_on_averages(
            distinct, outputs, self.least_rows, self.options, generator
        )

    def by_weight(self) -> Self:
        """With as many rows, each as often as its weight says, so that what follows need not weigh them."""
        weight = self.forecast.rows.weight
        tuning = _resampled(weight[: self.n_tuning])
        return self._at(torch.cat([tuning, self.n_tuning + _resampled(weight[self.n_tuning :])]))

    def _at(self, places: Tensor) -> Self:
        before = None if self.before is None else self.before[places]
        return replace(self, forecast=self.forecast[places], before=before)


def _resampled(weight: Tensor) -> Tensor:
    """Systematic resampling (Kitagawa, 1996). Equal weights give each place once."""
    midpoints = torch.arange(len(weight), dtype=weight.dtype, device=weight.device) + 0.5
    return torch.searchsorted(weight.cumsum(0), midpoints * weight.mean())
