"""A local GP on each query's nearest rows, which hands over to a global model beyond the data.

The refined metric learns to interpolate, so on its own it fails on next month's rows. The global
model is a Nyström GP in the AGOP metric. As the novelty passes its threshold, the mean and the
variance become its own, with its own varying noise. `mean.py` has the whole formula, with the trees.
A query costs a search, and k³ / 3 (Vecchia, 1988).

Rows that `extend` adds are unknown to the global model and the trees. As far as a query rests on
them, there is no handover.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, TypeAlias

import torch
from torch import Tensor

from scalerfm._encoding import Training
from scalerfm._metric import Embedding, Refined, Solve
from scalerfm._posteriors.base import (
    ByRow,
    Moments,
    Posterior,
    Support,
    novelty_threshold_of,
    trust,
)
from scalerfm._posteriors.draws import LocalRule
from scalerfm._posteriors.error_features import (
    error_size,
    local_error_features,
    tree_error_features,
)
from scalerfm._posteriors.joint import local_covariance
from scalerfm._posteriors.mean import Terms, fit_blend, fit_trees_share
from scalerfm._posteriors.nystrom import NystromPosterior
from scalerfm._posteriors.options import PosteriorOptions
from scalerfm._posteriors.queries import QUERY_ROWS, over_shared_queries
from scalerfm._runtime import Context
from scalerfm._trees import TreeMean, TreesIfPromising
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, moved
from scalerfm_solvers._neighbours import (
    Local,
    Neighbours,
    OneOutput,
    build_index,
    extend_index,
    neighbour_noise,
    solve_local,
)
from scalerfm_solvers._shards import Rows, Shards, capped, sample

_TUNING_ROWS = 8_192  # arbitrary, and plenty for a few numbers

# The model of varying noise is built on the posteriors, so it is handed in.
VaryNoise: TypeAlias = Callable[[Rows, Moments], Moments]
FitNoise: TypeAlias = Callable[[Posterior, Rows, Context], VaryNoise]


@dataclass(frozen=True)
class _Evidence(ByRow):
    """What the neighbours of n queries say."""

    terms: Tensor  # of the mean, as `Terms.table`
    novelty: Tensor
    added: Tensor  # the share of the weights that is on added rows
    error_features: Tensor


@dataclass(frozen=True)
class VecchiaPosterior(Posterior):
    name = "vecchia"

    embedding: Embedding
    neighbours: Neighbours | OneOutput
    n_neighbours: int
    ridge: float
    global_model: NystromPosterior
    scale: float = 1.0
    blend: tuple[float, ...] = (0.0, 0.0, 0.0)
    novelty_threshold: float = 1.0
    global_noise: VaryNoise | None = None
    first_added: int | None = None  # the position at which added rows begin
    trees: TreeMean | None = None
    trees_share: float = 0.0  # of the mean beyond the data
    repeats_out_of_fold: bool = True  # False before format 6, whose calibrations were made without

    @classmethod
    def untuned(
        cls,
        training: Training,
        refined: Refined,
        global_model: NystromPosterior,
        n_neighbours: int,
        context: Context,
    ) -> Self:
        neighbours = _index(training.everything, refined.embedding, global_model, context)
        return cls(refined.embedding, neighbours, n_neighbours, float(refined.ridge), global_model)

    def tuned(
        self,
        training: Training,
        trees: TreesIfPromising,
        context: Context,
        fit_noise: FitNoise | None,
    ) -> Self:
        posterior = self
        with context.progress.stage("Tuning", 2) as advance:
            if fit_noise is not None and training.can_tune:
                noise = context.on_a_worker(partial(fit_noise, self.global_model, training.tuning))
                posterior = replace(posterior, global_noise=noise)
            advance(1)
            rows = _tuning_rows(training, context)
            posterior, errors = posterior._tuned(rows, training, context)
        with context.progress.stage("Boosting", 1, delay=0.5):
            tree_mean = trees(errors)
            if tree_mean is None:
                return posterior
            return replace(posterior, trees=tree_mean)._tuned(rows, training, context)[0]

    def refit(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        global_rows = capped(shards, options.max_global_rows, context.seed("global"))
        global_model = self.global_model.refit(global_rows, options, context)
        neighbours = _index(shards, self.embedding, global_model, context)
        trees = self.refitted_trees(shards, options, context)
        return replace(self, global_model=global_model, neighbours=neighbours, trees=trees)

    def refitted_trees(
        self, shards: Shards[Rows], options: PosteriorOptions, context: Context
    ) -> TreeMean | None:
        if self.trees is None or options.trees is None:
            return self.trees
        return self.trees.refit(shards, len(self.embedding.factor), options.trees, context)

    def rolling(self, shards: Shards[Rows], context: Context) -> Self:
        return replace(self, neighbours=_index(shards, self.embedding, self.global_model, context))

    def extend(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        """The global model stays as it is, since the index holds its value at every row."""
        added = _embedded(shards, self.embedding, self.global_model, context.products).cache()
        first = added.reduce(lambda rows: int(rows.position.min()) if len(rows) else math.inf, min)
        seed = context.seed("cells")
        if isinstance(self.neighbours, OneOutput):  # which takes leave of the other outputs
            everything = added.then(self.neighbours.shards(added.runner))
            neighbours = build_index(context.products, everything, seed)
        else:
            neighbours = extend_index(context.products, self.neighbours, added, seed)
        return replace(self, neighbours=neighbours, first_added=self.first_added or int(first))

    def predict(self, products: Products, rows: Rows) -> Moments:
        z = self.embedding(rows).x
        near = self.neighbours.query(products, z, self.n_neighbours)
        return self.moments(products, rows, self._evidence(products, rows, z, near))

    def mean(self, products: Products, rows: Rows) -> Tensor:
        z = self.embedding(rows).x
        near = self.neighbours.query(products, z, self.n_neighbours)
        return self._mean(self._evidence(products, rows, z, near))

    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        return self.moments(products, rows, self._held_out(products, rows, before))

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        """The local and the global model each take their share of a row, as in `moments`."""
        z = self.embedding(rows).x
        near = self.neighbours.query(products, z, self.n_neighbours)
        t = self._trust(self._evidence(products, rows, z, near))
        local = local_covariance(products, z, near, self.ridge)
        local.mul_(self.scale).mul_(t.sqrt()).mul_(t.sqrt()[:, None])
        beyond = self.global_model.covariance(products, rows)
        beyond.mul_((1 - t).sqrt()).mul_((1 - t).sqrt()[:, None])
        return local.add_(beyond)

    @property
    def rule(self) -> LocalRule:
        return LocalRule((), self.ridge, self._condition)

    def _condition(
        self, products: Products, rows: Rows
    ) -> tuple[Moments, tuple[Tensor, Rows, Tensor, Tensor, Tensor]]:
        z = self.embedding(rows).x
        near = self.neighbours.query(products, z, self.n_neighbours)
        offsets = near.x - z[:, None]
        local = self.solve(products, offsets, near)
        g = self.global_model.function.predict(products, rows)
        moments = self.moments(products, rows, self.evidence(rows, offsets, near, local, g, False))
        noise = neighbour_noise(self.ridge, near.weight)
        return moments, (z, near, noise, local.weights, local.variance)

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

    def _held_out(self, products: Products, rows: Rows, before: Tensor | None) -> _Evidence:
        z = self.embedding(rows).x
        near = self.neighbours.query_others(products, rows.at(z), self.n_neighbours, before)
        return self._evidence(products, rows, z, near, held_out=True)

    def _evidence(
        self, products: Products, rows: Rows, z: Tensor, near: Rows, held_out: bool = False
    ) -> _Evidence:
        offsets = near.x - z[:, None]
        local = self.solve(products, offsets, near)
        g = self.global_model.function.predict(products, rows)
        return self.evidence(rows, offsets, near, local, g, held_out)

    def solve(self, products: Products, offsets: Tensor, near: Rows) -> Local:
        noise = neighbour_noise(self.ridge, near.weight)
        return solve_local(
            products, offsets, noise, near.y - self.global_model.hyperparameters.mean
        )

    def evidence(
        self, rows: Rows, offsets: Tensor, near: Rows, local: Local, g: Tensor, held_out: bool
    ) -> _Evidence:
        """From the local solve, and the global model's mean g."""
        prior_mean = self.global_model.hyperparameters.mean
        mean = prior_mean + local.mean
        unexplained = g - prior_mean - (local.weights * (near.baseline - prior_mean)).sum(1)
        repeats = (offsets[:, 0] == 0).all(1) & (near.weight[:, 0] > 0)
        shares = local.weights.abs()
        is_added = near.position >= (self.first_added or math.inf)
        added = (shares * is_added).sum(1) / (shares.sum(1) + 1e-300)
        terms = Terms(
            local=mean,
            global_mean=g,
            unexplained=unexplained,
            to_global=(1 - added) * (g - mean),
            to_repeat=repeats * (near.y[:, 0] - mean),
        )
        error_features = [local_error_features(local, near, mean), repeats[:, None]]

        if self.trees is not None:
            h = self._trees_mean(rows, near, repeats, held_out)
            tree_residuals = (local.weights * self.trees.residuals(near)).sum(1)
            terms = terms._replace(
                to_trees=(1 - added) * (h - mean),
                to_corrected_trees=(1 - added) * (h + tree_residuals - mean),
            )
            error_features.append(tree_error_features(h, tree_residuals, mean))
        novelty = local.variance.clamp(0, 1)
        return _Evidence(terms.table(), novelty, added, torch.cat(error_features, 1))

    def _trees_mean(self, rows: Rows, near: Rows, repeats: Tensor, held_out: bool) -> Tensor:
        """h(x). A query that repeats a row takes that row's out-of-fold value, as held-out rows do.

        The row's residual is measured from that value. Added to the trees that have learned the
        row, it would count twice.
        """
        assert self.trees is not None
        if held_out:
            return self.trees.leave_one_out(rows)
        if not self.repeats_out_of_fold:
            return self.trees.predict(rows)
        identity = torch.where(repeats, near.identity[:, 0], rows.identity)
        return self.trees.leave_one_out(replace(rows, identity=identity))

    def _trust(self, evidence: _Evidence) -> Tensor:
        return torch.maximum(trust(evidence.novelty, self.novelty_threshold), evidence.added)

    def _mean(self, evidence: _Evidence) -> Tensor:
        return Terms.of(evidence.terms).mean(self.blend, self.trees_share, self._trust(evidence))

    def moments(self, products: Products, rows: Rows, evidence: _Evidence) -> Moments:
        mean = self._mean(evidence)
        variance = self.scale * evidence.novelty
        noise = torch.full_like(mean, self.scale * self.ridge)

        trusted = self._trust(evidence)
        far = (trusted < 1).nonzero()[:, 0]
        if len(far):
            t = trusted[far]
            beyond = self._global_moments(products, rows[far])
            variance[far] = beyond.variance.lerp(variance[far], t)
            noise[far] = beyond.noise.lerp(noise[far], t)
        return Moments(mean, variance, noise, evidence.novelty, evidence.error_features)

    def _global_moments(self, products: Products, rows: Rows) -> Moments:
        moments = self.global_model.predict(products, rows)
        return moments if self.global_noise is None else self.global_noise(rows, moments)

    def _tuned(self, rows: Rows, training: Training, context: Context) -> tuple[Self, Tensor]:
        """Fit the blend, the output scale and the novelty threshold. With the errors that remain."""
        evidence = over_shared_queries(self, rows, training.horizon, self._held_out, context)
        table, novelty, y, weight = moved(
            (evidence.terms, evidence.novelty, rows.y, rows.weight), HOST
        )
        terms = Terms.of(table)
        error = y - terms.local
        sd = (novelty + self.ridge / weight).sqrt()

        blend = (0.0,) * terms.corrections().shape[1]
        if training.can_tune:  # g has seen the other rows, and would flatter itself on them
            size = sd * error_size(evidence.error_features).to(HOST)
            blend = fit_blend(terms, error, size, weight)
        remaining = error - terms.correction(blend)
        tuned = replace(
            self,
            scale=max(float((remaining / sd).square().mean()), 1e-12),
            blend=blend,
            novelty_threshold=novelty_threshold_of(novelty),
            trees_share=fit_trees_share(terms, error, weight),
        )
        return tuned, remaining


def _tuning_rows(training: Training, context: Context) -> Rows:
    if training.can_tune:
        return training.tuning[:_TUNING_ROWS]
    return sample(training.shards, QUERY_ROWS, context.seed("probe"))


def _index(
    shards: Shards[Rows], embedding: Embedding, global_model: NystromPosterior, context: Context
) -> Neighbours:
    with context.progress.over("Indexing", shards, passes=1.5) as watched:
        embedded = _embedded(watched, embedding, global_model, context.products)
        return build_index(context.products, embedded, context.seed("cells"))


def _embedded(
    shards: Shards[Rows], embedding: Embedding, global_model: NystromPosterior, products: Products
) -> Shards[Rows]:
    """The rows as the index holds them, with the global model's value at each."""
    g = global_model.function

    def embed(rows: Rows) -> Rows:
        return replace(embedding(rows), baseline=g.predict(products, rows, rough=True))

    return shards.map(embed)
