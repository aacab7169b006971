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
from scalerfm_solvers._nystrom import JITTER, choose_centres, nystrom_factors
from scalerfm_solvers._products import Products
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import in_blocks
from scalerfm_solvers._system import KernelSystem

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
        weight = (_unexplained(products, z, centres) + system.noise).clamp_min(_LEAST_DIAGONAL).reciprocal()
        factors = nystrom_factors(products, centres, 1.0, float(weight.sum()), in_blocks(Rows.of(z, weight, weight)))
        return cls(products, z, centres, weight[:, None], factors.prior @ factors.precision)

    def __call__(self, residual: Tensor) -> Tensor:
        whitened = solve_lower(self.root, self.products.matmul(self.centres, self.z, self.weight * residual))
        fitted = self.products.matmul(self.z, self.centres, solve_lower(self.root, whitened, transpose=True))
        return fitted.neg_().add_(residual).mul_(self.weight)


def _unexplained(products: Products, z: Tensor, centres: Tensor) -> Tensor:
    """The diagonal of k(z, z) - K Kₘ⁻¹ K'."""
    prior = cholesky(noisy_kernel(products, centres, centres.new_tensor(JITTER)))
    blocks = (products.matrix(block.to(prior), centres.to(prior)) for block in z.split(2_048))
    return 1 - torch.cat([solve_lower(prior, k.T).square_().sum(0).cpu() for k in blocks])
