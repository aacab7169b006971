"""Kernel ridge regression on m centres, by FALKON (Rudi, Carratino and Rosasco, 2017).

With K = k(rows, centres), Kₘ = k(centres, centres) and weights W, the (m,) coefficients solve

    (K'W K + ridge · Kₘ) α = K'W y.

The L C of `NystromFactors` is nearly a square root of that system. So conjugate gradients needs few
steps on the whitened one, whose unknown is β = C'γ with γ = L'α:

    C⁻¹ (L⁻¹ K'W K α + ridge · γ) = C⁻¹L⁻¹ K'W y.

Each step is one pass of n m kernel evaluations, in O(m²) memory. Several outputs share the
passes.
"""

from dataclasses import replace

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear.cg import conjugate_gradient, steps_between_checks
from scalerfm_solvers._linear.direct import cholesky, noisy_kernel
from scalerfm_solvers._linear.nystrom_factorisation import (
    JITTER,
    NystromFactors,
    definite_factor,
    sum_whitened,
)
from scalerfm_solvers._linear.solution import LEAST_NORM, Solution, require_finite
from scalerfm_solvers._machine import solve_lower
from scalerfm_solvers._shards import Rows, Shards, reduce_with


def solve_nystrom(
    products: Products,
    shards: Shards[Rows],
    factors: NystromFactors,
    tolerance: float,
    max_steps: int,
) -> Solution:
    """The coefficients α. The tolerance is on the whitened system's relative residual."""
    # Huge coefficients that cancel are more than float32 can carry. Smooth kernels always have
    # them, and the Laplace kernel has them at long lengthscales, which shows as a stall.
    if products.kernel == "laplace" and factors.centres.dtype == torch.float32:
        solution = _solve_in(torch.float32, products, shards, factors, tolerance, max_steps)
        if solution.status != "stalled":
            return solution
    return _solve_in(torch.float64, products, shards, factors, tolerance, max_steps)


def _solve_in(
    dtype: torch.dtype,
    products: Products,
    shards: Shards[Rows],
    factors: NystromFactors,
    tolerance: float,
    max_steps: int,
) -> Solution:
    prior = factors.prior
    precision = factors.precision
    check_every = 1
    if shards.cards is not None and shards.cards.resident:
        check_every = steps_between_checks(prior.device, shards.reduce(len) * len(prior))

    b = solve_lower(precision, _right_hand_side(products, shards, factors, dtype))

    def multiply(beta: Tensor) -> Tensor:
        gamma = solve_lower(precision, beta if b.ndim == 2 else beta[:, 0], transpose=True)
        alpha = solve_lower(prior, gamma, transpose=True)
        image = _normal(products, shards, factors, alpha, 0, dtype)
        return solve_lower(precision, image + factors.ridge * gamma).reshape(len(b), -1)

    sides = b.reshape(len(b), -1)
    solution = conjugate_gradient(multiply, sides, tolerance, max_steps, check_every=check_every)
    return replace(solution, value=_coefficients(factors, solution.value.view_as(b)))


def nystrom_residual(
    products: Products,
    shards: Shards[Rows],
    factors: NystromFactors,
    alpha: Tensor,
) -> float:
    """The relative residual of the whitened system, as `solve_nystrom` reports it, for any α."""
    misfit = _normal(products, shards, factors, alpha, 1, torch.float64)
    error = misfit + factors.ridge * factors.prior.T @ alpha
    b = _right_hand_side(products, shards, factors, torch.float64)
    whitened = solve_lower(factors.precision, torch.column_stack([error, b]))
    error_norm, b_norm = (float(half.norm()) for half in whitened.chunk(2, 1))
    return require_finite(error_norm / max(b_norm, LEAST_NORM))


def extend_nystrom(
    products: Products,
    factors: NystromFactors,
    alpha: Tensor,
    shards: Shards[Rows],
    new_centres: Tensor,
) -> tuple[NystromFactors, Tensor]:
    """Condition on more rows without the earlier ones, whose evidence is all in C and α.

    That is exact for the old centres. Along what new centres add, the earlier rows count as having
    said nothing (Csató and Opper, 2002), which is exact too while every row is a centre. Costs
    O(m³), and 2m² a new row.
    """
    factors = factors.on(products.device)
    ridge = factors.ridge
    n_old = len(factors.centres)
    centres = torch.cat([factors.centres, new_centres.to(factors.centres)])
    prior = cholesky(noisy_kernel(products, centres, JITTER))

    # The old L is the leading block of the new one, so the old C C' keeps its meaning there.
    known = ridge * torch.eye(len(centres), dtype=prior.dtype, device=prior.device)
    known[:n_old, :n_old] = factors.precision @ factors.precision.T
    added = sum_whitened(products, shards, centres, prior).to(prior)
    precision = definite_factor(known + added, ridge)
    extended = NystromFactors(centres, ridge, prior, precision)

    # The loss is quadratic and α was its minimum, so one Newton step on the new rows is exact.
    alpha = torch.nn.functional.pad(alpha.to(products.device), (0, len(new_centres)))
    gradient = _normal(products, shards, extended, alpha, 1, torch.float64)
    return extended, alpha - _coefficients(extended, solve_lower(precision, gradient))


def _coefficients(factors: NystromFactors, beta: Tensor) -> Tensor:
    """α = L⁻ᵀC⁻ᵀ β."""
    gamma = solve_lower(factors.precision, beta, transpose=True)
    return solve_lower(factors.prior, gamma, transpose=True)


def _right_hand_side(
    products: Products,
    shards: Shards[Rows],
    factors: NystromFactors,
    dtype: torch.dtype,
) -> Tensor:
    """L⁻¹ K'W y."""
    zeros = factors.prior.new_zeros(len(factors.prior))
    return _normal(products, shards, factors, zeros, -1, dtype)


def _normal(
    products: Products,
    shards: Shards[Rows],
    factors: NystromFactors,
    alpha: Tensor,
    y_factor: float,
    dtype: torch.dtype,
) -> Tensor:
    """L⁻¹ K'W (K α - y_factor · y). Only the centres and α go to workers, and m numbers return."""

    def of_block(rows: Rows, function: tuple[Tensor, Tensor]) -> Tensor:
        centres, alpha = function
        y = y_factor * rows.y
        if rows.several:
            # α is one column of zeros for the right-hand side, and the unconverged columns in a step.
            alpha = alpha.reshape(len(alpha), -1)
            y = y if y_factor else y[:, : alpha.shape[1]]
            alpha = alpha.expand(-1, y.shape[1])
        return products.normal(rows.x.to(dtype), centres, alpha, y, rows.weight)

    total = reduce_with(shards, (factors.centres.to(dtype), alpha), of_block)
    return solve_lower(factors.prior, total.to(factors.prior))
