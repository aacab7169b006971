"""The GP on m centres: a compact model that holds no other row.

The variance is the m × m posterior's plus what the centres cannot represent (the DTC approximation of
Quiñonero-Candela and Rasmussen, 2005).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from scalerfm._embedding import Embedding
from scalerfm._posteriors.base import Moments
from scalerfm._ridge import KernelRidge, factorise, residuals, solve_on_centres
from scalerfm._settings import Settings
from scalerfm._solves import Solve
from scalerfm_solvers._indexing import assign, build_index
from scalerfm_solvers._likelihood import Hyperparameters
from scalerfm_solvers._neighbours import Neighbours
from scalerfm_solvers._nystrom import NystromFactors, choose_centres, extend_nystrom
from scalerfm_solvers._products import ON_HOST, Products
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import Shards, capped, in_blocks
from scalerfm_solvers._transient import Transient


@dataclass(frozen=True)
class NystromPosterior(Transient):
    function: KernelRidge
    factors: NystromFactors
    fitted: Hyperparameters
    gram_rows: int | None  # the sample behind the variance; None is every row, and exact

    @classmethod
    def fit(
        cls,
        shards: Shards[Rows],
        embedding: Embedding,
        fitted: Hyperparameters,
        settings: Settings,
        gram_rows: int | None = None,
    ) -> Self:
        embedding = embedding.scaled(1 / fitted.lengthscale)
        embedded = residuals(shards, embedding, fitted.mean)
        sample = capped(embedded, gram_rows, settings.seed("gram"))
        with settings.progress.over("Fitting the centres", sample, passes=1.2) as watched:
            factors = factorise(embedded, fitted.ridge, settings, watched)
            # With every row's Gram matrix, the steps are too few for float32 to pay. With little noise, it stalls.
            if gram_rows is None or fitted.ridge < 1e-4:
                factors = replace(factors, centres=factors.centres.double())
            solution = solve_on_centres("nystrom", embedded, factors, settings)
        solve = Solve.of("global model" if gram_rows else "posterior", "nystrom", solution, settings.tolerance)
        function = KernelRidge(embedding, factors.centres, solution.value, fitted.mean, solve)
        return cls(function, factors, replace(fitted, lengthscale=1.0), gram_rows)

    def refit(self, shards: Shards[Rows], settings: Settings) -> Self:
        return self.fit(shards, self.function.embedding, self.fitted, settings, self.gram_rows)

    def extend(self, shards: Shards[Rows], settings: Settings) -> Self:
        """New rows become centres too, until there are `n_centres`."""
        embedded = residuals(shards, self.function.embedding, self.fitted.mean)
        centres = self.factors.centres.to(settings.products.device)
        added = centres[:0].float()
        if (room := settings.n_centres - len(centres)) > 0:
            added = choose_centres(embedded, room, settings.seed("centres"))
            added = added[(added != centres[assign(added, centres)]).any(1)]
        factors, alpha = extend_nystrom(settings.products, self.factors, self.function.alpha, embedded, added)
        return replace(self, function=replace(self.function, centres=factors.centres, alpha=alpha), factors=factors)

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        return self.fitted.scale * self.factors.covariance(products, self.function.embedding(rows).x)

    @property
    def solves(self) -> tuple[Solve, ...]:
        return (self.function.solve,)

    def predict(self, products: Products, rows: Rows) -> Moments:
        variance = self.factors.variance(products, self.function.embedding(rows).x)
        return Moments.of_gp(self.function.predict(products, rows), variance, self.fitted)

    def rehearse(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        """Leaving out a row of leverage h divides its residual by 1 - h. Centres and groups stay in."""
        residual, posterior = self.factors.variance_parts(products, self.function.embedding(rows).x)
        remaining = (1 - rows.weight * posterior / self.fitted.ridge).clamp_min(1e-9)
        mean = rows.y - (rows.y - self.function.predict(products, rows)) / remaining
        return Moments.of_gp(mean, residual + posterior / remaining, self.fitted)

    @cached_property
    def support(self) -> tuple[Embedding, Neighbours, float]:
        centres = self.factors.centres.float().cpu()
        rows = Rows.of(centres, centres.new_zeros(len(centres)))
        timeless = replace(rows, time=rows.time - math.inf)
        return self.function.embedding, build_index(ON_HOST, in_blocks(timeless), seed=0), self.fitted.ridge
