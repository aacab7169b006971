"""The GP on m centres: a compact model that holds no other row.

The variance is the m × m posterior's plus what the centres cannot represent (the DTC approximation
of Quiñonero-Candela and Rasmussen, 2005). That is n m² to fit, and m² for each query.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from scalerfm._metric import (
    Embedding,
    KernelRidge,
    Solve,
    factorise,
    residuals,
    solve_on_centres,
    solve_with_gaps,
)
from scalerfm._posteriors.base import Moments, Posterior, Support
from scalerfm._posteriors.draws import GlobalRule, Prior
from scalerfm._posteriors.options import PosteriorOptions
from scalerfm._runtime import Context
from scalerfm_solvers._kernels import ON_HOST, Products
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._linear import JITTER, NystromFactors, choose_centres, extend_nystrom
from scalerfm_solvers._machine import Transient
from scalerfm_solvers._neighbours import assign, build_index
from scalerfm_solvers._shards import Rows, Shards, capped, in_blocks

_LEAST_FLOAT32_RIDGE = 1e-4  # with less noise, a float32 solve stalls


@dataclass(frozen=True)
class NystromPosterior(Transient, Posterior):
    name = "nystrom"

    function: KernelRidge
    factors: NystromFactors
    hyperparameters: Hyperparameters
    gram_rows: int | None  # the sample behind the variance; None is every row, and exact

    @classmethod
    def fit(
        cls,
        shards: Shards[Rows],
        embedding: Embedding,
        hyperparameters: Hyperparameters,
        options: PosteriorOptions,
        context: Context,
        gram_rows: int | None = None,
        several: bool = False,
    ) -> Self:
        solver = replace(options.solver, name="nystrom")
        embedding = embedding.scaled(1 / hyperparameters.lengthscale)
        embedded = residuals(shards, embedding, hyperparameters.mean)
        sample = capped(embedded, gram_rows, context.seed("gram"))
        with context.progress.over("Fitting the centres", sample, passes=1.2) as watched:
            factors = factorise(embedded, hyperparameters.ridge, solver.n_centres, context, watched)
            # With every row's Gram matrix, the steps are too few for float32 to pay.
            if gram_rows is None or hyperparameters.ridge < _LEAST_FLOAT32_RIDGE:
                factors = replace(factors, centres=factors.centres.double())
            solution = (solve_with_gaps if several else solve_on_centres)(
                embedded, factors, solver, context
            )

        stage = "global model" if gram_rows else "posterior"
        solve = Solve.of(stage, solver.name, solution, solver.tolerance)
        function = KernelRidge(
            embedding, factors.centres, solution.value, hyperparameters.mean, solve
        )
        return cls(function, factors, replace(hyperparameters, lengthscale=1.0), gram_rows)

    def refit(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        embedding = self.function.embedding
        return self.fit(
            shards,
            embedding,
            self.hyperparameters,
            options,
            context,
            self.gram_rows,
            self.function.alpha.ndim == 2,
        )

    def extend(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        """New rows become centres too, until there are `n_centres`."""
        embedded = residuals(shards, self.function.embedding, self.hyperparameters.mean)
        centres = self.factors.centres.to(context.products.device)
        added = centres[:0].float()
        if (room := options.solver.n_centres - len(centres)) > 0:
            added = choose_centres(embedded, room, context.seed("centres"))
            nearest = centres[assign(added, centres)]
            added = added[(added != nearest).any(1)]
        factors, alpha = extend_nystrom(
            context.products, self.factors, self.function.alpha, embedded, added
        )
        function = replace(self.function, centres=factors.centres, alpha=alpha)
        return replace(self, function=function, factors=factors)

    def predict(self, products: Products, rows: Rows) -> Moments:
        variance = self.factors.variance(products, self.function.embedding(rows).x)
        return Moments.of_gp(self.function.predict(products, rows), variance, self.hyperparameters)

    def mean(self, products: Products, rows: Rows) -> Tensor:
        return self.function.predict(products, rows)

    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        """Leaving out a row of leverage h divides its residual by 1 - h. Centres and groups stay."""
        z = self.function.embedding(rows).x
        unrepresented, variance = self.factors.variance_parts(products, z)
        remaining = (1 - rows.weight * variance / self.hyperparameters.ridge).clamp_min(1e-9)
        mean = rows.y - (rows.y - self.function.predict(products, rows)) / remaining
        return Moments.of_gp(mean, unrepresented + variance / remaining, self.hyperparameters)

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        z = self.function.embedding(rows).x
        return self.hyperparameters.scale * self.factors.covariance(products, z)

    @property
    def rule(self) -> GlobalRule:
        factors = self.factors

        def coefficients(products: Products, prior: Prior) -> Tensor:
            centres = factors.on(products.device).centres.double()
            keys = torch.arange(len(centres), device=centres.device)
            at_centres = prior.observed(centres, torch.full_like(centres[:, 0], JITTER), keys)
            return factors.error_coefficients(at_centres, prior.noise(keys, stream=1))

        embedding = self.function.embedding
        return GlobalRule((), factors.ridge, embedding, factors.centres, self.predict, coefficients)

    @property
    def rank(self) -> int:
        return len(self.factors.centres)

    @property
    def solves(self) -> tuple[Solve, ...]:
        return (self.function.solve,)

    @cached_property
    def support(self) -> Support:
        centres = self.factors.centres.float().cpu()
        rows = Rows.of(centres, centres.new_zeros(len(centres)))
        timeless = replace(rows, time=rows.time - math.inf)
        index = build_index(ON_HOST, in_blocks(timeless), seed=0)
        return Support(self.function.embedding, index, self.hyperparameters.ridge)
