"""The exact GP, by Cholesky factorisation: n³/3 to fit, and n² for each query's variance."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from scalerfm._embedding import Embedding
from scalerfm._posteriors.base import Moments
from scalerfm._settings import Settings
from scalerfm_solvers._direct import cholesky, noisy_kernel, solve_lower
from scalerfm_solvers._likelihood import Hyperparameters
from scalerfm_solvers._neighbours import Neighbours
from scalerfm_solvers._products import Products, products_for
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import Shards, gather, in_blocks


@dataclass(frozen=True)
class ExactPosterior:
    """Holds the rows. The n × n factor is never saved, but rebuilt on first use."""

    kernel: str
    embedding: Embedding
    fitted: Hyperparameters
    rows: Rows  # embedded, in order of position

    @classmethod
    def fit(cls, shards: Shards[Rows], embedding: Embedding, fitted: Hyperparameters, kernel: str) -> Self:
        embedding = embedding.scaled(1 / fitted.lengthscale)
        rows = gather(shards.map(embedding))
        return cls(kernel, embedding, replace(fitted, lengthscale=1.0), rows[rows.position.argsort()])

    def refit(self, shards: Shards[Rows], settings: Settings) -> Self:
        return self.fit(shards, self.embedding, self.fitted, self.kernel)

    def predict(self, products: Products, rows: Rows) -> Moments:
        k = products.matrix(self.embedding(rows).x.double(), self.rows.x.double())
        novelty = 1 - solve_lower(self._factor, k.T).square().sum(0)
        return self._moments(self.fitted.mean + k @ self._alpha, novelty)

    def rehearse(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        """Leave a set I out: its residuals are P_II⁻¹ α_I with covariance P_II⁻¹, where P is the precision.

        The set is the row's group. Where the groups only mark repeated rows, it is the row alone, since new
        rows will have repeats in the table too.
        """
        place, own = torch.searchsorted(self.rows.position, rows.position), self.rows
        precision = torch.cholesky_inverse(self._factor)
        variance = 1 / precision.diagonal()
        residual = self._alpha * variance
        for group in own.group.unique() if own.grouped else ():
            members = (own.group == group).nonzero()[:, 0]
            covariance = torch.linalg.inv(precision[members[:, None], members])
            variance[members], residual[members] = covariance.diagonal(), covariance @ self._alpha[members]
        return self._moments((own.y - residual)[place], (variance - self.fitted.ridge / own.weight)[place])

    @cached_property
    def support(self) -> tuple[Embedding, Neighbours, float]:
        return self.embedding, Neighbours.build(in_blocks(self.rows), seed=0), self.fitted.ridge

    def _moments(self, mean: Tensor, novelty: Tensor) -> Moments:
        novelty, scale = novelty.clamp(0, 1), self.fitted.scale
        noise = torch.full_like(mean, scale * self.fitted.ridge)
        return Moments(mean, scale * novelty, noise, novelty, mean.new_empty(len(mean), 0))

    @cached_property
    def _factor(self) -> Tensor:
        return cholesky(noisy_kernel(products_for(self.kernel), self.rows.x, self.fitted.ridge / self.rows.weight))

    @cached_property
    def _alpha(self) -> Tensor:
        return solve_lower(self._factor, solve_lower(self._factor, self.rows.y - self.fitted.mean), transpose=True)
