"""Dense solves by Cholesky factorisation, in float64."""

from contextlib import nullcontext

import torch
from torch import Tensor

from scalerfm_solvers._products import Products
from scalerfm_solvers._solution import Solution
from scalerfm_solvers._threads import lent_threads, over_chunks

_ONE_THREAD_ROWS = 10_000  # beyond, the time matters more than the last bit
_COLUMNS_PER_TASK = 512


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor. No jitter is added: a matrix that needs some is an error."""
    with lent_threads() if len(matrix) > _ONE_THREAD_ROWS else nullcontext():
        factor, failure = torch.linalg.cholesky_ex(matrix)
    if failure:
        raise FloatingPointError(
            f"A kernel matrix of {len(matrix):,} rows is singular to working precision. "
            "Raise `ridge`, or use kernel='laplace'."
        )
    return torch.as_tensor(factor)


def solve_lower(factor: Tensor, b: Tensor, transpose: bool = False) -> Tensor:
    """L⁻¹ b, or L⁻ᵀ b, for a vector or a matrix b."""
    triangle, columns = factor.T if transpose else factor, b if b.ndim == 2 else b[:, None]

    def solve(part: slice) -> Tensor:
        return torch.as_tensor(torch.linalg.solve_triangular(triangle, columns[:, part], upper=transpose))

    if b.is_cpu and columns.shape[1] > _COLUMNS_PER_TASK:
        return torch.cat([part.T for part in over_chunks(solve, columns.shape[1], _COLUMNS_PER_TASK)]).T
    return solve(slice(None)) if b.ndim == 2 else solve(slice(None))[:, 0]


def noisy_kernel(products: Products, z: Tensor, noise: Tensor) -> Tensor:
    """K(z, z) + diag(noise), on the products' device."""
    z = z.to(products.device, torch.float64)
    matrix = products.matrix(z, z)
    matrix.diagonal().add_(noise.to(z))
    return matrix


def solve_direct(products: Products, z: Tensor, y: Tensor, noise: Tensor) -> Solution:
    """Solve (K + diag(noise)) α = y. Costs n³/3 time and 2n² memory."""
    matrix, y = noisy_kernel(products, z, noise), y.to(products.device)
    factor = cholesky(matrix)
    alpha = solve_lower(factor, solve_lower(factor, y), transpose=True)
    return Solution(alpha.cpu(), "converged", 0, float((matrix @ alpha - y).norm() / y.norm().clamp_min(1e-300)))
