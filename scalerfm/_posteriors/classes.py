"""Probabilities of classes: a local GP, a global one and trees, stacked on held-out rows.

Both GPs regress the classes' indicators, as xRFM does. The index holds each row's class and nothing
for each class, so a query costs one search and one factorisation however many there are. Beyond the
data, the log probabilities fade to the priors'.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding import Strata, Training, class_of
from scalerfm._metric import (
    Embedding,
    KernelRidge,
    Refined,
    Solve,
    class_means,
    class_sums,
    log_floored,
)
from scalerfm._posteriors.base import ByRow, Searched, Support, novelty_threshold_of
from scalerfm._posteriors.options import PosteriorOptions
from scalerfm._posteriors.queries import QUERY_ROWS, over_shared_queries
from scalerfm._posteriors.stacking import Stack
from scalerfm._runtime import Context
from scalerfm._trees import ClassTrees
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, Array, moved
from scalerfm_solvers._neighbours import (
    Neighbours,
    build_index,
    extend_index,
    neighbour_noise,
    solve_local,
)
from scalerfm_solvers._shards import Rows, Shards, sample

# Arbitrary, but saved stacks were fitted to them: a change is a new format.
_FLOORS = (0.003, 0.05)  # of a GP's mean
_RANKS = (2.0, 20.0)  # over which the weight of a neighbour's vote falls by e
_PRIOR_VOTES = 0.5
_LOCAL = len(_FLOORS) + 1 + len(_RANKS)  # the opinions that come from the neighbours
# Arbitrary: where a stack starts from, and stays if its rows say little.
_EXPECTED = (0.1, 0.2, 0.5, 0.0, 0.3)  # the slopes of the neighbours' opinions
_TREES_SHARE = 0.5
_MOST_OPINIONS = 400_000  # tuning rows times classes. Arbitrary


@dataclass(frozen=True)
class Opinions(ByRow):
    values: Tensor  # (n, classes, f)
    novelty: Tensor


@dataclass(frozen=True)
class ClassPosterior(Searched):
    name = "vecchia"

    embedding: Embedding
    neighbours: Neighbours
    n_neighbours: int
    ridge: float
    priors: Tensor
    global_model: KernelRidge  # of the indicators less the priors
    stack: Stack
    novelty_threshold: float = 1.0
    trees: ClassTrees | None = None
    first_added: int | None = None  # the position at which added rows begin
    local_stack: Stack | None = None  # of the neighbours' opinions alone, for those rows

    @classmethod
    def fit(
        cls,
        training: Training,
        refined: Refined,
        global_model: KernelRidge,
        options: PosteriorOptions,
        context: Context,
    ) -> Self:
        assert training.strata is not None
        priors = training.strata.priors
        neighbours = _index(training.everything, refined.embedding, context)
        untuned = Stack(priors.new_tensor(_EXPECTED), torch.zeros_like(priors))
        posterior = cls(
            refined.embedding,
            neighbours,
            options.n_neighbours,
            float(refined.ridge),
            priors,
            global_model,
            untuned,
        )
        return posterior._tuned(training, options, context)

    def _tuned(self, training: Training, options: PosteriorOptions, context: Context) -> Self:
        """Any row can be left out of the index, but only tuning rows are new to the global model.

        So the neighbours' stack is fitted first, to more rows, and the whole stack starts from it.
        """
        held_out = partial(self._held_out, grouped=training.grouped)

        def opinions_of(rows: Rows) -> tuple[Rows, Opinions]:
            opinions = over_shared_queries(self, rows, training.horizon, held_out, context)
            return moved((rows, opinions), HOST)

        def fit(opinions: Tensor, rows: Rows, expected: Array) -> Stack:
            weight = evidence_of(rows, training.grouped)
            return Stack.fit(opinions.numpy(), class_of(rows.y).numpy(), weight.numpy(), expected)

        with context.progress.stage("Tuning", 1):
            most = max(_MOST_OPINIONS // len(self.priors), QUERY_ROWS)
            tuning = opinions_of(training.tuning[:most]) if training.can_tune else None
            if tuning is not None and len(tuning[0]) >= QUERY_ROWS:
                rows, opinions = tuning
            else:
                rows, opinions = opinions_of(
                    sample(training.everything, QUERY_ROWS, context.seed("probe"))
                )
            local_stack = fit(opinions.values[..., :_LOCAL], rows, np.array(_EXPECTED))
            expected = np.r_[local_stack.slopes, np.zeros(opinions.values.shape[2] - _LOCAL)]
            posterior = replace(
                self,
                stack=replace(local_stack, slopes=torch.tensor(expected)),
                local_stack=local_stack,
                novelty_threshold=novelty_threshold_of(opinions.novelty),
            )
            if tuning is None:
                return posterior
            rows, opinions = tuning
            stack = fit(opinions.values, rows, expected)
        with context.progress.stage("Boosting", 1, delay=0.5):
            gp_loss = log_loss_of(stack(opinions.values), rows)
            trees = ClassTrees.if_promising(training, gp_loss, options.trees, context)
            if trees is not None:
                values = torch.cat([opinions.values, trees.log_probabilities(rows)[..., None]], 2)
                stack = fit(values, rows, np.r_[expected * (1 - _TREES_SHARE), _TREES_SHARE])
        return replace(posterior, trees=trees, stack=stack)

    def refit(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        """With other rows in the index and behind the trees."""
        trees = self.trees
        if trees is not None and options.trees is not None:
            strata = Strata.of(shards, len(self.priors))
            trees = trees.refit(shards, strata, len(self.embedding.factor), options.trees, context)
        return replace(self, neighbours=_index(shards, self.embedding, context), trees=trees)

    def rolling(self, shards: Shards[Rows], context: Context) -> Self:
        """Over these rows, so that `leave_one_out` can predict each of them from its past alone."""
        return replace(self, neighbours=_index(shards, self.embedding, context))

    def extend(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        added = shards.map(self.embedding).cache()
        first = added.reduce(lambda rows: int(rows.position.min()) if len(rows) else math.inf, min)
        neighbours = extend_index(context.products, self.neighbours, added, context.seed("cells"))
        return replace(self, neighbours=neighbours, first_added=self.first_added or int(first))

    def predict(self, products: Products, rows: Rows) -> Tensor:
        """(n, classes + 1) log probabilities among the data, and last the novelty."""
        z = self.embedding(rows).x
        return self._stacked(
            products, rows, z, self.neighbours.query(products, z, self.n_neighbours)
        )

    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Tensor:
        """As `predict`, from the neighbours of other groups that came ``before`` each row's cutoff."""
        z = self.embedding(rows).x
        near = self.neighbours.query(products, z, self.n_neighbours, rows.group, before)
        return self._stacked(products, rows, z, near)

    def _stacked(self, products: Products, rows: Rows, z: Tensor, near: Rows) -> Tensor:
        opinions, weights = self._opinions(products, rows, z, near)
        values = opinions.values
        if self.trees is not None:
            values = torch.cat([values, self.trees.log_probabilities(rows)[..., None]], 2)
        log_p = self.stack(values)
        if self.first_added is not None and self.local_stack is not None:
            # The global model and the trees know nothing of added rows.
            shares = weights.abs() / (weights.abs().sum(1, keepdim=True) + 1e-300)
            added = (shares * (near.position >= self.first_added)).sum(1, keepdim=True)
            log_p = log_p.lerp(self.local_stack(values[..., :_LOCAL]), added).log_softmax(1)
        return torch.column_stack([log_p, opinions.novelty])

    @property
    def has_trees(self) -> bool:
        return self.trees is not None

    @property
    def solves(self) -> tuple[Solve, ...]:
        return (self.global_model.solve,)

    @property
    def index_file(self) -> Path | None:
        return self.neighbours.file

    @property
    def support(self) -> Support:
        return Support(self.embedding, self.neighbours, self.ridge)

    def locality(self, rows: Rows) -> Tensor:
        return self.neighbours.nearest_leaves(self.embedding(rows).x)

    def _held_out(
        self, products: Products, rows: Rows, before: Tensor | None, grouped: bool
    ) -> Opinions:
        """A row's repeats stay among its neighbours, since new rows will have repeats there too."""
        z = self.embedding(rows).x
        if grouped or before is not None:
            near = self.neighbours.query(products, z, self.n_neighbours, rows.group, before)
        else:
            near = self.neighbours.query_without_own(products, rows.at(z), self.n_neighbours)
        return self._opinions(products, rows, z, near)[0]

    def _opinions(
        self, products: Products, rows: Rows, z: Tensor, near: Rows
    ) -> tuple[Opinions, Tensor]:
        """With the neighbours' weights."""
        priors = self.priors.to(rows.device)
        noise = neighbour_noise(self.ridge, near.weight)
        local = solve_local(products, near.x - z[:, None], noise, near.y)
        means = class_means(local.weights, near.y, priors)
        values = [*(log_floored(means, floor) for floor in _FLOORS), means]

        rank = torch.arange(near.y.shape[1], device=rows.device)
        for reach in _RANKS:
            votes = class_sums(near.weight * (-rank / reach).exp(), near.y, len(priors))
            values.append((votes + _PRIOR_VOTES * priors).log())

        global_means = priors + self.global_model.predict(products, rows)
        values += [log_floored(global_means, _FLOORS[-1]), global_means]
        return Opinions(torch.stack(values, 2), local.variance.clamp(0, 1)), local.weights


def evidence_of(rows: Rows, grouped: bool) -> Tensor:
    """Each row's weight, in independent rows. A group's rows err together, so m count as √m.

    All the rows are discounted alike. A group's size may depend on its outcome, and a discount for
    each group would then change the classes' shares.
    """
    weight = rows.weight / rows.weight.mean()
    if not grouped:
        return weight
    _, sizes = rows.group.unique(return_counts=True)
    return weight.mul(sizes.double().sqrt().sum() / len(rows))


def log_loss_of(log_p: Tensor, rows: Rows) -> float:
    losses = -log_p.gather(1, class_of(rows.y)[:, None])[:, 0]
    return float(losses @ rows.weight / rows.weight.sum())


def _index(shards: Shards[Rows], embedding: Embedding, context: Context) -> Neighbours:
    with context.progress.over("Indexing", shards, passes=1.5) as watched:
        return build_index(context.products, watched.map(embedding), context.seed("cells"))
