"""The exact GP, by Cholesky factorisation: n³/3 to fit, and n² for each query's variance."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from scalerfm._embedding import Embedding
from scalerfm._posteriors.base import Moments
from scalerfm._solves import Solve
from scalerfm_solvers._direct import cholesky, noisy_kernel, solve_lower
from scalerfm_solvers._indexing import build_index
from scalerfm_solvers._likelihood import Hyperparameters
from scalerfm_solvers._neighbours import Neighbours
from scalerfm_solvers._products import ON_HOST, Products
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import in_blocks
from scalerfm_solvers._transient import Transient


class _Factored(NamedTuple):
    factor: Tensor  # on the device
    alpha: Tensor


@dataclass(frozen=True)
class Cholesky(Transient):
    """Holds the rows. The n × n factor is never saved, but rebuilt on first use."""

    embedding: Embedding
    fitted: Hyperparameters
    rows: Rows  # embedded, in order of position
    solve: Solve

    @classmethod
    def fit(cls, products: Products, rows: Rows, embedding: Embedding, fitted: Hyperparameters) -> Self:
        rows = rows[rows.position.argsort()]
        factored, z, y = _factorise(products, rows, fitted), rows.x.double(), rows.y - fitted.mean
        image = products.matmul(z, z, factored.alpha[:, None])[:, 0] + fitted.ridge / rows.weight * factored.alpha
        residual = float((y - image).norm() / y.norm().clamp_min(1e-300))
        posterior = cls(embedding, fitted, rows, Solve("posterior", "direct", "converged", 0, residual, ()))
        posterior._factors[products.device] = factored
        return posterior

    def predict(self, products: Products, rows: Rows) -> Moments:
        mean, whitened = self._project(products, self.embedding(rows).x)
        return Moments.of_gp(mean, 1 - whitened.square().sum(0).cpu(), self.fitted)

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        z = self.embedding(rows).x.double()
        _, whitened = self._project(products, z)
        return self.fitted.scale * (products.matrix(z, z) - (whitened.T @ whitened).cpu())

    def rehearse(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        if products.device not in self._left_out:
            self._left_out[products.device] = self._leave_out(products)
        return self._left_out[products.device][torch.searchsorted(self.rows.position, rows.position.contiguous())]

    @cached_property
    def support(self) -> tuple[Embedding, Neighbours, float]:
        return self.embedding, build_index(ON_HOST, in_blocks(self.rows), seed=0), self.fitted.ridge

    def _leave_out(self, products: Products) -> Moments:
        """Leave a set I out: its residuals are P_II⁻¹ α_I with covariance P_II⁻¹, where P is the precision.

        The set is the row's group. Where the groups only mark repeated rows, it is the row alone, since new
        rows will have repeats in the table too.
        """
        own, (factor, alpha) = self.rows, self._factored(products)
        precision = torch.cholesky_inverse(factor).cpu()
        variance = 1 / precision.diagonal()
        residual = alpha * variance
        for group in own.group.unique() if own.grouped else ():
            members = (own.group == group).nonzero()[:, 0]
            covariance = torch.linalg.inv(precision[members[:, None], members])
            variance[members], residual[members] = covariance.diagonal(), covariance @ alpha[members]
        return Moments.of_gp(own.y - residual, variance - self.fitted.ridge / own.weight, self.fitted)

    def _project(self, products: Products, z: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, and L⁻¹k on the device."""
        factor, alpha = self._factored(products)
        k = products.matrix(z.to(factor), self.rows.x.to(factor))
        return self.fitted.mean + (k @ alpha.to(k)).cpu(), solve_lower(factor, k.T)

    def _factored(self, products: Products) -> _Factored:
        if products.device not in self._factors:
            self._factors[products.device] = _factorise(products, self.rows, self.fitted)
        return self._factors[products.device]

    @cached_property
    def _factors(self) -> dict[torch.device, _Factored]:
        return {}

    @cached_property
    def _left_out(self) -> dict[torch.device, Moments]:
        return {}


def _factorise(products: Products, rows: Rows, fitted: Hyperparameters) -> _Factored:
    factor = cholesky(noisy_kernel(products, rows.x, fitted.ridge / rows.weight))
    white = solve_lower(factor, (rows.y - fitted.mean).to(factor))
    return _Factored(factor, solve_lower(factor, white, transpose=True).cpu())
