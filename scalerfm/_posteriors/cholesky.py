"""The exact GP, by Cholesky factorisation: n³/3 to fit, and n² for each query's variance."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from scalerfm._metric import Embedding, Solve
from scalerfm._posteriors.base import Moments
from scalerfm_solvers._kernels import ON_HOST, Products
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._linear import cholesky, noisy_kernel
from scalerfm_solvers._machine import HOST, Transient, cholesky_inverse, moved, solve_lower
from scalerfm_solvers._neighbours import Neighbours, build_index
from scalerfm_solvers._shards import Rows, in_blocks


class _Factored(NamedTuple):
    """On the device."""

    factor: Tensor
    alpha: Tensor


@dataclass(frozen=True)
class Cholesky(Transient):
    """Holds the rows. The n × n factor is never saved, but rebuilt on first use."""

    embedding: Embedding
    hyperparameters: Hyperparameters
    rows: Rows  # embedded, in order of position
    solve: Solve

    @classmethod
    def fit(cls, products: Products, rows: Rows, embedding: Embedding, hyperparameters: Hyperparameters) -> Self:
        rows = moved(rows[rows.position.argsort()], products.device)
        factored, z, y = _factorise(products, rows, hyperparameters), rows.x.double(), rows.y - hyperparameters.mean
        image = (
            products.matmul(z, z, factored.alpha[:, None])[:, 0] + hyperparameters.ridge / rows.weight * factored.alpha
        )
        residual = float((y - image).norm() / y.norm().clamp_min(1e-300))
        posterior = cls(embedding, hyperparameters, rows, Solve("posterior", "direct", "converged", 0, residual, ()))
        posterior._factors[products.device] = factored
        return posterior

    def predict(self, products: Products, rows: Rows) -> Moments:
        mean, whitened = self._project(products, self.embedding(rows).x)
        return Moments.of_gp(mean, 1 - whitened.square().sum(0), self.hyperparameters)

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        z = self.embedding(rows).x.double()
        _, whitened = self._project(products, z)
        return self.hyperparameters.scale * (products.matrix(z, z) - whitened.T @ whitened)

    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        if products.device not in self._left_out:
            self._left_out[products.device] = self._leave_out(products)
        places = torch.searchsorted(self.on(products.device).rows.position, rows.position.contiguous())
        return self._left_out[products.device][places]

    @cached_property
    def support(self) -> tuple[Embedding, Neighbours, float]:
        return (
            self.embedding,
            build_index(ON_HOST, in_blocks(moved(self.rows, HOST)), seed=0),
            self.hyperparameters.ridge,
        )

    def _leave_out(self, products: Products) -> Moments:
        """Leave a set I out: its residuals are P_II⁻¹ α_I with covariance P_II⁻¹, where P is the precision.

        The set is the row's group. Where the groups only mark repeated rows, it is the row alone, since new
        rows will have repeats in the table too.
        """
        own, (factor, alpha) = self.on(products.device).rows, self._factored(products)
        precision = cholesky_inverse(factor)
        variance = 1 / precision.diagonal()
        residual = alpha * variance
        for members in _members(own.group) if own.grouped else ():
            covariance, _ = torch.linalg.inv_ex(precision[members[:, None], members])
            variance[members], residual[members] = covariance.diagonal(), covariance @ alpha[members]
        return Moments.of_gp(own.y - residual, variance - self.hyperparameters.ridge / own.weight, self.hyperparameters)

    def _project(self, products: Products, z: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, and L⁻¹k."""
        factor, alpha = self._factored(products)
        k = products.matrix(z.double(), self.on(products.device).rows.x.double())
        return self.hyperparameters.mean + k @ alpha, solve_lower(factor, k.T)

    def _factored(self, products: Products) -> _Factored:
        if products.device not in self._factors:
            self._factors[products.device] = _factorise(products, self.on(products.device).rows, self.hyperparameters)
        return self._factors[products.device]

    @cached_property
    def _factors(self) -> dict[torch.device, _Factored]:
        return {}

    @cached_property
    def _left_out(self) -> dict[torch.device, Moments]:
        return {}


def _members(group: Tensor) -> list[Tensor]:
    _, sizes = group.unique(return_counts=True)
    return list(group.argsort(stable=True).split(sizes.tolist()))


def _factorise(products: Products, rows: Rows, hyperparameters: Hyperparameters) -> _Factored:
    factor = cholesky(noisy_kernel(products, rows.x, hyperparameters.ridge / rows.weight))
    white = solve_lower(factor, rows.y - hyperparameters.mean)
    return _Factored(factor, solve_lower(factor, white, transpose=True))
