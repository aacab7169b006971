"""An exact GP's variances by conjugate gradients, approached from above.

For *any* weights w, the variance of f(x) - w'y is 1 - 2 w'k + w'A w, where k = k(rows, x) and
A = K + N. That exceeds the posterior's by r'A⁻¹r, where r = k - A w. So a solve of A w = k that
stops early errs only upwards. A step costs n² kernel evaluations, which a block of queries shares.
"""

import torch
from torch import Tensor

from scalerfm_solvers._linear.cg import Operator, iterate
from scalerfm_solvers._linear.solution import Solution, require_finite, status_of
from scalerfm_solvers._linear.system import KernelSystem, in_enough_precision

_LEAST_VARIANCE = 1e-12  # arbitrary: rounding can leave none at all at a training row


def solve_errors(
    system: KernelSystem,
    precondition: Operator,
    cross: Tensor,
    support: Tensor,
    start: Tensor,
    bound: Tensor,
    tolerance: float,
    max_steps: int,
) -> tuple[Solution, Tensor]:
    """Improve a local GP's weights towards A⁻¹k. Returns the (n, q) w, and r computed in float64.

    Args:
        system: A.
        precondition: P⁻¹, for a P near A.
        cross: (n, q) k for each query.
        support: (q, neighbours) the rows on which each query's first weights lie.
        start: (q, neighbours) those weights.
        bound: (q,) the variance of their errors.
        tolerance: Of r'P⁻¹r, which estimates the excess, as a share of the variance.
        max_steps: In float32 and float64 together.
    """
    weights = torch.zeros_like(cross).scatter_add_(0, support.T, start.T)
    most_variance = bound.clamp_min(0) + _LEAST_VARIANCE

    # The first weights are sparse, so their residual is far less work than a full product.
    z = system.z.double()
    residual = cross - system.noise[:, None] * weights
    for column, rows, own in zip(residual.T, support, start, strict=True):
        column -= system.products.matmul(z, z[rows], own[:, None])[:, 0]

    def excess(r: Tensor, energy: Tensor) -> Tensor:
        variance = 1 - torch.einsum("nq,nq->q", weights, cross + r)
        return energy / variance.clamp(max=most_variance).clamp_min(_LEAST_VARIANCE)

    def attempt(system: KernelSystem, steps: int, _start: Tensor | None) -> Solution:
        """Goes on from `weights`, which change in place."""
        nonlocal residual
        history = iterate(
            system.multiply,
            precondition,
            weights,
            residual,
            excess,
            tolerance,
            steps,
            system.check_every,
        )
        if history:
            residual = system.double().multiply(weights).neg_().add_(cross)
        energy = (residual * precondition(residual)).sum(0)
        error = require_finite(float(excess(residual, energy).max()))
        status = status_of(error, tolerance, len(history), steps)
        return Solution(weights, status, len(history), error, history)

    solution = in_enough_precision(attempt, system, max_steps, None)
    return solution, residual
