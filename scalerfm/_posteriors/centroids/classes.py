"""Probabilities of classes that hold no row: a GP on centroids and trees, stacked on held-out rows.

The GP regresses the classes' indicators less their priors. The trees see a row's features and its
leading coordinates in the learned metric.
"""

from dataclasses import dataclass, replace
from typing import NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding import Strata, Training, class_of, microaggregated
from scalerfm._metric import Embedding, Solve, as_indicators, log_floored
from scalerfm._posteriors.base import Searched, novelty_threshold_of
from scalerfm._posteriors.centroids.gp import CentroidGP, Sample
from scalerfm._posteriors.classes import evidence_of, log_loss_of
from scalerfm._posteriors.options import PosteriorOptions
from scalerfm._posteriors.queries import QUERY_ROWS
from scalerfm._posteriors.stacking import Stack
from scalerfm._runtime import Context
from scalerfm._trees import ClassTrees, TreeOptions, folds_of
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, Array, moved
from scalerfm_solvers._shards import Rows, Shards

_FLOORS = (0.003, 0.05)  # of the GP's mean. Saved stacks were fitted to them
_EXPECTED = (0.3, 0.5, 1.0)  # the slopes of the GP's opinions, where a stack starts from
_TREES_SHARE = 0.5  # likewise


@dataclass(frozen=True)
class CentroidClasses(Searched):
    name = "nystrom"
    holds_rows = False
    index_file = None

    gp: CentroidGP
    priors: Tensor
    stack: Stack
    novelty_threshold: float
    directions: int  # of the metric, that the trees see
    trees: ClassTrees | None = None

    @classmethod
    def fit(
        cls, training: Training, embedding: Embedding, options: PosteriorOptions, context: Context
    ) -> tuple[str, Self]:
        """With the kernel's name."""
        own, strata = options.centroids, training.strata
        assert own is not None and strata is not None
        priors = strata.priors
        window = None if training.horizon is None else training.horizon.span
        rows = _sampled(training.shards, strata, options, context)
        of_trees = options.trees or TreeOptions(always=False, thorough=False)
        folds = torch.from_numpy(folds_of(rows, window, of_trees, context.seed("trees")))
        tuning = moved(training.tuning[: own.most_values // len(priors)], HOST)
        trusts_tuning, grouped = own.trusts(training), training.grouped
        n_centres = min(options.solver.n_centres, own.most_coefficients // len(priors))

        def fit(context: Context) -> tuple[str, Self, Tensor]:
            sample = Sample(_centred(rows, priors), folds, _centred(tuning, priors), trusts_tuning)
            kernel, gp, by_fold = CentroidGP.fit(
                sample, embedding, n_centres, options, context.products
            )
            products = context.with_kernel(kernel).products
            n_others = 0 if trusts_tuning else QUERY_ROWS
            judges = Rows.concatenate([tuning, rows[:n_others]])
            means = sample.first(n_others, len(tuning)).out_of_fold(by_fold, gp.function, products)
            opinions = _opinions(priors + means)
            stack = _stack(opinions, judges, grouped, np.array(_EXPECTED))
            probe = moved(judges[:QUERY_ROWS], products.device)
            novelty = microaggregated(gp.spread.predict(products, probe).novelty, own.least_rows)
            posterior = cls(gp, priors, stack, novelty_threshold_of(novelty), own.directions)
            return kernel, posterior, opinions[: len(tuning)]

        posterior: Self
        with context.progress.stage("Fitting the centres", 1):
            kernel, posterior, opinions = context.on_a_worker(fit)
        if not training.can_tune:
            return kernel, posterior
        with context.progress.stage("Boosting", 1, delay=0.5):
            return kernel, posterior._with_trees(training, tuning, opinions, options, context)

    def _with_trees(
        self,
        training: Training,
        tuning: Rows,
        opinions: Tensor,
        options: PosteriorOptions,
        context: Context,
    ) -> Self:
        """``opinions`` are those of the GP without the tuning rows, on them."""
        gp_loss = log_loss_of(self.stack(opinions), tuning)
        trees = ClassTrees.if_promising(
            training.map(self._widened), gp_loss, options.trees, context
        )
        if trees is None:
            return self
        of_trees = trees.log_probabilities(self._widened(tuning))[..., None]
        expected = np.r_[self.stack.slopes.numpy() * (1 - _TREES_SHARE), _TREES_SHARE]
        stack = _stack(torch.cat([opinions, of_trees], 2), tuning, training.grouped, expected)
        return replace(self, trees=trees, stack=stack)

    def refit(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        own = options.centroids
        assert own is not None
        strata = Strata.of(shards, len(self.priors))
        rows = _centred(_sampled(shards, strata, options, context), self.priors)
        gp = context.on_a_worker(lambda there: self.gp.refit(rows, own, there.products))
        trees = self.trees
        if trees is not None and options.trees is not None:
            width = rows.x.shape[1] + self.directions
            trees = trees.refit(shards.map(self._widened), strata, width, options.trees, context)
        return replace(self, gp=gp, trees=trees)

    def extend(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> NoReturn:
        raise NotImplementedError("The estimators refuse to add rows to a model that holds none.")

    def rolling(self, shards: Shards[Rows], context: Context) -> None:
        """It cannot predict each row from that row's own past."""

    def predict(self, products: Products, rows: Rows) -> Tensor:
        """(n, classes + 1) log probabilities among the data, and last the novelty."""
        opinions = _opinions(self.priors.to(rows.device) + self.gp.function.predict(products, rows))
        if self.trees is not None:
            of_trees = self.trees.log_probabilities(self._widened(rows))
            opinions = torch.cat([opinions, of_trees[..., None]], 2)
        novelty = self.gp.spread.predict(products, rows).novelty
        return torch.column_stack([self.stack(opinions), novelty])

    @property
    def has_trees(self) -> bool:
        return self.trees is not None

    @property
    def solves(self) -> tuple[Solve, ...]:
        return (self.gp.function.solve,)

    def _widened(self, rows: Rows) -> Rows:
        return self.gp.widened(rows, self.directions)


def _sampled(
    shards: Shards[Rows], strata: Strata, options: PosteriorOptions, context: Context
) -> Rows:
    assert options.centroids is not None
    most = options.centroids.most_values // len(strata)
    count = min(options.max_global_rows or most, most)
    return moved(strata.sample(shards, count, context.seed("classes")), HOST)


def _centred(rows: Rows, priors: Tensor) -> Rows:
    return as_indicators(torch.arange(len(priors)), priors, rows)


def _opinions(means: Tensor) -> Tensor:
    """(n, classes, 3) from the GP's means of the indicators."""
    return torch.stack([*(log_floored(means, floor) for floor in _FLOORS), means], 2)


def _stack(opinions: Tensor, rows: Rows, grouped: bool, expected: Array) -> Stack:
    weight = evidence_of(rows, grouped).numpy()
    return Stack.fit(opinions.numpy(), class_of(rows.y).numpy(), weight, expected)
