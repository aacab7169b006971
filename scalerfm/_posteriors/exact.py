"""The exact GP on every row: by Cholesky factorisation while that is affordable, then iteratively."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from scalerfm._metric import DIRECT_ROWS, Embedding, Solve
from scalerfm._posteriors.base import ExactGP, Moments, Posterior, Support
from scalerfm._posteriors.cholesky import Cholesky
from scalerfm._posteriors.draws import Rule
from scalerfm._posteriors.iterative import Iterative
from scalerfm._posteriors.options import PosteriorOptions
from scalerfm._posteriors.tree_blend import TreeBlend
from scalerfm._runtime import LIBRARY_BYTES, Context
from scalerfm_solvers._kernels import Products, Rates
from scalerfm_solvers._learning import Hyperparameters, LengthAndRidge, rms_distance
from scalerfm_solvers._machine import HOST, moved
from scalerfm_solvers._shards import Rows, Shards, gather

_CHOLESKY_ROWS = 10_000  # on the host, where three such matrices take 2.4 GB
_MOST_CHOLESKY_ROWS = 20_000  # on a card. A CPU that loads the model factorises it again, in 6 GB


def exact_solver(options: PosteriorOptions, n_rows: int, rates: Rates) -> str:
    """The solver's name: "direct", "cg" or "eigenpro"."""
    if options.solver.name in ("direct", "cg", "eigenpro"):
        return options.solver.name
    limit = options.memory_limit
    in_limit = limit is None or rates.is_card or LIBRARY_BYTES + 3 * 8 * n_rows**2 < limit
    in_time = n_rows <= min(rates.dense_rows(_CHOLESKY_ROWS), _MOST_CHOLESKY_ROWS)
    affordable = n_rows <= DIRECT_ROWS or (in_limit and in_time)
    return "direct" if affordable and options.variance != "bound" else "cg"


@dataclass(frozen=True)
class ExactPosterior(Posterior):
    """The engine is chosen afresh whenever the rows change."""

    name = "exact"

    engine: Cholesky | Iterative
    trees: TreeBlend | None = None

    @classmethod
    def fit(
        cls,
        shards: Shards[Rows],
        embedding: Embedding,
        hyperparameters: Hyperparameters,
        options: PosteriorOptions,
        context: Context,
    ) -> Self:
        embedding = embedding.scaled(1 / hyperparameters.lengthscale)
        rows = gather(shards.map(embedding))
        gp = ExactGP(embedding, replace(hyperparameters, lengthscale=1.0), rows)
        return cls._solved(gp, options, context)

    @classmethod
    def _solved(cls, gp: ExactGP, options: PosteriorOptions, context: Context) -> Self:
        def factorise(own: Context) -> Cholesky:
            return Cholesky.fit(own.products, gp.rows, gp.embedding, gp.hyperparameters)

        solver = replace(options.solver, name=exact_solver(options, len(gp.rows), context.rates))
        if solver.name == "direct":
            return cls(context.on_a_worker(factorise))
        with context.progress.stage("Solving", 1):
            return cls(Iterative.fit(gp, replace(options, solver=solver), context))

    def refit(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        engine = self.engine
        refitted = self.fit(shards, engine.embedding, engine.hyperparameters, options, context)
        return replace(
            refitted, trees=self.trees and self.trees.refit(shards, options.trees, context)
        )

    def extend(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        held = self.engine.on(context.products.device).rows
        added = gather(shards.map(self.engine.embedding))
        gp = self.as_exact_gp()._replace(rows=Rows.concatenate([held, added]))
        trees = self.trees and self.trees.extend(shards, options.trees, context)
        return replace(self._solved(gp, options, context), trees=trees)

    def settle(self, kernel: str, options: PosteriorOptions) -> PosteriorOptions:
        """The kernel, its lengthscale and ridge, and whether there are trees: too few numbers to overfit."""
        engine = self.engine
        likelihood = LengthAndRidge(1 / rms_distance(engine.rows.x), engine.hyperparameters.ridge)
        trees = replace(options.trees, always=True) if options.trees and self.trees else None
        options = options.refining(settled_kernel=kernel)
        return replace(options, trees=trees, settled_likelihood=likelihood)

    def jackknifed(
        self, shards: Shards[Rows], options: PosteriorOptions, context: Context
    ) -> Posterior:
        """The trees stay as they are, since they have no leave-one-out formula."""
        if not isinstance(self.engine, Cholesky):
            return self
        extended = replace(self, trees=None).extend(shards, options, context)
        return _Jackknifed(moved(extended.engine, HOST), self.trees)

    def predict(self, products: Products, rows: Rows) -> Moments:
        moments = self.engine.predict(products, rows)
        return moments if self.trees is None else self.trees.predict(rows, moments)

    def mean(self, products: Products, rows: Rows) -> Tensor:
        mean = self.engine.mean(products, rows)
        if self.trees is None:
            return mean
        return self.trees.predict(
            rows, Moments.of_gp(mean, 0 * mean, self.engine.hyperparameters)
        ).mean

    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        moments = self.engine.leave_one_out(products, rows)
        return moments if self.trees is None else self.trees.leave_one_out(rows, moments)

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        covariance = self.engine.covariance(products, rows)
        if self.trees is None:
            return covariance
        factor = self.trees.variance_factor(self.engine.predict(products, rows)).sqrt()
        return covariance.mul_(factor).mul_(factor[:, None])

    @property
    def rule(self) -> Rule[Any]:
        return self.engine.rule(self.predict)

    @property
    def rank(self) -> int:
        return len(self.engine.rows)

    @property
    def solves(self) -> tuple[Solve, ...]:
        return (self.engine.solve,)

    @property
    def support(self) -> Support:
        return self.engine.support

    @property
    def solves_for_queries(self) -> bool:
        return self.engine.solves_for_queries

    @property
    def has_trees(self) -> bool:
        return self.trees is not None

    def for_means(self) -> Self:
        return replace(self, engine=self.engine.for_means())

    def as_exact_gp(self) -> ExactGP:
        return ExactGP(self.engine.embedding, self.engine.hyperparameters, self.engine.rows)


@dataclass(frozen=True)
class _Jackknifed(ExactPosterior):
    """Knows the rows that it holds by their positions, and predicts each as if it did not."""

    def predict(self, products: Products, rows: Rows) -> Moments:
        held = torch.isin(rows.position, self.engine.on(rows.device).rows.position)
        parts = [self.leave_one_out(products, rows[held], None)] if held.any() else []
        if not held.all():
            parts.append(super().predict(products, rows[~held]))
        return Moments.concatenate(parts)[(~held).argsort(stable=True).argsort()]
