"""Kernel ridge regression on m centres, by the FALKON iteration (Rudi, Carratino and Rosasco, 2017).

With K = k(rows, centres), Kₘ = k(centres, centres) and weights W, the coefficients solve

    (K'W K + ridge · Kₘ) α = K'W y.

Write Kₘ = L L' and L⁻¹ G L⁻ᵀ + ridge · I = C C', where G estimates K'W K from a sample of the rows. Then
L C is nearly a square root of the system, and CG on the whitened system needs few passes. FALKON takes the
centres themselves as the sample. With every row as the sample, the factors also give the exact variance.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scalerfm_solvers._cg import conjugate_gradient
from scalerfm_solvers._direct import cholesky, noisy_kernel, solve_lower
from scalerfm_solvers._neighbours import assign
from scalerfm_solvers._products import Products
from scalerfm_solvers._rows import Rows, uniform
from scalerfm_solvers._shards import Shards, sample
from scalerfm_solvers._solution import Solution

# Part of the model, and on the diagonal of Kₘ throughout: smooth kernels make Kₘ singular in float64.
JITTER = 1e-8


@dataclass(frozen=True)
class NystromFactors:
    centres: Tensor  # (m, d)
    ridge: float
    prior: Tensor  # L
    precision: Tensor  # C

    def variance(self, products: Products, z: Tensor) -> tuple[Tensor, Tensor]:
        """The function's variance at z, at unit output scale, in two parts. Costs 2m² a row.

        The first, 1 - |L⁻¹k|², is what the centres cannot represent. The second, ridge · |C⁻¹L⁻¹k|², is
        the posterior variance of what they can.
        """
        residual, posterior = [], []
        for block in z.split(2048):
            features = solve_lower(self.prior, products.matrix(block.double(), self.centres.double()).T)
            residual.append((1 - features.square().sum(0)).clamp_min(0))
            posterior.append(self.ridge * solve_lower(self.precision, features).square().sum(0))
        return torch.cat(residual), torch.cat(posterior)


def choose_centres(shards: Shards[Rows], count: int, seed: int) -> Tensor:
    """Distinct rows: half at random, and the rest in proportion to their squared distance from that half.

    The second half covers the table's thin outskirts, which uniform centres miss.
    """
    candidates = sample(shards, 10 * count, seed).merge_repeats()
    if len(candidates) <= count:
        return candidates.x
    order, half = uniform(candidates.position.numpy(), seed + 1).argsort(), (count + 1) // 2
    first, rest = candidates.x[order[:half]], candidates[torch.from_numpy(order[half:])]
    squared = (rest.x - first[assign(rest.x, first)]).square().sum(1)
    # Exponential clocks draw without replacement (Efraimidis and Spirakis, 2006).
    clocks = -torch.from_numpy(uniform(rest.position.numpy(), seed + 2)).log() / squared
    return torch.cat([first, rest.x[clocks.argsort(stable=True)[: count - half]]])


def nystrom_factors(
    products: Products, centres: Tensor, ridge: float, total_weight: float, gram_rows: Shards[Rows] | None = None
) -> NystromFactors:
    """Factor the system, with G from ``gram_rows`` (at m² a row) or else from the centres."""
    prior = cholesky(noisy_kernel(products, centres, centres.new_tensor(JITTER, dtype=torch.float64)))
    if gram_rows is None:
        whitened = prior.T @ prior * (total_weight / len(centres))
    else:
        gram, weight, count = gram_rows.reduce(
            lambda rows: (products.gram(rows.x, centres, rows.weight), float(rows.weight.sum()), len(rows)),
            lambda a, b: (a[0] + b[0], a[1] + b[1], a[2] + b[2]),
        )
        whitened = solve_lower(prior, solve_lower(prior, gram).T) * (total_weight / weight)
        if weight < 0.99 * total_weight:  # a sample misses the rows at isolated centres, so count those once
            whitened.addmm_(prior.T, prior, alpha=weight / count)
    whitened.diagonal().add_(ridge)
    precision, indefinite = torch.linalg.cholesky_ex(whitened)
    if indefinite:  # G is positive semi-definite, so its negative eigenvalues are rounding error
        values, vectors = torch.linalg.eigh(whitened)
        precision = cholesky(vectors * values.clamp_min(ridge) @ vectors.T)
    return NystromFactors(centres, ridge, prior, precision)


def solve_nystrom(
    products: Products, shards: Shards[Rows], factors: NystromFactors, tolerance: float, max_steps: int
) -> Solution:
    """The coefficients α. Each step is one pass of n m kernel evaluations, in O(m²) memory."""
    # Huge coefficients that cancel are more than float32 can carry. Smooth kernels always have them, and the
    # Laplace kernel has them at long lengthscales, which shows as a stall.
    if products.kernel == "laplace" and factors.centres.dtype == torch.float32:
        solution = _iterate(products, shards, factors, torch.float32, tolerance, max_steps)
        if solution.status != "stalled":
            return solution
    return _iterate(products, shards, factors, torch.float64, tolerance, max_steps)


def _iterate(
    products: Products,
    shards: Shards[Rows],
    factors: NystromFactors,
    dtype: torch.dtype,
    tolerance: float,
    max_steps: int,
) -> Solution:
    centres, prior, precision = factors.centres.to(dtype), factors.prior, factors.precision

    def normal(alpha: Tensor, target: float) -> Tensor:
        """L⁻¹ K'W (K α - target · y)."""
        total = shards.reduce(
            lambda rows: products.normal(rows.x.to(dtype), centres, alpha, target * rows.y, rows.weight)
        )
        return solve_lower(prior, total)

    def multiply(beta: Tensor) -> Tensor:
        gamma = solve_lower(precision, beta, transpose=True)
        return solve_lower(precision, normal(solve_lower(prior, gamma, transpose=True), 0) + factors.ridge * gamma)

    b = solve_lower(precision, normal(prior.new_zeros(len(centres)), -1))
    solution = conjugate_gradient(multiply, b, tolerance, max_steps)
    gamma = solve_lower(precision, solution.value, transpose=True)
    return replace(solution, value=solve_lower(prior, gamma, transpose=True))
