"""Varying noise: a kernel model of the log variance, fitted to leave-one-out residuals.

The loss is a Student-t's, so that one wild residual does not widen its whole neighbourhood. That gives the
scale of the bulk of the errors. A variance must also answer for the rare large ones, such as a repeated row
whose target differs after all. So it mixes that scale with the posterior's variance and with a constant, in
the proportions that maximise the normal likelihood.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from scalerfm._calibration.basis import KernelBasis
from scalerfm._calibration.forecast import Forecast, Rehearsal

_DEGREES_OF_FREEDOM = 8
# The least and the greatest factor on the posterior's sd. Without a floor, repeated rows drive it to zero.
_FLOOR, _CEILING = 0.02, 50.0


@dataclass(frozen=True)
class NoiseModel:
    basis: KernelBasis
    level: float  # undoes the standardising of the residuals
    mixture: Tensor  # the weights of `_components` in the variance

    @classmethod
    def fit(cls, rehearsal: Rehearsal, device: torch.device, generator: torch.Generator) -> Self:
        forecast, inputs = rehearsal.forecast, rehearsal.forecast.inputs.float()
        level = max(float(forecast.z.abs().mean()), 1e-6)
        z, sizes = (forecast.z.float() / level).to(device), torch.logspace(-1, 1, 41)[:, None].to(device)

        def loss(rows: Tensor, out: Tensor) -> Tensor:
            return _student_t(z[rows], _factor(out[:, 0])).mean()

        def judge(rows: Tensor, out: Tensor) -> Tensor:
            """At the best overall size, which calibration will set anyway."""
            losses = _student_t(z[rows], _factor(out[:, 0]) * sizes)
            return losses.mean(1).min()

        basis = KernelBasis.start(inputs, 1, generator).fit(
            inputs.to(device), rehearsal.n_tuning, loss, judge, generator
        )
        scale = level * forecast.sd * _factor(basis(forecast.inputs)[:, 0])
        return cls(basis, level, _mix(_components(scale, forecast), (forecast.rows.y - forecast.moments.mean).square()))

    def __call__(self, forecast: Forecast) -> Forecast:
        """Beyond the data the model fades out, and the posterior's own variance stands."""
        scale = self.level * forecast.sd * _factor(self.basis(forecast.inputs)[:, 0])
        variance, own, trust = _components(scale, forecast) @ self.mixture, forecast.moments.total, forecast.trust
        return replace(forecast, sd=own.lerp(variance, trust).sqrt(), scale=own.lerp(scale.square(), trust).sqrt())


def _components(scale: Tensor, forecast: Forecast) -> Tensor:
    return torch.stack([scale.square(), scale * forecast.sd, forecast.moments.total, torch.ones_like(scale)], 1)


def _mix(components: Tensor, squared: Tensor) -> Tensor:
    """Variance components by maximum likelihood, with multiplicative updates that keep them positive."""
    squared = squared + 1e-24
    weights = squared.mean() / components.mean(0) / components.shape[1]
    for _ in range(100):
        variance = components @ weights
        weights = weights * ((squared / variance.square()) @ components / (variance.reciprocal() @ components)).sqrt()
    return weights


def _factor(out: Tensor) -> Tensor:
    return _FLOOR + out.clamp(max=math.log(_CEILING)).exp()


def _student_t(z: Tensor, scale: Tensor) -> Tensor:
    return scale.log() + (_DEGREES_OF_FREEDOM + 1) / 2 * ((z / scale).square() / _DEGREES_OF_FREEDOM).log1p()
