"""The local GP of models from before format 6. No fit makes one: it is here so that they predict as they did.

A query has local weights w on its neighbours. Then l = w'y is the local GP's mean, g the global
model's and h the trees'. y₀ is the target of a row that the query repeats, a is the share of w on
added rows, and t is the trust, or a if that is more.

    near = l + γ (g - w'g) + τ (y₀ - l) + (1 - a) [ρ (g - l) + α (h - l) + β (h + w'(y - h) - l)]
    far  = lerp(lerp(g, l + g - w'g, t), l + (1 - a) (h - l + t w'(y - h)), s)
    mean = lerp(far, near, t)

The variance goes from the local GP's to the global model's as t falls.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from scalerfm._metric import Embedding, Solve, is_repeat
from scalerfm._posteriors.base import Moments, Posterior, Support, trust
from scalerfm._posteriors.draws import LocalRule
from scalerfm._posteriors.error_features import local_error_features, tree_error_features
from scalerfm._posteriors.joint import Conditioning, local_covariance
from scalerfm._posteriors.mean import GlobalFit
from scalerfm._posteriors.nystrom import NystromPosterior
from scalerfm._posteriors.options import PosteriorOptions
from scalerfm._posteriors.vecchia import Queries, embedded, extended, index_of
from scalerfm._runtime import Context
from scalerfm._trees import TreeMean
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._neighbours import Neighbours, OneOutput, neighbour_noise, solve_local
from scalerfm_solvers._shards import Rows, Shards, capped


@dataclass(frozen=True)
class HandoverPosterior(Posterior):
    name = "vecchia"

    embedding: Embedding
    neighbours: Neighbours | OneOutput
    n_neighbours: int
    ridge: float
    global_model: NystromPosterior
    scale: float
    blend: tuple[float, ...]  # γ, ρ and τ, and with trees α and β
    novelty_threshold: float
    global_noise: Callable[[Rows, Moments], Moments] | None
    first_added: int | None  # the position at which added rows begin
    trees: TreeMean | None
    trees_share: float  # s

    def refit(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        global_rows = capped(shards, options.max_global_rows, context.seed("global"))
        own = replace(self, global_model=self.global_model.refit(global_rows, options, context))
        if self.trees is not None and options.trees is not None:
            width = len(self.embedding.factor)
            own = replace(own, trees=self.trees.refit(shards, width, options.trees, context))
        return replace(own, neighbours=index_of(shards, self.embedding, own._smooth, context))

    def extend(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        added = embedded(shards, self.embedding, self._smooth, context.products).cache()
        neighbours, first = extended(self.neighbours, added, context)
        return replace(self, neighbours=neighbours, first_added=self.first_added or first)

    def predict(self, products: Products, rows: Rows) -> Moments:
        return self._search(products, Queries(rows, self.embedding(rows).x))[0]

    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        return self._search(products, Queries.left_out(rows, self.embedding(rows).x, before))[0]

    def given(self, products: Products, queries: Queries, near: Rows) -> Moments:
        return self._with_trust(products, queries, near)[0]

    def conditioning(self, products: Products, rows: Rows) -> Conditioning:
        z = self.embedding(rows).x
        near = self.neighbours.query(products, z, self.n_neighbours)
        return Conditioning.of(products, z, near, self.ridge)

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        _, t = self._search(products, Queries(rows, self.embedding(rows).x))
        local = local_covariance(products, self.conditioning(products, rows))
        local.mul_(self.scale).mul_(t.sqrt()).mul_(t.sqrt()[:, None])
        beyond = self.global_model.covariance(products, rows)
        beyond.mul_((1 - t).sqrt()).mul_((1 - t).sqrt()[:, None])
        return local.add_(beyond)

    def attached(self, whole: Self, place: int, global_scale: float) -> Self:
        """One output's numbers, with the parts that it shares with the others."""
        assert isinstance(whole.neighbours, Neighbours)
        global_model = replace(
            whole.global_model,
            function=whole._smooth.output(place).function,
            hyperparameters=replace(whole.global_model.hyperparameters, scale=global_scale),
        )
        return replace(
            self,
            embedding=whole.embedding,
            neighbours=OneOutput(whole.neighbours, place),
            global_model=global_model,
            first_added=whole.first_added,
        )

    @property
    def rule(self) -> LocalRule:
        return LocalRule((), self.ridge, self._condition)

    @property
    def rank(self) -> int:
        return self.global_model.rank

    @property
    def solves(self) -> tuple[Solve, ...]:
        return self.global_model.solves

    @property
    def support(self) -> Support:
        return Support(self.embedding, self.neighbours, self.ridge)

    @property
    def index_file(self) -> Path | None:
        return self.neighbours.file

    @property
    def has_trees(self) -> bool:
        return self.trees is not None

    def locality(self, rows: Rows) -> Tensor:
        return self.neighbours.nearest_leaves(self.embedding(rows).x)

    @property
    def _smooth(self) -> GlobalFit:
        return GlobalFit(self.global_model.function, self.global_model.hyperparameters.ridge)

    def _condition(self, products: Products, rows: Rows) -> tuple[Moments, Conditioning]:
        return self.predict(products, rows), self.conditioning(products, rows)

    def _search(self, products: Products, queries: Queries) -> tuple[Moments, Tensor]:
        near = queries.nearest(products, self.neighbours, self.n_neighbours)
        return self._with_trust(products, queries, near)

    def _with_trust(
        self, products: Products, queries: Queries, near: Rows
    ) -> tuple[Moments, Tensor]:
        rows = queries.rows
        constant = self.global_model.hyperparameters.mean
        offsets = near.x - queries.z[:, None]
        noises = neighbour_noise(self.ridge, near.weight)
        solved = solve_local(products, offsets, noises, near.y - constant)
        w, local = solved.weights, constant + solved.mean
        novelty = solved.variance.clamp(0, 1)
        is_added = near.position >= (self.first_added or math.inf)
        added = (w.abs() * is_added).sum(1) / (w.abs().sum(1) + 1e-300)
        t = torch.maximum(trust(novelty, self.novelty_threshold), added)

        g = self.global_model.function.predict(products, rows)
        unexplained = g - constant - (w * (near.baseline - constant)).sum(1)
        repeats = is_repeat(offsets, near.weight)
        corrections = [unexplained, (1 - added) * (g - local), repeats * (near.y[:, 0] - local)]
        far = g.lerp(local + unexplained, t)
        features = [local_error_features(solved, near, local), repeats[:, None]]
        if self.trees is not None:
            h = self.trees.leave_one_out(rows) if queries.held_out else self.trees.predict(rows)
            residuals = (w * (near.y - self.trees.out_of_fold_at(near.identity, near.y))).sum(1)
            corrections += [(1 - added) * (h - local), (1 - added) * (h + residuals - local)]
            far = far.lerp(local + corrections[3].lerp(corrections[4], t), self.trees_share)
            features.append(tree_error_features(h, residuals, local))
        mean = far.lerp(local + torch.stack(corrections, 1) @ local.new_tensor(self.blend), t)

        variance = self.scale * novelty
        noise = torch.full_like(mean, self.scale * self.ridge)
        if len(novel := (t < 1).nonzero()[:, 0]):
            beyond = self.global_model.predict(products, rows[novel])
            if self.global_noise is not None:
                beyond = self.global_noise(rows[novel], beyond)
            variance[novel] = beyond.variance.lerp(variance[novel], t[novel])
            noise[novel] = beyond.noise.lerp(noise[novel], t[novel])
        return Moments(mean, variance, noise, novelty, torch.cat(features, 1)), t
