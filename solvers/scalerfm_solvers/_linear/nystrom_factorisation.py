"""The two m × m factors of a Nyström GP, which precondition its solve and give its variance.

With K = k(rows, centres), Kₘ = k(centres, centres) and weights W,

    L L' = Kₘ,    C C' = L⁻¹ G L⁻ᵀ + ridge · I,

where G estimates K'W K from a sample of the rows. So L C is nearly a square root of the system in
`nystrom`. FALKON (Rudi, Carratino and Rosasco, 2017) takes the centres themselves as the sample.
With every row as the sample, the variance is exact. Factoring costs O(m³), and m² a sampled row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear.direct import cholesky, noisy_kernel
from scalerfm_solvers._machine import (
    Transient,
    add_lower_gram,
    cholesky_inverse,
    mirrored,
    over_blocks,
    solve_lower,
    triangle_gram,
    try_cholesky,
)
from scalerfm_solvers._shards import Rows, Shards, reduce_with

# Smooth kernels make Kₘ singular in float64, so this is on its diagonal throughout: it is part of
# the model, and saved models depend on it. It is about the root of float64's precision.
JITTER = 1e-8

# These values are arbitrary.
_LEAST_EXPLAINED = 1e-12  # keeps R'R definite along directions that the rows say nothing about
_WHITENED_ROWS = 2_048  # whose kernel rows are held at a time
_ROUNDING_SHARE = 0.1  # of the ridge, beyond which a negative eigenvalue matters
_PANEL_ROWS = 128  # of R, in one product
_QUERIES_ON_HOST = 1_024  # at a time


@dataclass(frozen=True)
class NystromFactors(Transient):
    centres: Tensor  # (m, d)
    ridge: float
    prior: Tensor  # (m, m) L
    precision: Tensor  # (m, m) C

    def variance(self, products: Products, z: Tensor) -> Tensor:
        """(q,) the function's variance at z, at unit output scale: 1 - |R k|², at m² a row."""
        panels = self.on(products.device)._panels

        def unexplained(k: Tensor) -> Tensor:
            projected = torch.cat([k[:, : panel.shape[1]] @ panel.T for panel in panels], 1)
            return 1 - projected.square_().sum(1)

        return self._by_blocks(products, z, unexplained)

    def variance_parts(self, products: Products, z: Tensor) -> tuple[Tensor, Tensor]:
        """That variance as a sum, at 2m² a row.

        The first part, 1 - |L⁻¹k|², is what the centres cannot represent. The second,
        ridge · |C⁻¹L⁻¹k|², is the posterior variance of what they can.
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

    def degrees_of_freedom(self) -> Tensor:
        """tr H², for the hat matrix H of the fit, whose eigenvalues are those of I - ridge · C⁻ᵀC⁻¹.

        Noise of variance σ² in n rows moves the fit by σ² tr H² / n in mean square. Costs 2 m³ / 3.
        """
        shrinkage = cholesky_inverse(self.precision).mul_(self.ridge)
        return len(shrinkage) - 2 * shrinkage.diagonal().sum() + shrinkage.square().sum()

    def error_coefficients(self, at_centres: Tensor, normal: Tensor) -> Tensor:
        """(m, s) α for which p(z) - k(z, centres) α has that covariance.

        Args:
            at_centres: (m, s) draws p from the prior, with noise of variance `JITTER`.
            normal: (m, s) standard normals, which become the doubt about what the centres represent.
        """
        own = self.on(normal.device)
        doubt = self.ridge**0.5 * solve_lower(own.precision, normal, transpose=True)
        return solve_lower(own.prior, solve_lower(own.prior, at_centres) + doubt, transpose=True)

    @cached_property
    def _panels(self) -> tuple[Tensor, ...]:
        """Strips of the lower triangular R with R'R = L⁻ᵀ (I - ridge · C⁻ᵀC⁻¹) L⁻¹."""
        # Reversing rows and columns, before and after, turns a Cholesky factor into an upper
        # triangular U with U U' = I - ridge · C⁻ᵀC⁻¹. Then R = U'L⁻¹ is triangular too.
        explained = cholesky_inverse(self.precision).mul_(-self.ridge).flip(0, 1)
        explained.diagonal().add_(1 + _LEAST_EXPLAINED)
        root = definite_factor(explained, _LEAST_EXPLAINED).flip(0, 1)
        root = solve_lower(self.prior, root, transpose=True).T
        # Each strip stops at the diagonal, which halves the work of a product.
        ends = range(_PANEL_ROWS, len(root) + _PANEL_ROWS, _PANEL_ROWS)
        return tuple(root[end - _PANEL_ROWS : end, :end].clone() for end in ends)

    def _by_blocks(self, products: Products, z: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
        """``work`` gets k(z, centres) for a block of z."""

        def block(rows: slice) -> Tensor:
            return work(self._cross(products, z[rows])).to(z.device)

        row_bytes = 48 * len(self.centres)
        blocks = over_blocks(block, len(z), products.device, row_bytes, _QUERIES_ON_HOST)
        return torch.cat(list(blocks))

    def _cross(self, products: Products, z: Tensor) -> Tensor:
        centres = self.on(products.device).centres.double()
        return products.matrix(z.to(centres), centres)

    def _features(self, k: Tensor) -> tuple[Tensor, Tensor]:
        """L⁻¹k and C⁻¹L⁻¹k."""
        own = self.on(k.device)
        features = solve_lower(own.prior, k.T)
        return features, solve_lower(own.precision, features)


def nystrom_factors(
    products: Products,
    centres: Tensor,
    ridge: float,
    total_weight: Tensor | float,
    gram_rows: Shards[Rows] | None = None,
) -> NystromFactors:
    """On the products' device, with G from ``gram_rows`` or else from the centres.

    Either sample is scaled up to ``total_weight``, which is that of all the rows.
    """
    centres = centres.to(products.device)
    prior = cholesky(noisy_kernel(products, centres, JITTER))
    if gram_rows is None:
        whitened = triangle_gram(prior).mul_(total_weight / len(centres))  # L⁻¹ Kₘ² L⁻ᵀ = L'L
    else:
        gram, weight, n_rows = _sum_gram(products, gram_rows, centres)
        gram = gram.mul_(total_weight / weight).to(prior)
        is_sample = weight < 0.99 * total_weight
        if is_sample:
            # A sample misses the rows at isolated centres, so each centre counts as one more row.
            mean_weights = gram.new_ones(len(centres)) * (weight / n_rows)
            gram += products.gram(centres, centres, mean_weights)
        whitened = _whiten(prior, gram)
        if not is_sample and _is_lost_in_rounding(whitened, ridge):
            whitened = sum_whitened(products, gram_rows, centres, prior)
            whitened = whitened.mul_(total_weight / weight).to(prior)
    whitened.diagonal().add_(ridge)
    return NystromFactors(centres, ridge, prior, definite_factor(whitened, ridge))


class Gram(NamedTuple):
    matrix: Tensor  # (m, m) K'W K
    weight: Tensor  # of its rows
    n_rows: int


def _sum_gram(products: Products, shards: Shards[Rows], centres: Tensor) -> Gram:
    """One pass, at m² a row."""

    def of_block(rows: Rows, centres: Tensor) -> Gram:
        return Gram(products.gram(rows.x, centres, rows.weight), rows.weight.sum(), len(rows))

    def add(a: Gram, b: Gram) -> Gram:
        return Gram(a.matrix + b.matrix, a.weight + b.weight, a.n_rows + b.n_rows)

    return reduce_with(shards, centres, of_block, add)


def _whiten(prior: Tensor, gram: Tensor) -> Tensor:
    """L⁻¹ G L⁻ᵀ."""
    return solve_lower(prior, solve_lower(prior, gram).T)


def _is_lost_in_rounding(whitened: Tensor, ridge: float) -> bool:
    """Whitening magnifies G's rounding, until with a smooth kernel it can outweigh a tiny ridge.

    Leverages would then come out above 1, and the errors of left-out rows without bound.
    """
    shifted = whitened.clone()
    shifted.diagonal().add_(_ROUNDING_SHARE * ridge)
    return try_cholesky(shifted) is None


def sum_whitened(
    products: Products, shards: Shards[Rows], centres: Tensor, prior: Tensor
) -> Tensor:
    """L⁻¹ G L⁻ᵀ from each row's own L⁻¹k, which keeps its digits. One pass, at 2m² a row."""

    def of_block(rows: Rows, basis: tuple[Tensor, Tensor]) -> Tensor:
        centres, prior = basis
        out = prior.new_zeros(prior.shape)
        for first in range(0, len(rows), _WHITENED_ROWS):
            some = rows[first : first + _WHITENED_ROWS]
            k = products.matrix(some.x.double(), centres.double())
            k = k.mul_(some.weight.sqrt()[:, None]).to(prior)
            add_lower_gram(out, solve_lower(prior, k.T).T)
        return mirrored(out)

    return reduce_with(shards, (centres, prior), of_block)


def definite_factor(matrix: Tensor, ridge: float) -> Tensor:
    """The Cholesky factor of a matrix that is a positive semi-definite one plus ridge · I.

    An eigenvalue below the ridge is then rounding error, so raising it does not change the problem.
    """
    factor = try_cholesky(matrix)
    if factor is not None:
        return factor
    values, vectors = torch.linalg.eigh(matrix)
    return cholesky(vectors * values.clamp_min(ridge) @ vectors.T)
