"""The Nyström preconditioner of a large Laplace system, at a rank m too high to hold its factor.

With K = k(rows, centres), P = K Kₘ⁻¹ K' + D, where the diagonal D is the noise plus what the
centres leave. By Woodbury's identity,

    P⁻¹r = D⁻¹ (r - K (Kₘ + K'D⁻¹K)⁻¹ K'D⁻¹ r),

which is D⁻¹ times the residual of a Nyström regression of r. So applying it takes two lazy products
of n m kernel evaluations. Building costs 2 n m². The steps that CG needs fall about as 1 / √m.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear.direct import cholesky, noisy_kernel
from scalerfm_solvers._linear.nystrom_centres import choose_centres
from scalerfm_solvers._linear.nystrom_factorisation import JITTER
from scalerfm_solvers._linear.system import KernelSystem
from scalerfm_solvers._machine import add_lower_gram, mirrored, over_blocks, solve_lower
from scalerfm_solvers._shards import Rows, in_blocks

# Both values are arbitrary.
_ROWS_ON_HOST = 2_048  # at a time
_LEAST_DIAGONAL = 1e-6  # with too small a D, rounding in the regression could make P⁻¹ indefinite


@dataclass(frozen=True)
class LazyPreconditioner:
    products: Products
    z: Tensor  # (n, d)
    centres: Tensor  # (m, d)
    weight: Tensor  # (n, 1) D⁻¹
    root: Tensor  # (m, m) the lower Cholesky factor of Kₘ + K'D⁻¹K

    @classmethod
    def build(cls, system: KernelSystem, rank: int, seed: int) -> Self:
        """With L L' = Kₘ and the features Φ = K L⁻ᵀ, the root is L chol(I + Φ'D⁻¹Φ).

        `Products.gram` cannot give that sum, though both add their blocks by `add_lower_gram`. D
        needs each row's features, and squaring K before it is whitened loses the digits that a tiny
        noise needs: four of them, on a table of one column.
        """
        products = system.products
        z = system.z.double()
        centres = choose_centres(in_blocks(Rows.of(z, system.noise)), rank, seed)
        prior = cholesky(noisy_kernel(products, centres, JITTER))
        inner = torch.eye(len(prior), dtype=prior.dtype, device=prior.device)

        def add_to_inner(rows: slice) -> Tensor:
            """Returns the rows' D⁻¹."""
            features = solve_lower(prior, products.matrix(z[rows].to(prior), centres.to(prior)).T)
            diagonal = 1 - features.square().sum(0) + system.noise[rows].to(prior)
            weight = diagonal.clamp_min(_LEAST_DIAGONAL).reciprocal()
            add_lower_gram(inner, features.mul_(weight.sqrt()).T)
            return weight

        row_bytes = 48 * len(prior)
        blocks = over_blocks(add_to_inner, len(z), prior.device, row_bytes, _ROWS_ON_HOST)
        weight = torch.cat(list(blocks))[:, None]
        root = prior @ cholesky(mirrored(inner))
        return cls(products, z, centres, weight.to(z), root.to(z))

    def __call__(self, residual: Tensor) -> Tensor:
        at_centres = self.products.matmul(self.centres, self.z, self.weight * residual)
        alpha = solve_lower(self.root, solve_lower(self.root, at_centres), transpose=True)
        fitted = self.products.matmul(self.z, self.centres, alpha)
        return fitted.neg_().add_(residual).mul_(self.weight)
