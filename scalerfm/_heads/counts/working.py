"""Amounts as a regression with known noise: one step of Laplace's method.

A row with amount y, whose mean is thought to be μ with a relative variance v, has the working response

    z = log μ + (y - μ) / μ,    of variance v.

That is unbiased, but overshoots where y is many times μ. So μ first moves towards y, as far as the
row's own evidence outweighs the doubt τ² about it: by τ² / (τ² + v). A large count then gives about
its logarithm, and a rare event leaves μ as it is.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scalerfm._heads.counts.dispersion import Dispersion
from scalerfm_solvers._shards import Rows


@dataclass(frozen=True)
class Working:
    dispersion: Dispersion
    doubt: float  # τ²
    centre: float  # the GP's targets are (z - centre) / spread
    spread: float
    usual_variance: float  # the harmonic mean of the rows' v
    unit: float  # the v of a row of weight 1

    def __call__(self, rows: Rows, usual: Tensor, log_rate: Tensor) -> Rows:
        """Encoded rows as the GP takes them, about these log rates."""
        observed = rows.y / usual
        rate = log_rate.exp()
        rate = rate.lerp(observed, self.doubt / (self.doubt + self._variance(usual, rate)))
        rate = rate.clamp_min(1e-30)
        z = rate.log() + observed / rate - 1
        weight = rows.weight * self.unit / self._variance(usual, rate)
        return replace(rows, y=self.standardise(z), weight=weight, baseline=torch.zeros_like(z))

    def standardise(self, log_rate: Tensor) -> Tensor:
        return (log_rate - self.centre) / self.spread

    def _variance(self, usual: Tensor, rate: Tensor) -> Tensor:
        return self.dispersion.own_variance(usual, rate) + self.dispersion.excess
