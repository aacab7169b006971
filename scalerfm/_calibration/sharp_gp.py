"""Sharp Calibrated GPs (Capone, Pleiss and Hirche, 2023).

The quantile at level δ is μ(x) + β_δ σ(θ_δ, x), where σ is a posterior standard deviation with
hyperparameters θ_δ of its own. β_δ is the δ-quantile of residual / σ, and θ_δ minimises Σ β_δ² σ².

Here σ is the local GP's, so θ_δ trains on minibatches. It holds a lengthscale for each direction, the noise,
and an output scale that varies smoothly with x: a stationary σ depends only on where the rows lie, and
cannot follow noise that varies. Shorter lengthscales do not always raise σ, so the levels are sorted at each
x, where the paper constrains θ.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from scalerfm._calibration.curves import Curves, normal_scores
from scalerfm._noise import Forecast, LeaveOneOut
from scalerfm._posteriors import QUERY_ROWS, Posterior
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import Adam
from scalerfm_solvers._machine import Transient
from scalerfm_solvers._neighbours import neighbour_noise, solve_local
from scalerfm_solvers._shards import Rows

_LEVELS = (0.025, 0.1, 0.25, 0.75, 0.9, 0.975)
_NEIGHBOURS = 24
_ROWS, _BATCH, _STEPS, _CHECKS = 4 * QUERY_ROWS, 1_024, 40, 4


@dataclass(frozen=True)
class _Queries:
    offsets: Tensor  # (n, k, r) the neighbours minus the query
    weight: Tensor  # (n, k)
    ridge: float
    features: Tensor  # (n, f) of the log output scale
    scale: Tensor  # (n,) the output scale at θ = 0, at which σ is about the forecast's own sd

    @classmethod
    def of(cls, forecast: Forecast, z: Tensor, near: Rows, ridge: float, products: Products) -> Self:
        offsets, x = near.x - z[:, None], (forecast.rows.x.double() / 2).tanh()
        varying = (forecast.sd / forecast.moments.total.sqrt()).log()[:, None]
        features = torch.cat([varying, (forecast.moments.mean[:, None] / 2).tanh(), x, x.square()], 1)
        unit = cls(offsets, near.weight, ridge, features * forecast.trust[:, None], torch.ones_like(forecast.sd))
        scale = forecast.sd / unit.sigma(unit.start(), products)
        return cls(offsets, near.weight.clone(), ridge, unit.features, scale)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.offsets[rows], self.weight[rows], self.ridge, self.features[rows], self.scale[rows])

    def start(self) -> Tensor:
        return self.scale.new_zeros(1 + self.offsets.shape[2] + self.features.shape[1])

    def sigma(self, theta: Tensor, products: Products) -> Tensor:
        log_noise, log_inverse_lengths, slopes = theta.split([1, self.offsets.shape[2], self.features.shape[1]])
        noise: Tensor = self.ridge * log_noise.exp()
        offsets = self.offsets * log_inverse_lengths.exp().float()
        local = solve_local(products, offsets, neighbour_noise(noise, self.weight), torch.zeros_like(self.weight))
        return self.scale * torch.exp(self.features @ slopes) * (local.variance.clamp_min(0) + noise).sqrt()


@dataclass(frozen=True)
class SharpGP(Transient):
    thetas: Tensor  # (levels, p)
    betas: Tensor  # (levels,)

    @classmethod
    def fit(cls, rehearsal: LeaveOneOut, posterior: Posterior, products: Products, generator: torch.Generator) -> Self:
        n_tuning = min(rehearsal.n_tuning, QUERY_ROWS)
        kept = torch.cat([torch.arange(n_tuning), torch.arange(rehearsal.n_tuning, len(rehearsal.forecast.sd))[:_ROWS]])
        kept = kept.to(products.device)
        forecast, (embedding, neighbours, ridge) = rehearsal.forecast[kept], posterior.support
        z, before = embedding(forecast.rows).x, None if rehearsal.before is None else rehearsal.before[kept]
        near = neighbours.query_others(products, forecast.rows.at(z), _NEIGHBOURS, before)
        queries = _Queries.of(forecast, z, near, ridge, products)
        residual = forecast.rows.y - forecast.moments.mean
        thetas = [_sharpen(queries, residual, level, n_tuning, products, generator) for level in _LEVELS]
        betas = [
            _beta(residual / queries.sigma(theta, products), level)
            for theta, level in zip(thetas, _LEVELS, strict=True)
        ]
        return cls(torch.stack(thetas), torch.stack(betas))

    def __call__(self, forecast: Forecast, posterior: Posterior, products: Products) -> Curves:
        (embedding, neighbours, ridge), grid = posterior.support, normal_scores(_LEVELS)
        z, sd = embedding(forecast.rows).x, forecast.sd[:, None]
        queries = _Queries.of(forecast, z, neighbours.query(products, z, _NEIGHBOURS), ridge, products)
        own = self.on(z.device)
        sharp = (own.betas * torch.stack([queries.sigma(theta, products) for theta in own.thetas], 1)).sort(1).values
        # A little of the normal curve keeps neighbouring levels apart, and all of it serves beyond the data.
        deviations = torch.lerp(sd * grid.to(sd), sharp, 0.95 * forecast.trust[:, None])
        return Curves(grid, forecast.moments.mean[:, None] + deviations)


def _sharpen(
    queries: _Queries, residual: Tensor, level: float, n_tuning: int, products: Products, generator: torch.Generator
) -> Tensor:
    """θ for one level: trained on the later rows, and stopped where the first ``n_tuning`` like it best."""

    def objective(theta: Tensor, rows: Tensor | slice) -> Tensor:
        sigma = queries[rows].sigma(theta, products)
        return (_beta(residual[rows] / sigma, level).square() * sigma.square().mean() + 1e-30).log()

    optimiser, n = Adam([(queries.start(), 0.06)], _STEPS), len(residual) - n_tuning
    (theta,), candidates = optimiser.parameters, [queries.start()]
    batches = torch.stack([n_tuning + torch.randperm(n, generator=generator)[:_BATCH] for _ in range(_STEPS)])
    for step, rows in enumerate(batches.to(residual.device), 1):
        with torch.enable_grad():
            optimiser.step(objective(theta, rows) + theta.square().sum() / (n * min(level, 1 - level)))
        if step % (_STEPS // _CHECKS) == 0:
            candidates.append(optimiser.values.clone())
    optimiser.require_finite()
    return candidates[int(torch.stack([objective(each, slice(n_tuning)) for each in candidates]).argmin())]


def _beta(scores: Tensor, level: float) -> Tensor:
    """The interpolated quantile, with the j-th of N scores at level j / (N + 1).

    Its own gradient would rest on two rows, so it takes the gradient of the mean of the nearby ranks.
    """
    ordered, n = scores.sort().values, len(scores)
    place = min(max(level * (n + 1) - 1, 0), n - 1)
    below, reach = int(place), 1 + int(n * min(level, 1 - level) / 2)
    exact = ordered[below].lerp(ordered[min(below + 1, n - 1)], place - below)
    smooth = ordered[max(below - reach, 0) : below + reach + 1].mean()
    return smooth + (exact - smooth).detach()
