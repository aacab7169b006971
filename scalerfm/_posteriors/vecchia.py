"""A local GP on each query's nearest rows, which hands over to a global model beyond the data.

The refined metric learns to interpolate, so on its own it fails on next month's rows. The global model g is
a Nyström GP in the AGOP metric. With local weights w, the mean among the data is

    w'y + γ (g(x) - w'g) + ρ (g(x) - w'y) + τ (ȳ - w'y),

where the last term is for a query that repeats a training row, and γ, ρ and τ come from the tuning rows.
As the local variance leaves its usual range, mean and variance become those of g, with its own varying noise.

Rows that `extend` adds are unknown to g. As far as a query rests on them, ρ is 0 and there is no handover.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from scipy.optimize import lsq_linear
from torch import Tensor

from scalerfm._encoding import Training
from scalerfm._metric import Embedding, Refined, Solve
from scalerfm._posteriors.base import ByRow, Moments, novelty_threshold_of, trust
from scalerfm._posteriors.joint import local_covariance
from scalerfm._posteriors.nystrom import NystromPosterior
from scalerfm._posteriors.queries import QUERY_ROWS, over_shared_queries
from scalerfm._runtime import Settings
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, moved
from scalerfm_solvers._neighbours import Local, Neighbours, build_index, neighbour_noise, solve_local
from scalerfm_solvers._shards import Rows, Shards, capped, sample

_TUNING_ROWS = 8_192  # for five numbers


@dataclass(frozen=True)
class _Evidence(ByRow):
    """What the neighbours of n queries say."""

    local: Tensor  # w'y
    corrections: Tensor  # (n, 3) the terms that γ, ρ and τ multiply
    novelty: Tensor
    added: Tensor  # the share of the weights that is on added rows
    error_features: Tensor


@dataclass(frozen=True)
class VecchiaPosterior:
    embedding: Embedding
    neighbours: Neighbours
    n_neighbours: int
    ridge: float
    global_model: NystromPosterior
    scale: float = 1.0
    blend: tuple[float, ...] = (0.0, 0.0, 0.0)
    novelty_threshold: float = 1.0
    global_noise: Any = None
    first_added: int | None = None  # the position at which added rows begin

    @classmethod
    def fit(
        cls, training: Training, refined: Refined, global_model: NystromPosterior, settings: Settings, fit_noise: Any
    ) -> Self:
        neighbours = _index(training.everything, refined.embedding, global_model, settings)
        posterior = cls(refined.embedding, neighbours, int(settings.n_neighbours), float(refined.ridge), global_model)
        with settings.progress.stage("Tuning", 2) as advance:
            if settings.noise == "varying" and training.can_tune:
                global_noise = settings.on_a_worker(partial(fit_noise, global_model, training.tuning))
                posterior = replace(posterior, global_noise=global_noise)
            advance(1)
            return posterior._tuned(training, settings)

    def refit(self, shards: Shards[Rows], settings: Settings) -> Self:
        global_model = self.global_model.refit(
            capped(shards, settings.max_global_rows, settings.seed("global")), settings
        )
        return replace(self, global_model=global_model).reindex(shards, settings)

    def reindex(self, shards: Shards[Rows], settings: Settings) -> Self:
        return replace(self, neighbours=_index(shards, self.embedding, self.global_model, settings))

    def extend(self, shards: Shards[Rows], settings: Settings) -> Self:
        """The global model stays as it is, since the index holds its value at every row."""
        placed = _placed(shards, self.embedding, self.global_model, settings.products)
        first = placed.reduce(lambda rows: int(rows.position.min()) if len(rows) else math.inf, min)
        everything = placed.then(self.neighbours.shards(placed.runner))
        neighbours = build_index(settings.products, everything, settings.seed("cells"))
        return replace(self, neighbours=neighbours, first_added=self.first_added or int(first))

    def predict(self, products: Products, rows: Rows) -> Moments:
        z = self.embedding(rows).x
        near = self.neighbours.query(products, z, self.n_neighbours)
        return self._moments(products, rows, self._evidence(products, rows, z, near))

    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        return self._moments(products, rows, self._held_out(products, rows, before))

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        """The local and the global model each take their share of a row, as in `_moments`."""
        z = self.embedding(rows).x
        near = self.neighbours.query(products, z, self.n_neighbours)
        local, beyond = local_covariance(products, z, near, self.ridge), self.global_model.covariance(products, rows)
        t = self._trust(self._evidence(products, rows, z, near))
        return self.scale * local * torch.outer(t, t).sqrt() + beyond * torch.outer(1 - t, 1 - t).sqrt()

    @property
    def solves(self) -> tuple[Solve, ...]:
        return self.global_model.solves

    @property
    def support(self) -> tuple[Embedding, Neighbours, float]:
        return self.embedding, self.neighbours, self.ridge

    def nearest_leaves(self, rows: Rows) -> Tensor:
        return self.neighbours.nearest_leaves(self.embedding(rows).x)

    def _held_out(self, products: Products, rows: Rows, before: Tensor | None) -> _Evidence:
        z = self.embedding(rows).x
        near = self.neighbours.query_others(products, rows.at(z), self.n_neighbours, before)
        return self._evidence(products, rows, z, near)

    def _evidence(self, products: Products, rows: Rows, z: Tensor, near: Rows) -> _Evidence:
        offsets, centre = near.x - z[:, None], self.global_model.hyperparameters.mean
        local = solve_local(products, offsets, neighbour_noise(self.ridge, near.weight), near.y - centre)
        mean, g = centre + local.mean, self.global_model.function.predict(products, rows)
        repeats = (offsets[:, 0] == 0).all(1) & (near.weight[:, 0] > 0)
        unexplained = g - centre - (local.weights * (near.baseline - centre)).sum(1)
        shares = local.weights.abs()
        added = (shares * (near.position >= (self.first_added or math.inf))).sum(1) / (shares.sum(1) + 1e-300)
        corrections = torch.stack([unexplained, (1 - added) * (g - mean), repeats * (near.y[:, 0] - mean)], 1)
        error_features = torch.cat([_error_features(local, near, mean), repeats[:, None]], 1)
        return _Evidence(mean, corrections, local.variance.clamp(0, 1), added, error_features)

    def _trust(self, evidence: _Evidence) -> Tensor:
        return torch.maximum(trust(evidence.novelty, self.novelty_threshold), evidence.added)

    def _moments(self, products: Products, rows: Rows, evidence: _Evidence) -> Moments:
        corrected = evidence.local + evidence.corrections[:, 0]
        mean = evidence.local + evidence.corrections @ corrected.new_tensor(self.blend)
        variance, noise = self.scale * evidence.novelty, torch.full_like(mean, self.scale * self.ridge)
        weight = self._trust(evidence)
        if len(far := (weight < 1).nonzero()[:, 0]):
            outlying, t = rows[far], weight[far]
            beyond = self.global_model.predict(products, outlying)
            beyond = beyond if self.global_noise is None else self.global_noise(outlying, beyond)
            # The neighbours' residuals from g stay useful for longer than their own values do.
            mean[far] = beyond.mean.lerp(corrected[far], t).lerp(mean[far], t)
            variance[far], noise[far] = beyond.variance.lerp(variance[far], t), beyond.noise.lerp(noise[far], t)
        return Moments(mean, variance, noise, evidence.novelty, evidence.error_features)

    def _tuned(self, training: Training, settings: Settings) -> Self:
        """Fit the blend, the output scale and the usual novelty to held-out predictions."""
        rows = training.tuning if training.can_tune else sample(training.shards, QUERY_ROWS, settings.seed("probe"))
        rows = rows[:_TUNING_ROWS]
        evidence = over_shared_queries(self, rows, training.horizon, self._held_out, settings)
        sd = (evidence.novelty + self.ridge / rows.weight).sqrt()
        error, sd, novelty, corrections = moved(
            (rows.y - evidence.local, sd, evidence.novelty, evidence.corrections), HOST
        )
        blend = np.zeros(3)
        if training.can_tune:  # g has seen the other rows, and would flatter itself on them
            blend = lsq_linear((corrections / sd[:, None]).numpy(), (error / sd).numpy(), (0, 1), "bvls").x
        scale = max(float(((error - corrections @ torch.from_numpy(blend)) / sd).square().mean()), 1e-12)
        return replace(self, scale=scale, blend=tuple(blend.tolist()), novelty_threshold=novelty_threshold_of(novelty))


def _error_features(local: Local, near: Rows, mean: Tensor) -> Tensor:
    """The size and the skew of the errors around each query, for the noise model and the quantiles."""
    present, rank = (near.weight > 0).double(), torch.arange(near.y.shape[1], dtype=mean.dtype, device=mean.device)
    windows = torch.stack([(-rank / 6).exp(), (-rank / 40).exp()], 1)  # the nearest few, and most of them
    windows[0].fill_(1e-3)  # the first innovation shows only the distance from the prior mean
    counts = present @ windows + 1e-3
    sizes = (local.innovations.abs() @ windows + 1e-6) / counts

    deviation, share = (near.y - mean[:, None]) * present, local.weights.abs() + 1e-12
    spread = (share * deviation.abs()).sum(1, keepdim=True) / share.sum(1, keepdim=True) + 1e-6
    skew = (deviation / spread).tanh() @ windows[:, 1:] / counts[:, 1:]
    extremes = torch.stack((deviation / spread)[:, :24].aminmax(dim=1), 1).asinh()
    return torch.cat([sizes.log(), spread.log(), skew, extremes], 1)


def _index(
    shards: Shards[Rows], embedding: Embedding, global_model: NystromPosterior, settings: Settings
) -> Neighbours:
    with settings.progress.over("Indexing", shards, passes=1.5) as watched:
        placed = _placed(watched, embedding, global_model, settings.products)
        return build_index(settings.products, placed, settings.seed("cells"))


def _placed(
    shards: Shards[Rows], embedding: Embedding, global_model: NystromPosterior, products: Products
) -> Shards[Rows]:
    function = global_model.function
    return shards.map(lambda rows: replace(embedding(rows), baseline=function.predict(products, rows, rough=True)))
