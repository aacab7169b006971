"""A target that often lies exactly on its least or its greatest value, as costs do on zero.

No one curve of quantiles fits both such a mass and the other rows, the interior. So each row's
forecast is divided in two, as in a hurdle model (Cragg, 1971). With d as the distance of the
posterior's mean m from a mass:

    the chances p of the masses = softmax(a line in d and in its logarithms + out(x))
    the interior's mean         = m + Σ p (a + b d + out'(x))

The second line holds since m is the average of the masses and the interior: where p is 0, the two
means are the same. The noise and the quantiles are then learned from the interior's rows alone.
Each out(x) is a `KernelBasis`, and has its cost.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from torch import Tensor

from scalerfm._encoding import LEAST_TUNING_ROWS, MASS_TOLERANCE
from scalerfm._noise.basis import KernelBasis, Objective
from scalerfm._noise.forecast import Forecast, LeaveOneOut
from scalerfm_solvers._machine import Array

_LEAST_CHANCE = 1e-6  # of each mass and of the interior, so that every target has a finite score
_LOGIT_PRECISION = 0.1  # of a weak prior on the line, for masses that the mean separates perfectly
_SHIFT_PRECISION = 0.01  # in rows, of one on a and b, for an interior with hardly any
# A rare interior's chance is in proportion to d, down to this share of the mean distance.
_LOG_FLOOR = 0.1
# The prior's variance includes the jump to the mass, which says nothing of the interior. So far
# from the data the interior gets at most this many times its own variance.
_MOST_VARIANCE = 2.0


@dataclass(frozen=True)
class Masses:
    values: Tensor  # (s,) of the one or two masses, standardised and increasing
    shares: Tensor  # (s,) of the rows
    mean_distances: Tensor  # (s,) of the targets from each
    logit_slopes: Tensor  # (terms, s)
    logit_basis: KernelBasis | None = None
    shift_slopes: Tensor | None = None  # (2 s,) a and b
    shift_basis: KernelBasis | None = None
    shift_unit: float = 1.0  # of out'
    variance_factor: float = 1.0  # the interior's, over the posterior's
    most_variance: float = 1.0

    @classmethod
    def fit(
        cls, values: Array, held_out: LeaveOneOut, generator: torch.Generator
    ) -> tuple[Self, LeaveOneOut]:
        """With the interior's held-out rows, and their forecasts."""
        forecast = held_out.forecast
        y = forecast.rows.y + forecast.rows.baseline
        masses = y.new_tensor(values)
        distances = (y[:, None] - masses).abs()
        on_mass = (distances < MASS_TOLERANCE).double()
        untrained = cls(masses, on_mass.mean(0), distances.mean(0) + 1e-6, y.new_empty(0))

        interior = held_out.at(on_mass.sum(1) == 0)
        fitted = untrained._with_chances(held_out, on_mass, generator)
        fitted = fitted._with_interior(interior, generator)
        return fitted, replace(interior, forecast=fitted(interior.forecast)[1])

    def __call__(self, forecast: Forecast) -> tuple[Tensor, Forecast]:
        """(n, s) each mass's chance, and the forecast of a target that is on none."""
        chances = self._chances(forecast)
        mean = self._interior_mean(forecast, chances)
        moments = forecast.moments
        factor = (self.most_variance / moments.total).clamp_max(self.variance_factor)
        moments = replace(
            moments, mean=mean, variance=factor * moments.variance, noise=factor * moments.noise
        )
        sd = moments.total.sqrt()
        inputs = torch.cat([forecast.inputs, chances, mean[:, None]], 1)
        return chances, replace(forecast, moments=moments, sd=sd, scale=sd, inputs=inputs)

    def _with_chances(
        self, held_out: LeaveOneOut, on_mass: Tensor, generator: torch.Generator
    ) -> Self:
        terms = self._logit_terms(held_out.forecast)
        slopes = terms.new_tensor(_logistic_regression(terms.cpu().numpy(), on_mass.cpu().numpy()))
        objective = _LogLoss(start=(terms @ slopes).T.float(), on_mass=on_mass.T.float())
        basis = _trained(held_out, len(self.values), objective, generator)
        return replace(self, logit_slopes=slopes, logit_basis=basis)

    def _with_interior(self, interior: LeaveOneOut, generator: torch.Generator) -> Self:
        forecast = interior.forecast
        y = forecast.rows.y
        chances = self._chances(forecast)
        terms = self._shift_terms(forecast, chances)
        ridge = _SHIFT_PRECISION * torch.eye(terms.shape[1]).to(terms)
        slopes = torch.linalg.solve(terms.T @ terms + ridge, terms.T @ (y - forecast.moments.mean))
        fitted = replace(self, shift_slopes=slopes)
        if len(y) < 2:
            return fitted

        errors = y - fitted._interior_mean(forecast, chances)
        unit = max(float(errors.std()), 1e-6)
        objective = _SquaredError((errors / unit).float(), chances.sum(1).float())
        basis = _trained(interior, 1, objective, generator)
        fitted = replace(fitted, shift_basis=basis, shift_unit=unit)

        squared_errors = (y - fitted._interior_mean(forecast, chances)).square()
        factor = squared_errors.sum() / forecast.moments.total.sum()
        variance = torch.maximum(y.var(), squared_errors.mean())
        return replace(
            fitted,
            variance_factor=max(float(factor), 1e-12),
            most_variance=max(_MOST_VARIANCE * float(variance), 1e-12),
        )

    def _chances(self, forecast: Forecast) -> Tensor:
        terms = self._logit_terms(forecast)
        logits = terms @ self.logit_slopes.to(terms) + _faded(self.logit_basis, forecast)
        chances = torch.nn.functional.pad(logits, (0, 1)).softmax(1)[:, :-1]
        return _LEAST_CHANCE + (1 - 3 * _LEAST_CHANCE) * chances

    def _interior_mean(self, forecast: Forecast, chances: Tensor) -> Tensor:
        assert self.shift_slopes is not None
        line = self._shift_terms(forecast, chances) @ self.shift_slopes.to(chances)
        learned = (chances * _faded(self.shift_basis, forecast)).sum(1)
        return forecast.moments.mean + line + self.shift_unit * learned

    def _distances(self, forecast: Forecast) -> Tensor:
        """(n, s) d, with its sign."""
        mean = forecast.moments.mean + forecast.rows.baseline
        return mean[:, None] - self.values.to(mean)

    def _logit_terms(self, forecast: Forecast) -> Tensor:
        d = self._distances(forecast)
        in_sds = d / forecast.sd[:, None]
        in_floors = d / (_LOG_FLOOR * self.mean_distances.to(d))
        return torch.cat([torch.ones_like(d[:, :1]), d, in_sds.asinh(), in_floors.asinh()], 1)

    def _shift_terms(self, forecast: Forecast, chances: Tensor) -> Tensor:
        return torch.cat([chances, chances * self._distances(forecast)], 1)


def _trained(
    held_out: LeaveOneOut, outputs: int, objective: Objective, generator: torch.Generator
) -> KernelBasis | None:
    if min(held_out.n_tuning, len(held_out) - held_out.n_tuning) < LEAST_TUNING_ROWS:
        return None
    inputs = held_out.forecast.inputs_without_moments.float()
    untrained = held_out.basis(inputs, outputs, generator)
    return untrained.fit(inputs, held_out.n_tuning, objective, held_out.options, generator)


def _faded(basis: KernelBasis | None, forecast: Forecast) -> Tensor | float:
    """Beyond the data, only the lines remain."""
    return (
        0.0 if basis is None else forecast.trust[:, None] * basis(forecast.inputs_without_moments)
    )


def _logistic_regression(terms: Array, on_mass: Array) -> Array:
    """(terms, s) slopes of each mass's log odds against the interior."""
    shape = terms.shape[1], on_mass.shape[1]
    outcomes = np.c_[on_mass, 1 - on_mass.sum(1)]

    def objective(values: Array) -> tuple[float, Array]:
        logits = np.c_[terms @ values.reshape(shape), np.zeros(len(terms))]
        log_p = log_softmax(logits, 1)
        loss = _LOGIT_PRECISION * values @ values / 2 - (outcomes * log_p).sum()
        gradient = terms.T @ (np.exp(log_p) - outcomes)[:, :-1]
        return loss, gradient.ravel() + _LOGIT_PRECISION * values

    found = minimize(objective, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B").x
    return np.asarray(found.reshape(shape))


@dataclass(frozen=True)
class _LogLoss:
    """An `Objective`, for outputs that add to each mass's log odds against the interior."""

    start: Tensor  # (s, n) the log odds so far
    on_mass: Tensor  # (s, n) indicators

    def gradient(self, rows: Tensor, out: Tensor) -> Tensor:
        logits = torch.nn.functional.pad(self.start[:, rows] + out, (0, 0, 0, 1))
        return logits.softmax(0)[:-1] - self.on_mass[:, rows]

    def gradient_on_host(self, rows: Array, out: Array) -> Array:
        """Columns of ``out`` past ``rows`` are padding, and get zeros."""
        logits = np.pad(self.start.numpy()[:, rows] + out[:, : len(rows)], ((0, 1), (0, 0)))
        d_out = np.zeros_like(out)
        d_out[:, : len(rows)] = softmax(logits, 0)[:-1] - self.on_mass.numpy()[:, rows]
        return d_out

    def tuning_loss(self, out: Tensor) -> Tensor:
        rows = slice(out.shape[1])
        logits = self.start[:, rows] + out
        normaliser = torch.nn.functional.pad(logits, (0, 0, 0, 1)).logsumexp(0)
        return (normaliser - (self.on_mass[:, rows] * logits).sum(0)).mean()


@dataclass(frozen=True)
class _SquaredError:
    """An `Objective`: (p · out - error)² / 2."""

    errors: Tensor  # (n,)
    chances: Tensor  # (n,) p, of any mass

    def gradient(self, rows: Tensor, out: Tensor) -> Tensor:
        return self.chances[rows] * (self.chances[rows] * out - self.errors[rows])

    def gradient_on_host(self, rows: Array, out: Array) -> Array:
        """Columns of ``out`` past ``rows`` are padding, and get zeros."""
        chances = self.chances.numpy()[rows]
        missed = chances * out[0, : len(rows)] - self.errors.numpy()[rows]
        d_out = np.zeros_like(out)
        d_out[0, : len(rows)] = chances * missed
        return d_out

    def tuning_loss(self, out: Tensor) -> Tensor:
        rows = slice(out.shape[1])
        return (self.chances[rows] * out - self.errors[rows]).square().mean()
