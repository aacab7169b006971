"""The Nyström preconditioner of a large Laplace system, whose rank is too high for its factor to be held.

With K = k(rows, centres), P = K Kₘ⁻¹ K' + D, where the diagonal D is the noise plus what the centres leave. P⁻¹ r is
D⁻¹ times the residual of a Nyström regression of r with weights D⁻¹, so applying it takes two lazy products of n m
kernel evaluations. Building costs 2 n m². The steps that CG needs fall about as 1 / √m.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from scalerfm_solvers._direct import cholesky, noisy_kernel, solve_lower
from scalerfm_solvers._nystrom import JITTER, choose_centres
from scalerfm_solvers._products import Products
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import in_blocks
from scalerfm_solvers._system import KernelSystem
from scalerfm_solvers._threads import over_chunks

_STRIP = 128
_LEAST_DIAGONAL = 1e-6  # below it, rounding in the regression's residual could make P⁻¹ indefinite


@dataclass(frozen=True)
class LazyPreconditioner:
    products: Products
    z: Tensor
    centres: Tensor
    weight: Tensor  # (n, 1) D⁻¹
    root: Tensor  # the lower Cholesky factor of Kₘ + K'D⁻¹K

    @classmethod
    def build(cls, system: KernelSystem, rank: int, seed: int) -> Self:
        products, z = system.products, system.z.double()
        centres = choose_centres(in_blocks(Rows.of(z, system.noise)), rank, seed)
        prior = cholesky(noisy_kernel(products, centres, centres.new_tensor(JITTER)))
        inner, weights = torch.eye(len(prior), dtype=prior.dtype, device=prior.device), []
        for block, noise in zip(z.split(2_048), system.noise.split(2_048), strict=True):
            # Whitened before they are squared: the other order loses the digits that a tiny noise needs.
            features = solve_lower(prior, products.matrix(block.to(prior), centres.to(prior)).T)
            weight = (1 - features.square().sum(0) + noise.to(prior)).clamp_min(_LEAST_DIAGONAL).reciprocal()
            _add_lower_gram(inner, features.mul_(weight.sqrt()))
            weights.append(weight.cpu())
        inner = inner.tril_().add_(inner.tril(-1).T)
        return cls(products, z, centres, torch.cat(weights)[:, None], (prior @ cholesky(inner)).cpu())

    def __call__(self, residual: Tensor) -> Tensor:
        whitened = solve_lower(self.root, self.products.matmul(self.centres, self.z, self.weight * residual))
        fitted = self.products.matmul(self.z, self.centres, solve_lower(self.root, whitened, transpose=True))
        return fitted.neg_().add_(residual).mul_(self.weight)


def _add_lower_gram(out: Tensor, features: Tensor) -> None:
    def add(rows: slice) -> Tensor:
        return features[rows] @ features[: rows.stop].T

    for number, strip in enumerate(over_chunks(add, len(out), _STRIP, alone=not out.is_cpu)):
        out[number * _STRIP : strip.shape[1], : strip.shape[1]] += strip
