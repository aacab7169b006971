"""The GP on m centres: a compact model that holds no other row.

The variance is the m × m posterior's plus what the centres cannot represent (the DTC approximation of
Quiñonero-Candela and Rasmussen, 2005).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from scalerfm._embedding import Embedding
from scalerfm._posteriors.base import Moments
from scalerfm._ridge import KernelRidge, factorise, iterate, residuals
from scalerfm._settings import Settings
from scalerfm_solvers._likelihood import Hyperparameters
from scalerfm_solvers._neighbours import Neighbours
from scalerfm_solvers._nystrom import NystromFactors
from scalerfm_solvers._products import Products
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import Shards, capped, in_blocks


@dataclass(frozen=True)
class NystromPosterior:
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
        with settings.progress.stage("Fitting the centres", 1.2 * sample.reduce(len)) as advance:

            def tracked(rows: Rows) -> Rows:
                advance(len(rows))
                return rows

            factors = factorise(embedded, fitted.ridge, settings, sample.map(tracked))
            alpha = iterate(embedded, factors, settings).value
        function = KernelRidge(embedding, factors.centres, alpha, fitted.mean)
        return cls(function, factors, replace(fitted, lengthscale=1.0), gram_rows)

    def refit(self, shards: Shards[Rows], settings: Settings) -> Self:
        return self.fit(shards, self.function.embedding, self.fitted, settings, self.gram_rows)

    def predict(self, products: Products, rows: Rows) -> Moments:
        residual, posterior = self.factors.variance(products, self.function.embedding(rows).x)
        return self._moments(self.function.predict(products, rows), residual + posterior)

    def rehearse(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        """Leaving out a row of leverage h divides its residual by 1 - h. Centres and groups stay in."""
        residual, posterior = self.factors.variance(products, self.function.embedding(rows).x)
        remaining = (1 - rows.weight * posterior / self.fitted.ridge).clamp_min(1e-9)
        mean = rows.y - (rows.y - self.function.predict(products, rows)) / remaining
        return self._moments(mean, residual + posterior / remaining)

    @cached_property
    def support(self) -> tuple[Embedding, Neighbours, float]:
        centres = self.factors.centres.float()
        rows = Rows.of(centres, centres.new_zeros(len(centres)))
        timeless = replace(rows, time=rows.time - math.inf)
        return self.function.embedding, Neighbours.build(in_blocks(timeless), seed=0), self.fitted.ridge

    def _moments(self, mean: Tensor, novelty: Tensor) -> Moments:
        novelty, scale = novelty.clamp(0, 1), self.fitted.scale
        noise = torch.full_like(mean, scale * self.fitted.ridge)
        return Moments(mean, scale * novelty, noise, novelty, mean.new_empty(len(mean), 0))
