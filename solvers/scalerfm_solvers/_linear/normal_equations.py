"""Kernel ridge regression on m centres, solved directly (Smola and Schölkopf, 2000).

With K = k(rows, centres), Kₘ = k(centres, centres) and weights W, the coefficients solve

    (K'W K + ridge · Kₘ) α = K'W y.

Both sides are sums over the rows, at m² each. So one pass serves every ridge and every fold of a
cross-validation, each of which then costs m³ / 3.
"""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear.direct import cholesky
from scalerfm_solvers._linear.solution import LEAST_NORM, Solution
from scalerfm_solvers._machine import solve_lower

# Times the system's trace, which bounds its rounding. It is on the diagonal, and part of the model.
JITTER = 1e-15


@dataclass(frozen=True)
class NormalEquations:
    gram: Tensor  # (m, m) K'W K
    moment: Tensor  # (m, t) K'W y

    @classmethod
    def of(cls, products: Products, z: Tensor, y: Tensor, weight: Tensor, centres: Tensor) -> Self:
        """For (n, r) rows with (n, t) targets, in float64 and on one device."""
        return cls(
            products.gram(z, centres, weight), products.matmul(centres, z, weight[:, None] * y)
        )

    def __add__(self, other: "NormalEquations") -> "NormalEquations":
        return NormalEquations(self.gram + other.gram, self.moment + other.moment)

    def solve(self, prior: Tensor, ridge: float) -> Solution:
        """The (m, t) α, given Kₘ."""
        system = self.gram.add(prior, alpha=ridge)
        system.diagonal().add_(JITTER * system.diagonal().sum())
        factor = cholesky(system)
        alpha = solve_lower(factor, solve_lower(factor, self.moment), transpose=True)
        residual = (system @ alpha - self.moment).norm() / self.moment.norm().clamp_min(LEAST_NORM)
        return Solution(alpha, "converged", 0, float(residual))
