"""The exact GP, by Cholesky factorisation (Rasmussen and Williams, 2006, Algorithm 2.1).

With L L' = K + ridge · W⁻¹ and α = (L L')⁻¹ y, the mean is k'α and the variance 1 - |L⁻¹k|². That
is n³ / 3 to fit, and n² for each query's variance.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from scalerfm._metric import Embedding, Solve
from scalerfm._posteriors.base import Moments, Support
from scalerfm._posteriors.draws import GlobalRule, Predict, Prior
from scalerfm_solvers._kernels import ON_HOST, Products
from scalerfm_solvers._learning import Hyperparameters, left_out_errors
from scalerfm_solvers._linear import cholesky, noisy_kernel
from scalerfm_solvers._machine import HOST, Transient, cholesky_inverse, moved, solve_lower
from scalerfm_solvers._neighbours import build_index
from scalerfm_solvers._shards import Rows, in_blocks


@dataclass(frozen=True)
class _Factored:
    """The factorisation, on the device of its rows."""

    rows: Rows
    hyperparameters: Hyperparameters
    factor: Tensor  # L, (n, n)
    alpha: Tensor  # (n,)

    @classmethod
    def of(cls, products: Products, rows: Rows, hyperparameters: Hyperparameters) -> Self:
        factor = cholesky(noisy_kernel(products, rows.x, hyperparameters.ridge / rows.weight))
        whitened = solve_lower(factor, rows.y - hyperparameters.mean)
        return cls(rows, hyperparameters, factor, solve_lower(factor, whitened, transpose=True))

    def residual(self, products: Products) -> float:
        """Relative, and recomputed from α."""
        z = self.rows.x.double()
        y = self.rows.y - self.hyperparameters.mean
        noise = self.hyperparameters.ridge / self.rows.weight
        image = products.matmul(z, z, self.alpha[:, None])[:, 0] + noise * self.alpha
        return float((y - image).norm() / y.norm().clamp_min(1e-300))

    def project(self, products: Products, z: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (q,), and L⁻¹k (n, q)."""
        k = products.matrix(z.double(), self.rows.x.double())
        return self.hyperparameters.mean + k @ self.alpha, solve_lower(self.factor, k.T)

    @cached_property
    def left_out(self) -> Moments:
        rows = self.rows
        residual, variance = left_out_errors(cholesky_inverse(self.factor), self.alpha, rows)
        noise = self.hyperparameters.ridge / rows.weight
        return Moments.of_gp(rows.y - residual, variance - noise, self.hyperparameters)


@dataclass(frozen=True)
class Cholesky(Transient):
    """Holds the rows. The n × n factor is never saved, but rebuilt on first use."""

    embedding: Embedding
    hyperparameters: Hyperparameters
    rows: Rows  # embedded, in order of position
    solve: Solve

    solves_for_queries = False

    @classmethod
    def fit(
        cls, products: Products, rows: Rows, embedding: Embedding, hyperparameters: Hyperparameters
    ) -> Self:
        rows = moved(rows[rows.position.argsort()], products.device)
        factored = _Factored.of(products, rows, hyperparameters)
        solve = Solve("posterior", "direct", "converged", 0, factored.residual(products), ())
        engine = cls(embedding, hyperparameters, rows, solve)
        engine._by_device[products.device] = factored
        return engine

    def predict(self, products: Products, rows: Rows) -> Moments:
        mean, whitened = self._factored(products).project(products, self.embedding(rows).x)
        return Moments.of_gp(mean, 1 - whitened.square().sum(0), self.hyperparameters)

    def mean(self, products: Products, rows: Rows) -> Tensor:
        factored = self._factored(products)
        k = products.matrix(self.embedding(rows).x.double(), factored.rows.x.double())
        return self.hyperparameters.mean + k @ factored.alpha

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        z = self.embedding(rows).x.double()
        _, whitened = self._factored(products).project(products, z)
        return self.hyperparameters.scale * (products.matrix(z, z) - whitened.T @ whitened)

    def rule(self, predict: Predict) -> GlobalRule:
        ridge = self.hyperparameters.ridge

        def coefficients(products: Products, prior: Prior) -> Tensor:
            factored = self._factored(products)
            rows = factored.rows
            observed = prior.observed(rows.x, ridge / rows.weight, rows.position)
            whitened = solve_lower(factored.factor, observed)
            return solve_lower(factored.factor, whitened, transpose=True)

        return GlobalRule((), ridge, self.embedding, self.rows.x, predict, coefficients)

    def weights(self, products: Products, z: Tensor) -> Tensor:
        """(q, n) of each row in the mean at each embedded query: (L L')⁻¹k."""
        factored = self._factored(products)
        _, whitened = factored.project(products, z)
        return solve_lower(factored.factor, whitened, transpose=True).T

    def leave_one_out(self, products: Products, rows: Rows) -> Moments:
        factored = self._factored(products)
        places = torch.searchsorted(factored.rows.position, rows.position.contiguous())
        return factored.left_out[places]

    def for_means(self) -> Self:
        return self

    @cached_property
    def support(self) -> Support:
        index = build_index(ON_HOST, in_blocks(moved(self.rows, HOST)), seed=0)
        return Support(self.embedding, index, self.hyperparameters.ridge)

    def _factored(self, products: Products) -> _Factored:
        device = products.device
        if device not in self._by_device:
            rows = self.on(device).rows
            self._by_device[device] = _Factored.of(products, rows, self.hyperparameters)
        return self._by_device[device]

    @cached_property
    def _by_device(self) -> dict[torch.device, _Factored]:
        return {}
