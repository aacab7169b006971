"""The GP on m centres: a compact model that holds no other row.

The variance is the m × m posterior's plus what the centres cannot represent (the DTC approximation of
Quiñonero-Candela and Rasmussen, 2005).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from scalerfm._metric import Embedding, KernelRidge, Solve, factorise, residuals, solve_on_centres
from scalerfm._posteriors.base import Moments
from scalerfm._runtime import Settings
from scalerfm_solvers._kernels import ON_HOST, Products
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._linear import NystromFactors, choose_centres, extend_nystrom
from scalerfm_solvers._machine import Transient
from scalerfm_solvers._neighbours import Neighbours, assign, build_index
from scalerfm_solvers._shards import Rows, Shards, capped, in_blocks


@dataclass(frozen=True)
class NystromPosterior(Transient):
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
        settings: Settings,
        gram_rows: int | None = None,
    ) -> Self:
        embedding = embedding.scaled(1 / hyperparameters.lengthscale)
        embedded = residuals(shards, embedding, hyperparameters.mean)
        sample = capped(embedded, gram_rows, settings.seed("gram"))
        with settings.progress.over("Fitting the centres", sample, passes=1.2) as watched:
            factors = factorise(embedded, hyperparameters.ridge, settings, watched)
            # With every row's Gram matrix, the steps are too few for float32 to pay. With little noise, it stalls.
            if gram_rows is None or hyperparameters.ridge < 1e-4:
                factors = replace(factors, centres=factors.centres.double())
            solution = solve_on_centres("nystrom", embedded, factors, settings)
        solve = Solve.of("global model" if gram_rows else "posterior", "nystrom", solution, settings.tolerance)
        function = KernelRidge(embedding, factors.centres, solution.value, hyperparameters.mean, solve)
        return cls(function, factors, replace(hyperparameters, lengthscale=1.0), gram_rows)

    def refit(self, shards: Shards[Rows], settings: Settings) -> Self:
        return self.fit(shards, self.function.embedding, self.hyperparameters, settings, self.gram_rows)

    def extend(self, shards: Shards[Rows], settings: Settings) -> Self:
        """New rows become centres too, until there are `n_centres`."""
        embedded = residuals(shards, self.function.embedding, self.hyperparameters.mean)
        centres = self.factors.centres.to(settings.products.device)
        added = centres[:0].float()
        if (room := settings.n_centres - len(centres)) > 0:
            added = choose_centres(embedded, room, settings.seed("centres"))
            added = added[(added != centres[assign(added, centres)]).any(1)]
        factors, alpha = extend_nystrom(settings.products, self.factors, self.function.alpha, embedded, added)
        return replace(self, function=replace(self.function, centres=factors.centres, alpha=alpha), factors=factors)

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        return self.hyperparameters.scale * self.factors.covariance(products, self.function.embedding(rows).x)

    @property
    def solves(self) -> tuple[Solve, ...]:
        return (self.function.solve,)

    def predict(self, products: Products, rows: Rows) -> Moments:
        variance = self.factors.variance(products, self.function.embedding(rows).x)
        return Moments.of_gp(self.function.predict(products, rows), variance, self.hyperparameters)

    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        """Leaving out a row of leverage h divides its residual by 1 - h. Centres and groups stay in."""
        residual, posterior = self.factors.variance_parts(products, self.function.embedding(rows).x)
        remaining = (1 - rows.weight * posterior / self.hyperparameters.ridge).clamp_min(1e-9)
        mean = rows.y - (rows.y - self.function.predict(products, rows)) / remaining
        return Moments.of_gp(mean, residual + posterior / remaining, self.hyperparameters)

    @cached_property
    def support(self) -> tuple[Embedding, Neighbours, float]:
        centres = self.factors.centres.float().cpu()
        rows = Rows.of(centres, centres.new_zeros(len(centres)))
        timeless = replace(rows, time=rows.time - math.inf)
        return self.function.embedding, build_index(ON_HOST, in_blocks(timeless), seed=0), self.hyperparameters.ridge
