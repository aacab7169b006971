"""The Nyström preconditioner of a large Laplace system, whose rank is too high for its factor to be held.

With K = k(rows, centres), P = K Kₘ⁻¹ K' + D, where the diagonal D is the noise plus what the centres leave. P⁻¹ r is
D⁻¹ times the residual of a Nyström regression of r with weights D⁻¹, so applying it takes two lazy products of n m
kernel evaluations. Building costs 2 n m². The steps that CG needs fall about as 1 / √m.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear.direct import cholesky, noisy_kernel
from scalerfm_solvers._linear.nystrom import JITTER, choose_centres
from scalerfm_solvers._linear.system import KernelSystem
from scalerfm_solvers._machine import add_lower_gram, mirrored, over_blocks, solve_lower
from scalerfm_solvers._shards import Rows, in_blocks

_ROWS_ON_HOST = 2_048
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
        prior = cholesky(noisy_kernel(products, centres, JITTER))
        inner = torch.eye(len(prior), dtype=prior.dtype, device=prior.device)

        def add(rows: slice) -> Tensor:
            # Whitened before they are squared: the other order loses the digits that a tiny noise needs.
            features = solve_lower(prior, products.matrix(z[rows].to(prior), centres.to(prior)).T)
            diagonal = 1 - features.square().sum(0) + system.noise[rows].to(prior)
            weight = diagonal.clamp_min(_LEAST_DIAGONAL).reciprocal()
            add_lower_gram(inner, features.mul_(weight.sqrt()).T)
            return weight

        weights = torch.cat(list(over_blocks(add, len(z), prior.device, 48 * len(prior), _ROWS_ON_HOST)))
        return cls(products, z, centres, weights[:, None].to(z), (prior @ cholesky(mirrored(inner))).to(z))

    def __call__(self, residual: Tensor) -> Tensor:
        whitened = solve_lower(self.root, self.products.matmul(self.centres, self.z, self.weight * residual))
        fitted = self.products.matmul(self.z, self.centres, solve_lower(self.root, whitened, transpose=True))
        return fitted.neg_().add_(residual).mul_(self.weight)
