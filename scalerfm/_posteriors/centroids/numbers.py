"""The posterior of a number that holds no row.

    mean(x) = g(x) + s (h(x, z(x)) - g(x))

g is the GP on centroids, and h boosted trees that also see the learned embedding z. Their share s has
the least held-out error. Among the data, the GP's variances are scaled to that error. Beyond the data
they are its own, and the mean's distance from the prior's counts as doubt too, since g carries slopes on.
"""

from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding import Training, microaggregated
from scalerfm._metric import Embedding, Solve
from scalerfm._posteriors.base import Moments, Posterior, Support, novelty_threshold_of, trust
from scalerfm._posteriors.centroids.gp import CentroidGP, Sample
from scalerfm._posteriors.draws import Rule
from scalerfm._posteriors.error_features import tree_error_features
from scalerfm._posteriors.options import PosteriorOptions
from scalerfm._posteriors.queries import QUERY_ROWS
from scalerfm._posteriors.tree_blend import share_of
from scalerfm._runtime import Context
from scalerfm._trees import (
    Examples,
    FoldedTrees,
    Stopping,
    TreeOptions,
    features_of,
    folds_of,
    most_tree_rows,
)
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._machine import HOST, Transient, moved
from scalerfm_solvers._shards import Rows, Shards, sample


@dataclass(frozen=True)
class OutOfFold(Transient):
    """Of the sampled rows. Only the fit has it, to learn the spread."""

    positions: Tensor  # increasing
    means: Tensor  # (n, 2) g and h


@dataclass(frozen=True)
class CentroidPosterior(Posterior):
    name = "nystrom"
    holds_rows = False

    gp: CentroidGP
    directions: int  # of z, that the trees see
    window: float | None  # of a fold in time
    trees: FoldedTrees | None = None
    share: float = 0.0
    variance_factor: float = 1.0  # among the data
    novelty_threshold: float = 1.0
    out_of_fold: OutOfFold | None = None

    @classmethod
    def fit(
        cls,
        training: Training,
        embedding: Embedding,
        options: PosteriorOptions,
        context: Context,
        known: Hyperparameters | None = None,
    ) -> tuple[str, Self]:
        """With the kernel's name. The work is on a sample, whose size does not grow with the table."""
        own = options.centroids
        assert own is not None
        window = None if training.horizon is None else training.horizon.span
        tuning = moved(training.tuning, HOST)
        trusts_tuning = own.trusts(training)
        rows, folds = _sampled(training.shards, tuning.x.shape[1], window, options, context)
        sampled = Sample(rows, folds, tuning, trusts_tuning)
        trees = options.trees
        if trees is not None and not trees.can_be_weighed(training):
            trees = None

        def fit(context: Context) -> tuple[str, Self]:
            of_gp = sampled.first(options.max_global_rows or len(rows), len(tuning))
            n_centres = options.solver.n_centres
            kernel, gp, by_fold = CentroidGP.fit(
                of_gp, embedding, n_centres, options, context.products, known
            )
            products = context.with_kernel(kernel).products
            g = sampled.out_of_fold(by_fold, gp.function, products)
            posterior, means = cls(gp, own.directions, window), torch.stack([g, g], 1)
            if trees is not None:
                posterior, means = posterior._with_trees(
                    sampled, means, trees, context.seed("trees")
                )
            return kernel, posterior._tuned(sampled, means, own.least_rows, products)

        with context.progress.stage("Fitting the centres", 1):
            return context.on_a_worker(fit)

    def refit(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        own = options.centroids
        assert own is not None
        width = len(self.gp.function.embedding.factor)
        rows, folds = _sampled(shards, width, self.window, options, context)

        def fit(context: Context) -> tuple[CentroidGP, FoldedTrees | None]:
            gp = self.gp.refit(rows[: options.max_global_rows], own, context.products)
            trees = self.trees
            if trees is not None and options.trees is not None:
                examples, stopping = Examples.of(self._widened(rows)), Stopping(None, trees.rounds)
                seed = context.seed("trees")
                trees, _ = FoldedTrees.fit(examples, folds.numpy(), stopping, options.trees, seed)
            return gp, trees

        gp, trees = context.on_a_worker(fit)
        return replace(self, gp=gp, trees=trees, out_of_fold=None)

    def extend(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> NoReturn:
        raise NotImplementedError("The estimators refuse to add rows to a model that holds none.")

    def without_rows(self) -> Self:
        return replace(self, out_of_fold=None)

    def predict(self, products: Products, rows: Rows) -> Moments:
        return self._moments(products, rows, self._means(products, rows))

    def mean(self, products: Products, rows: Rows) -> Tensor:
        g, h = self._means(products, rows).unbind(1)
        return g.lerp(h, self.share)

    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        """Each row's fold is left out. A row outside the sample was never learned from."""
        assert self.out_of_fold is not None
        known = self.out_of_fold.on(rows.device)
        places = torch.searchsorted(known.positions, rows.position.contiguous())
        places = places.clamp_max_(len(known.positions) - 1)
        means = known.means[places]
        if len(unseen := (known.positions[places] != rows.position).nonzero()[:, 0]):
            means[unseen] = self._means(products, rows[unseen])
        return self._moments(products, rows, means)

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        return self.variance_factor * self.gp.spread.covariance(products, rows)

    @property
    def rule(self) -> Rule[Any]:
        return self.gp.spread.rule(self.predict)

    @property
    def solves(self) -> tuple[Solve, ...]:
        return (self.gp.function.solve,)

    @property
    def support(self) -> Support:
        return self.gp.spread.support

    @property
    def rank(self) -> int:
        return len(self.gp.weights)

    @property
    def has_trees(self) -> bool:
        return self.trees is not None

    def _means(self, products: Products, rows: Rows) -> Tensor:
        """(n, 2) g, and h or else g again."""
        g = self.gp.function.predict(products, rows)
        h = g if self.trees is None else self.trees.forest.at(features_of(self._widened(rows)))
        return torch.stack([g, h], 1)

    def _widened(self, rows: Rows) -> Rows:
        return self.gp.widened(rows, self.directions)

    def _moments(self, products: Products, rows: Rows, means: Tensor) -> Moments:
        g, h = means.unbind(1)
        mean = g.lerp(h, self.share)
        own = self.gp.spread.predict(products, rows)
        trusted = trust(own.novelty, self.novelty_threshold)
        factor = 1 + trusted * (self.variance_factor - 1)
        variance = factor * own.variance + (1 - trusted) * own.novelty * mean.square()
        error_features = own.error_features
        if self.trees is not None:
            error_features = tree_error_features(h, torch.zeros_like(h), g)
        return Moments(mean, variance, factor * own.noise, own.novelty, error_features)

    def _with_trees(
        self, sampled: Sample, means: Tensor, options: TreeOptions, seed: int
    ) -> tuple[Self, Tensor]:
        """If they clearly lower the tuning rows' error. With the means out of fold, which they join."""
        tuning = Examples.of(self._widened(sampled.tuning))
        examples = Examples.of(self._widened(sampled.rows))
        folds = sampled.folds.numpy()
        trees, values = FoldedTrees.fit(examples, folds, Stopping(tuning), options, seed)
        g = means[:, 0]
        h = torch.from_numpy(np.r_[trees.forest(tuning.x), values])
        judges = sampled.judges
        own = slice(len(judges))
        share, is_clear = share_of((h - g)[own], judges.y - g[own], judges.weight)
        if not (is_clear or options.always):
            return self, means
        return replace(self, trees=trees, share=share), torch.stack([g, h], 1)

    def _tuned(self, sampled: Sample, means: Tensor, least_rows: int, products: Products) -> Self:
        judges = sampled.judges[:QUERY_ROWS]
        own = moved(self.gp.spread.predict(products, moved(judges, products.device)), HOST)
        g, h = means[: len(judges)].unbind(1)
        errors = judges.y - g.lerp(h, self.share)
        factor = errors.square().sum() / own.weighed(judges.weight).total.sum()
        positions, order = sampled.joined()[0].position.sort()
        return replace(
            self,
            variance_factor=max(float(factor), 1e-12),
            novelty_threshold=novelty_threshold_of(microaggregated(own.novelty, least_rows)),
            out_of_fold=OutOfFold(positions, means[order]),
        )


def _sampled(
    shards: Shards[Rows],
    width: int,
    window: float | None,
    options: PosteriorOptions,
    context: Context,
) -> tuple[Rows, Tensor]:
    """Rows enough for the GP and for the trees, on the host, with each one's fold."""
    trees = options.trees or TreeOptions(always=False, thorough=False)
    count = most_tree_rows(width, trees)
    if options.max_global_rows is not None:
        count = max(options.max_global_rows, 0 if options.trees is None else count)
    rows = moved(sample(shards, count, context.seed("trees")), HOST)
    return rows, torch.from_numpy(folds_of(rows, window, trees, context.seed("trees")))
