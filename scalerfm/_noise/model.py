"""Varying noise: a kernel model of the log variance, fitted to leave-one-out residuals.

The loss is a Student-t's, so that one wild residual does not widen its whole neighbourhood. That
gives the scale s of the bulk of the errors, as a multiple of the posterior's sd σ. A variance must
also answer for the rare large errors, such as a repeated row whose target differs after all. So it
is a mixture, whose weights w maximise the normal likelihood:

    s(x) = level · σ(x) · (floor + exp(out(x))),    variance = w₀ s² + w₁ s σ + w₂ σ² + w₃

The cost is that of `KernelBasis`, which gives out(x).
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

# No measurement of these is on record: take them as arbitrary.
_DEGREES_OF_FREEDOM = 8
_FLOOR = 0.02  # the least factor on σ. Without one, repeated rows drive the scale to zero
_LOG_CEILING = math.log(500)  # of the greatest. A rare kind of row may be that much noisier
_NOISY_KIND = 3  # novel rows whose scale has this many times the usual factor call for caution:
_CAUTION = 1 / 8  # the power of the trust by which a wider variance then counts
_MOST_CAUTIOUS = 9.0  # the variance up to which it does, in units of the target's
_MIXTURE_STEPS = 100  # a fixed number, since a test of convergence would wait for the card


@dataclass(frozen=True)
class NoiseModel:
    basis: KernelBasis
    level: float  # undoes the standardising of the residuals
    mixture: Tensor  # (4,) w
    caution: float  # `_CAUTION`, or 1 for none
    log_ceiling: float  # `_LOG_CEILING`, as it was in the fit

    @classmethod
    def fit(cls, held_out: LeaveOneOut, generator: torch.Generator) -> Self:
        forecast = held_out.forecast
        inputs = forecast.inputs.float()
        level = max(float(forecast.z.abs().mean()), 1e-6)
        objective = StudentT(forecast.z.float() / level)
        untrained = held_out.basis(inputs, 1, generator)
        basis = untrained.fit(inputs, held_out.n_tuning, objective, held_out.options, generator)

        scale = _scale(basis, level, _LOG_CEILING, forecast)
        residual = forecast.rows.y - forecast.moments.mean
        mixture = _fit_mixture(_components(scale, forecast), residual)
        caution = _CAUTION if _novel_is_noisy(scale, forecast) else 1.0
        return cls(basis, level, mixture, caution, _LOG_CEILING)

    def __call__(self, forecast: Forecast) -> Forecast:
        """Beyond the data the model fades out, and the posterior's own variance stands.

        With caution, it fades slowly where it widens.
        """
        scale = _scale(self.basis, self.level, self.log_ceiling, forecast)
        variance = _components(scale, forecast) @ self.mixture.to(scale)
        own = forecast.moments.total

        def faded(learned: Tensor) -> Tensor:
            cautious = own.lerp(learned, forecast.trust**self.caution).clamp_max(_MOST_CAUTIOUS)
            plain = own.lerp(learned, forecast.trust)
            return torch.where(variance > own, torch.maximum(plain, cautious), plain).sqrt()

        return replace(forecast, sd=faded(variance), scale=faded(scale.square()))


@dataclass(frozen=True)
class StudentT:
    """An `Objective`: log s + (ν + 1) / 2 · log(1 + (z / s)² / ν), for s = floor + exp(out)."""

    z: Tensor  # (n,)

    def losses(self, rows: Tensor | slice, out: Tensor, sizes: Tensor | float = 1.0) -> Tensor:
        """With s multiplied by each of ``sizes``."""
        nu = _DEGREES_OF_FREEDOM
        scale = _factor(out) * sizes
        return scale.log() + (nu + 1) / 2 * ((self.z[rows] / scale).square() / nu).log1p()

    def gradient(self, rows: Tensor, out: Tensor) -> Tensor:
        nu = _DEGREES_OF_FREEDOM
        scale = _factor(out)
        squared = (self.z.index_select(0, rows) / scale).square_()
        d_log_scale = nu * (1 - squared) / (nu + squared)
        return d_log_scale * (1 - _FLOOR / scale) * (out <= _LOG_CEILING)

    def gradient_on_host(self, rows: Array, out: Array) -> Array:
        return _student_t_gradient(self.z.numpy(), rows, out)

    def tuning_loss(self, out: Tensor) -> Tensor:
        sizes = torch.logspace(-1, 1, 41, device=out.device)  # an arbitrary grid, 0.1 to 10
        return self.losses(slice(out.shape[1]), out, sizes[:, None]).mean(1).min()


@compiled
def _student_t_gradient(z: Array, rows: Array, out: Array) -> Array:
    """`StudentT.gradient`. Columns of ``out`` past ``rows`` are padding, and get zeros."""
    nu = _DEGREES_OF_FREEDOM
    d_out = np.zeros_like(out)
    for i, row in enumerate(rows):
        if not out[0, i] > _LOG_CEILING:  # a NaN passes, so that the optimiser reports it
            scale = _FLOOR + math.exp(out[0, i])
            squared = (z[row] / scale) ** 2
            d_out[0, i] = nu * (1 - squared) / (nu + squared) * (1 - _FLOOR / scale)
    return d_out


def _factor(out: Tensor, log_ceiling: float = _LOG_CEILING) -> Tensor:
    return _FLOOR + out.clamp(max=log_ceiling).exp()


def _scale(basis: KernelBasis, level: float, log_ceiling: float, forecast: Forecast) -> Tensor:
    """(n,) s."""
    return level * forecast.sd * _factor(basis(forecast.inputs)[:, 0], log_ceiling)


def _novel_is_noisy(scale: Tensor, forecast: Forecast) -> bool:
    """Whether the held-out rows hold a rare kind that is both, such as a shop's wholesale orders."""
    factor = scale / forecast.sd
    novel = forecast.trust < 1
    return bool((factor * novel).sum() > _NOISY_KIND * factor.median() * novel.sum())


def _components(scale: Tensor, forecast: Forecast) -> Tensor:
    """(n, 4) s², s σ, σ² and 1."""
    terms = [scale.square(), scale * forecast.sd, forecast.moments.total, torch.ones_like(scale)]
    return torch.stack(terms, 1)


def _fit_mixture(components: Tensor, residual: Tensor) -> Tensor:
    """Variance components by maximum likelihood, for residuals r ~ N(0, v) with v = C w.

    Each step is wⱼ ← wⱼ √(Σᵢ Cᵢⱼ rᵢ² / vᵢ² ÷ Σᵢ Cᵢⱼ / vᵢ), which keeps the weights positive. This
    is the MM algorithm of Zhou, Hu, Zhou and Lange (2019), for diagonal components.
    """
    squared = residual.square() + 1e-24  # a perfect fit must still leave a variance
    weights = squared.mean() / components.mean(0) / components.shape[1]
    by_component = components.T.contiguous()
    for _ in range(_MIXTURE_STEPS):
        precision = torch.mv(components, weights).reciprocal_()
        expected = torch.mv(by_component, precision)
        observed = torch.mv(by_component, precision.square_().mul_(squared))
        weights = observed.div_(expected).sqrt_().mul_(weights)
    return weights
