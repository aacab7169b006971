"""Sharp Calibrated GPs (Capone, Pleiss and Hirche, 2023).

The quantile at level δ is μ(x) + β_δ σ(θ_δ, x), where σ is a posterior standard deviation with
hyperparameters θ_δ of its own. β_δ is the δ-quantile of residual / σ, and θ_δ minimises Σ β_δ² σ².

Here σ is the local GP's, so θ_δ trains on minibatches. It holds a lengthscale for each direction,
the noise, and an output scale that varies smoothly with x: a stationary σ depends only on where the
rows lie, and cannot follow noise that varies. Shorter lengthscales do not always raise σ, so the
levels are sorted at each x, where the paper constrains θ.

A query costs a search for k neighbours and seven solves of k³ / 3: one a level, and one at θ = 0.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from scalerfm._noise import Forecast, LeaveOneOut
from scalerfm._posteriors import QUERY_ROWS, Posterior
from scalerfm._quantiles.curves import Curves, normal_scores
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import Adam
from scalerfm_solvers._machine import Transient
from scalerfm_solvers._neighbours import neighbour_noise, solve_local
from scalerfm_solvers._shards import Rows

# Saved models depend on these three.
_LEVELS = (0.025, 0.1, 0.25, 0.75, 0.9, 0.975)  # the ends of the 50, 80 and 95% intervals
_NEIGHBOURS = 24  # k. Arbitrary, but fewer than the posterior's, since each level has a solve
_LEARNED_SHARE = 0.95  # arbitrary. The rest is the normal curve, which keeps the levels apart

# The training of each level. These values are arbitrary.
_MOST_TRAINING_ROWS = 4 * QUERY_ROWS  # their neighbours are all held at once
_BATCH = 1_024  # rows
_STEPS = 40  # of Adam
_RATE = 0.06  # its learning rate
_CHECKS = 4  # the steps that the tuning rows choose between, besides the start


@dataclass(frozen=True)
class _Queries:
    """Rows with their neighbours: all that σ(θ, x) needs but θ."""

    offsets: Tensor  # (n, k, r) the neighbours minus the query
    weight: Tensor  # (n, k)
    ridge: float
    features: Tensor  # (n, f) of the log output scale
    scale: Tensor  # (n,) the output scale at θ = 0, at which σ is about the forecast's own sd

    @classmethod
    def of(
        cls, forecast: Forecast, z: Tensor, near: Rows, ridge: float, products: Products
    ) -> Self:
        unscaled = cls(
            offsets=near.x - z[:, None],
            weight=near.weight.clone(),
            ridge=ridge,
            features=_scale_features(forecast),
            scale=torch.ones_like(forecast.sd),
        )
        return replace(unscaled, scale=forecast.sd / unscaled.sigma(unscaled.start(), products))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(
            self,
            offsets=self.offsets[rows],
            weight=self.weight[rows],
            features=self.features[rows],
            scale=self.scale[rows],
        )

    def start(self) -> Tensor:
        """θ = 0."""
        return self.scale.new_zeros(sum(self._theta_sizes))

    def sigma(self, theta: Tensor, products: Products) -> Tensor:
        """(n,) σ = scale · exp(features · slopes) · √(the local GP's variance + noise)."""
        log_noise, log_inverse_lengths, slopes = theta.split(self._theta_sizes)
        noise: Tensor = self.ridge * log_noise.exp()
        offsets = self.offsets * log_inverse_lengths.exp().float()
        targets = torch.zeros_like(self.weight)  # a variance does not depend on them
        local = solve_local(products, offsets, neighbour_noise(noise, self.weight), targets)
        output_scale = self.scale * torch.exp(self.features @ slopes)
        return output_scale * (local.variance.clamp_min(0) + noise).sqrt()

    @property
    def _theta_sizes(self) -> list[int]:
        return [1, self.offsets.shape[2], self.features.shape[1]]


def _scale_features(forecast: Forecast) -> Tensor:
    """(n, f) what the log output scale is linear in. They fade to zero beyond the data."""
    log_noise_factor = (forecast.sd / forecast.moments.total.sqrt()).log()[:, None]
    mean = (forecast.moments.mean[:, None] / 2).tanh()
    x = (forecast.rows.x.double() / 2).tanh()
    return torch.cat([log_noise_factor, mean, x, x.square()], 1) * forecast.trust[:, None]


@dataclass(frozen=True)
class SharpGP(Transient):
    thetas: Tensor  # (levels, 1 + r + f)
    betas: Tensor  # (levels,)

    @classmethod
    def fit(
        cls,
        held_out: LeaveOneOut,
        posterior: Posterior,
        products: Products,
        generator: torch.Generator,
    ) -> Self:
        n_tuning = min(held_out.n_tuning, QUERY_ROWS)
        training = torch.arange(held_out.n_tuning, len(held_out.forecast.sd))[:_MOST_TRAINING_ROWS]
        kept = torch.cat([torch.arange(n_tuning), training]).to(products.device)
        forecast = held_out.forecast[kept]
        before = None if held_out.before is None else held_out.before[kept]

        embedding, neighbours, ridge = posterior.support
        z = embedding(forecast.rows).x
        near = neighbours.query_others(products, forecast.rows.at(z), _NEIGHBOURS, before)
        queries = _Queries.of(forecast, z, near, ridge, products)
        residual = forecast.rows.y - forecast.moments.mean

        thetas = []
        betas = []
        for level in _LEVELS:
            theta = _fit_theta(queries, residual, level, n_tuning, products, generator)
            thetas.append(theta)
            betas.append(_beta(residual / queries.sigma(theta, products), level))
        return cls(torch.stack(thetas), torch.stack(betas))

    def __call__(self, forecast: Forecast, posterior: Posterior, products: Products) -> Curves:
        """Beyond the data the knots fade to the normal's."""
        embedding, neighbours, ridge = posterior.support
        z = embedding(forecast.rows).x
        near = neighbours.query(products, z, _NEIGHBOURS)
        queries = _Queries.of(forecast, z, near, ridge, products)

        own = self.on(z.device)
        sigmas = torch.stack([queries.sigma(theta, products) for theta in own.thetas], 1)
        learned = (own.betas * sigmas).sort(1).values

        grid = normal_scores(_LEVELS)
        normal = forecast.sd[:, None] * grid.to(forecast.sd)
        deviations = torch.lerp(normal, learned, _LEARNED_SHARE * forecast.trust[:, None])
        return Curves(grid, forecast.moments.mean[:, None] + deviations)


def _fit_theta(
    queries: _Queries,
    residual: Tensor,
    level: float,
    n_tuning: int,
    products: Products,
    generator: torch.Generator,
) -> Tensor:
    """θ for one level: trained on the later rows, and stopped early by the first ``n_tuning``."""

    def log_sharpness(theta: Tensor, rows: Tensor | slice) -> Tensor:
        sigma = queries[rows].sigma(theta, products)
        beta = _beta(residual[rows] / sigma, level)
        return (beta.square() * sigma.square().mean() + 1e-30).log()

    n_training = len(residual) - n_tuning
    n_in_tail = n_training * min(level, 1 - level)  # the fewer, the nearer θ is held to zero
    shuffles = (torch.randperm(n_training, generator=generator) for _ in range(_STEPS))
    batches = torch.stack([n_tuning + shuffle[:_BATCH] for shuffle in shuffles])

    optimiser = Adam([(queries.start(), _RATE)], _STEPS)
    (theta,) = optimiser.parameters
    candidates = [queries.start()]
    for step, rows in enumerate(batches.to(residual.device), 1):
        with torch.enable_grad():
            optimiser.step(log_sharpness(theta, rows) + theta.square().sum() / n_in_tail)
        if step % (_STEPS // _CHECKS) == 0:
            candidates.append(optimiser.values.clone())
    optimiser.require_finite()

    tuning_losses = torch.stack([log_sharpness(each, slice(n_tuning)) for each in candidates])
    return candidates[int(tuning_losses.argmin())]


def _beta(scores: Tensor, level: float) -> Tensor:
    """The interpolated quantile, with the j-th of N scores at level j / (N + 1).

    Its own gradient would rest on two rows, so it takes that of the mean of the nearby ranks.
    """
    n = len(scores)
    ordered = scores.sort().values
    place = min(max(level * (n + 1) - 1, 0), n - 1)
    below = int(place)
    above = min(below + 1, n - 1)
    exact = ordered[below].lerp(ordered[above], place - below)

    reach = 1 + int(n * min(level, 1 - level) / 2)  # half of the rows in the tail
    smooth = ordered[max(below - reach, 0) : below + reach + 1].mean()
    return smooth + (exact - smooth).detach()
