"""Varying noise: a kernel model of the log variance, fitted to leave-one-out residuals.

The loss is a Student-t's, so that one wild residual does not widen its whole neighbourhood. That gives the
scale of the bulk of the errors. A variance must also answer for the rare large ones, such as a repeated row
whose target differs after all. So it mixes that scale with the posterior's variance and with a constant, in
the proportions that maximise the normal likelihood.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._noise.basis import KernelBasis
from scalerfm._noise.forecast import Forecast, LeaveOneOut
from scalerfm_solvers._machine import Array, compiled

_DEGREES_OF_FREEDOM = 8
# The least and the greatest factor on the posterior's sd. Without a floor, repeated rows drive it to zero.
_FLOOR, _LOG_CEILING = 0.02, math.log(50)


@dataclass(frozen=True)
class NoiseModel:
    basis: KernelBasis
    level: float  # undoes the standardising of the residuals
    mixture: Tensor  # the weights of `_components` in the variance

    @classmethod
    def fit(cls, rehearsal: LeaveOneOut, generator: torch.Generator) -> Self:
        forecast, inputs = rehearsal.forecast, rehearsal.forecast.inputs.float()
        level = max(float(forecast.z.abs().mean()), 1e-6)
        objective = StudentT(forecast.z.float() / level)
        basis = KernelBasis.start(inputs, 1, generator).fit(inputs, rehearsal.n_tuning, objective, generator)
        scale = level * forecast.sd * _factor(basis(forecast.inputs)[:, 0])
        return cls(basis, level, _mix(_components(scale, forecast), (forecast.rows.y - forecast.moments.mean).square()))

    def __call__(self, forecast: Forecast) -> Forecast:
        """Beyond the data the model fades out, and the posterior's own variance stands."""
        scale = self.level * forecast.sd * _factor(self.basis(forecast.inputs)[:, 0])
        variance = _components(scale, forecast) @ self.mixture.to(scale)
        own, trust = forecast.moments.total, forecast.trust
        return replace(forecast, sd=own.lerp(variance, trust).sqrt(), scale=own.lerp(scale.square(), trust).sqrt())


@dataclass(frozen=True)
class StudentT:
    """The negative log density of z, at the scale `_factor` of the model's output."""

    z: Tensor

    def losses(self, rows: Tensor | slice, out: Tensor, sizes: Tensor | float = 1.0) -> Tensor:
        nu, scale = _DEGREES_OF_FREEDOM, _factor(out) * sizes
        return scale.log() + (nu + 1) / 2 * ((self.z[rows] / scale).square() / nu).log1p()

    def slopes(self, rows: Tensor, out: Tensor) -> Tensor:
        nu, scale = _DEGREES_OF_FREEDOM, _factor(out)
        squared = (self.z.index_select(0, rows) / scale).square_()
        at_log_scale = nu * (1 - squared) / (nu + squared)
        return at_log_scale * (1 - _FLOOR / scale) * (out <= _LOG_CEILING)

    def slopes_on_host(self, rows: Array, out: Array) -> Array:
        return _student_t_slopes(self.z.numpy(), rows, out)

    def judge(self, out: Tensor) -> Tensor:
        sizes = torch.logspace(-1, 1, 41, device=out.device)[:, None]
        return self.losses(slice(out.shape[1]), out, sizes).mean(1).min()


@compiled
def _student_t_slopes(z: Array, rows: Array, out: Array) -> Array:
    nu, slopes = _DEGREES_OF_FREEDOM, np.zeros_like(out)
    for i, row in enumerate(rows):
        if not out[0, i] > _LOG_CEILING:
            scale = _FLOOR + math.exp(out[0, i])
            squared = (z[row] / scale) ** 2
            slopes[0, i] = nu * (1 - squared) / (nu + squared) * (1 - _FLOOR / scale)
    return slopes


def _components(scale: Tensor, forecast: Forecast) -> Tensor:
    return torch.stack([scale.square(), scale * forecast.sd, forecast.moments.total, torch.ones_like(scale)], 1)


def _mix(components: Tensor, squared: Tensor) -> Tensor:
    """Variance components by maximum likelihood, with multiplicative updates that keep them positive."""
    squared = squared + 1e-24
    weights = squared.mean() / components.mean(0) / components.shape[1]
    by_component = components.T.contiguous()
    for _ in range(100):
        precision = torch.mv(components, weights).reciprocal_()
        expected = torch.mv(by_component, precision)
        weights = torch.mv(by_component, precision.square_().mul_(squared)).div_(expected).sqrt_().mul_(weights)
    return weights


def _factor(out: Tensor) -> Tensor:
    return _FLOOR + out.clamp(max=_LOG_CEILING).exp()
