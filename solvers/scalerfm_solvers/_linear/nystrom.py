"""Kernel ridge regression on m centres, by the FALKON iteration (Rudi, Carratino and Rosasco, 2017).

With K = k(rows, centres), Kₘ = k(centres, centres) and weights W, the coefficients solve

    (K'W K + ridge · Kₘ) α = K'W y.

Write Kₘ = L L' and L⁻¹ G L⁻ᵀ + ridge · I = C C', where G estimates K'W K from a sample of the rows. Then
L C is nearly a square root of the system, and CG on the whitened system needs few passes. FALKON takes the
centres themselves as the sample. With every row as the sample, the factors also give the exact variance.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear.cg import conjugate_gradient, leg_steps
from scalerfm_solvers._linear.direct import cholesky, noisy_kernel
from scalerfm_solvers._linear.solution import Solution, require_finite
from scalerfm_solvers._machine import Transient, cholesky_inverse, over_blocks, solve_lower, triangle_gram, try_cholesky
from scalerfm_solvers._neighbours import assign
from scalerfm_solvers._shards import Rows, Shards, reduce_with, sample

# Part of the model, and on the diagonal of Kₘ throughout: smooth kernels make Kₘ singular in float64.
JITTER = 1e-8
_PANEL, _LEAST_KEPT = 128, 1e-12
_QUERIES_ON_HOST = 1_024  # at a time


@dataclass(frozen=True)
class NystromFactors(Transient):
    centres: Tensor  # (m, d)
    ridge: float
    prior: Tensor  # L
    precision: Tensor  # C

    def variance(self, products: Products, z: Tensor) -> Tensor:
        """The function's variance at z, at unit output scale: 1 - |R k|², at m² a row."""
        panels = self.on(products.device)._panels

        def unexplained(k: Tensor) -> Tensor:
            return 1 - torch.cat([k[:, : panel.shape[1]] @ panel.T for panel in panels], 1).square_().sum(1)

        return self._by_blocks(products, z, unexplained)

    def variance_parts(self, products: Products, z: Tensor) -> tuple[Tensor, Tensor]:
        """That variance as a sum, at 2m² a row.

        The first, 1 - |L⁻¹k|², is what the centres cannot represent. The second, ridge · |C⁻¹L⁻¹k|², is
        the posterior variance of what they can.
        """

        def parts(k: Tensor) -> Tensor:
            features, whitened = self._features(k)
            residual = (1 - features.square().sum(0)).clamp_min(0)
            return torch.stack([residual, self.ridge * whitened.square().sum(0)], 1)

        residual, posterior = self._by_blocks(products, z, parts).unbind(1)
        return residual, posterior

    def covariance(self, products: Products, z: Tensor) -> Tensor:
        """The (q, q) matrix whose diagonal is the sum of those two parts."""
        features, whitened = self._features(self._cross(products, z))
        change = self.ridge * whitened.T @ whitened - features.T @ features
        return products.matrix(z.double(), z.double()) + change.to(z.device)

    @cached_property
    def _panels(self) -> tuple[Tensor, ...]:
        """The lower triangular R with R'R = L⁻ᵀ (I - ridge · C⁻ᵀC⁻¹) L⁻¹, in strips that leave out its zeros."""
        kept = cholesky_inverse(self.precision).mul_(-self.ridge).flip(0, 1)
        kept.diagonal().add_(1 + _LEAST_KEPT)
        root = solve_lower(self.prior, _definite_factor(kept, _LEAST_KEPT).flip(0, 1), transpose=True).T
        return tuple(root[end - _PANEL : end, :end].clone() for end in range(_PANEL, len(root) + _PANEL, _PANEL))

    def _by_blocks(self, products: Products, z: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
        """``work`` gets k(z, centres) for a block of z."""

        def block(rows: slice) -> Tensor:
            return work(self._cross(products, z[rows])).to(z.device)

        return torch.cat(list(over_blocks(block, len(z), products.device, 48 * len(self.centres), _QUERIES_ON_HOST)))

    def _cross(self, products: Products, z: Tensor) -> Tensor:
        centres = self.on(products.device).centres.double()
        return products.matrix(z.to(centres), centres)

    def _features(self, k: Tensor) -> tuple[Tensor, Tensor]:
        """L⁻¹k and C⁻¹L⁻¹k."""
        own = self.on(k.device)
        features = solve_lower(own.prior, k.T)
        return features, solve_lower(own.precision, features)


def choose_centres(shards: Shards[Rows], count: int, seed: int) -> Tensor:
    """Distinct rows: half at random, and the rest in proportion to their squared distance from that half.

    The second half covers the table's thin outskirts, which uniform centres miss.
    """
    candidates = sample(shards, 10 * count, seed).merge_repeats()
    if len(candidates) <= count:
        return candidates.x
    order, half = candidates.draws(seed + 1).argsort(), (count + 1) // 2
    first, rest = candidates.x[order[:half]], candidates[order[half:]]
    squared = (rest.x - first[assign(rest.x, first)]).square().sum(1)
    # Exponential clocks draw without replacement (Efraimidis and Spirakis, 2006).
    clocks = -rest.draws(seed + 2).log() / squared
    return torch.cat([first, rest.x[clocks.argsort(stable=True)[: count - half]]])


def nystrom_factors(
    products: Products,
    centres: Tensor,
    ridge: float,
    total_weight: Tensor | float,
    gram_rows: Shards[Rows] | None = None,
) -> NystromFactors:
    """Factor the system on the products' device, with G from ``gram_rows`` (at m² a row) or else from the centres."""
    centres = centres.to(products.device)
    prior = cholesky(noisy_kernel(products, centres, JITTER))
    if gram_rows is None:
        whitened = triangle_gram(prior).mul_(total_weight / len(centres))
    else:
        gram, weight, count = _gram(products, gram_rows, centres)
        gram = gram.mul_(total_weight / weight).to(prior)
        if weight < 0.99 * total_weight:  # a sample misses the rows at isolated centres, so count those once
            gram += products.gram(centres, centres, gram.new_ones(len(centres)) * (weight / count))
        whitened = solve_lower(prior, solve_lower(prior, gram).T)
    whitened.diagonal().add_(ridge)
    precision = _definite_factor(whitened, ridge)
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
    prior, precision = factors.prior, factors.precision
    resident = shards.cards is not None and shards.cards.resident
    leg = leg_steps(prior.device, shards.reduce(len) * len(prior)) if resident else 1

    def multiply(beta: Tensor) -> Tensor:
        gamma = solve_lower(precision, beta[:, 0], transpose=True)
        image = _normal(products, shards, factors, solve_lower(prior, gamma, transpose=True), 0, dtype)
        return solve_lower(precision, image + factors.ridge * gamma)[:, None]

    b = solve_lower(precision, _normal(products, shards, factors, prior.new_zeros(len(prior)), -1, dtype))
    solution = conjugate_gradient(multiply, b[:, None], tolerance, max_steps, leg=leg)
    gamma = solve_lower(precision, solution.value[:, 0], transpose=True)
    return replace(solution, value=solve_lower(prior, gamma, transpose=True))


def nystrom_residual(products: Products, shards: Shards[Rows], factors: NystromFactors, alpha: Tensor) -> float:
    """The relative residual of the whitened system, as `solve_nystrom` reports it, for any α."""
    error = _normal(products, shards, factors, alpha, 1, torch.float64) + factors.ridge * factors.prior.T @ alpha
    b = _normal(products, shards, factors, 0 * alpha, -1, torch.float64)
    error_norm, norm = solve_lower(factors.precision, torch.stack([error, b], 1)).norm(dim=0).tolist()
    return require_finite(error_norm / max(norm, 1e-300))


def extend_nystrom(
    products: Products, factors: NystromFactors, alpha: Tensor, shards: Shards[Rows], new_centres: Tensor
) -> tuple[NystromFactors, Tensor]:
    """Condition on more rows without the earlier ones, whose evidence is all in C and α.

    That is exact for the old centres. Along what new centres add, the earlier rows count as having said nothing
    (Csató and Opper, 2002), which is exact too while every row is a centre.
    """
    factors, alpha = factors.on(products.device), alpha.to(products.device)
    centres = torch.cat([factors.centres, new_centres.to(factors.centres)])
    ridge, added = factors.ridge, len(new_centres)
    prior = cholesky(noisy_kernel(products, centres, JITTER))
    known = ridge * torch.eye(len(centres), dtype=prior.dtype, device=prior.device)
    known[: len(alpha), : len(alpha)] = factors.precision @ factors.precision.T
    gram = _gram(products, shards, centres)[0].to(prior)
    precision = _definite_factor(known + solve_lower(prior, solve_lower(prior, gram).T), ridge)
    extended, alpha = NystromFactors(centres, ridge, prior, precision), torch.nn.functional.pad(alpha, (0, added))
    gradient = solve_lower(precision, _normal(products, shards, extended, alpha, 1, torch.float64))
    return extended, alpha - solve_lower(prior, solve_lower(precision, gradient, transpose=True), transpose=True)


def _gram(products: Products, shards: Shards[Rows], centres: Tensor) -> tuple[Tensor, Tensor, int]:
    """K'W K, the rows' weight and their number."""

    def share(rows: Rows, centres: Tensor) -> tuple[Tensor, Tensor, int]:
        return products.gram(rows.x, centres, rows.weight), rows.weight.sum(), len(rows)

    return reduce_with(shards, centres, share, lambda a, b: (a[0] + b[0], a[1] + b[1], a[2] + b[2]))


def _normal(
    products: Products, shards: Shards[Rows], factors: NystromFactors, alpha: Tensor, target: float, dtype: torch.dtype
) -> Tensor:
    """L⁻¹ K'W (K α - target · y). Only the centres and α go to the workers, and m numbers come back."""

    def share(rows: Rows, function: tuple[Tensor, Tensor]) -> Tensor:
        return products.normal(rows.x.to(dtype), *function, target * rows.y, rows.weight)

    total = reduce_with(shards, (factors.centres.to(dtype), alpha), share)
    return solve_lower(factors.prior, total.to(factors.prior))


def _definite_factor(whitened: Tensor, ridge: float) -> Tensor:
    """For a positive semi-definite matrix plus a ridge, in which an eigenvalue below the ridge is rounding error."""
    if (precision := try_cholesky(whitened)) is not None:
        return precision
    values, vectors = torch.linalg.eigh(whitened)
    return cholesky(vectors * values.clamp_min(ridge) @ vectors.T)
