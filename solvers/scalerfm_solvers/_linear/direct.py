"""Dense solves by Cholesky factorisation, in float64."""

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear.solution import LEAST_NORM, Solution
from scalerfm_solvers._machine import moved, solve_lower, try_cholesky


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor. No jitter is added: a matrix that needs some is an error."""
    if (factor := try_cholesky(matrix)) is None:
        raise FloatingPointError(
            f"A kernel matrix of {len(matrix):,} rows is singular to working precision. "
            "Raise `ridge`, or use kernel='laplace'."
        )
    return factor


def noisy_kernel(products: Products, z: Tensor, noise: Tensor | float) -> Tensor:
    """K(z, z) + diag(noise), on the products' device."""
    z = z.to(products.device, torch.float64)
    matrix = products.matrix(z, z)
    matrix.diagonal().add_(moved(noise, z.device))
    return matrix


def solve_direct(products: Products, z: Tensor, y: Tensor, noise: Tensor) -> Solution:
    """Solve (K + diag(noise)) α = y, for y of shape (n,) or (n, t). Costs n³/3 time and 2n² memory."""
    matrix = noisy_kernel(products, z, noise)
    y = y.to(products.device)
    factor = cholesky(matrix)
    alpha = solve_lower(factor, solve_lower(factor, y), transpose=True)
    residual = (matrix @ alpha - y).norm() / y.norm().clamp_min(LEAST_NORM)
    return Solution(alpha.to(z.device), "converged", 0, float(residual))
