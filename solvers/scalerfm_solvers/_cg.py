"""Preconditioned conjugate gradients (Hestenes and Stiefel, 1952), on a block of right-hand sides.

The columns share each product, and nothing else: each has its own recurrence and stops by itself, so its
answer does not depend on its block.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from scalerfm_solvers._solution import Solution, require_finite

Operator = Callable[[Tensor], Tensor]


def conjugate_gradient(
    multiply: Operator,
    b: Tensor,
    tolerance: float,
    max_steps: int,
    precondition: Operator = torch.clone,
    start: Tensor | None = None,
) -> Solution:
    """Solve A x = b for a positive definite A, to |b - A x| ≤ tolerance · |b| in each of the (n, t) columns.

    One product a step, one to check the answer, and one for a ``start``, which is first scaled to fit best.
    """
    norms = b.norm(dim=0).clamp_min(1e-300)
    x, residual = torch.zeros_like(b), b.clone()
    if start is not None:
        image = multiply(start)
        size = _ratio(_dots(start, b), _dots(start, image))
        x, residual = size * start, b - size * image

    history = iterate(multiply, precondition, x, residual, lambda r, _: r.norm(dim=0) / norms, tolerance, max_steps)
    # The recurrence drifts from the truth when the products are rounded to float32.
    error = require_finite(float(((b - multiply(x)).norm(dim=0) / norms).max()))
    status = "converged" if error <= 1.1 * tolerance else "max_steps" if len(history) == max_steps else "stalled"
    return Solution(x, status, len(history), error, history)


def iterate(
    multiply: Operator,
    precondition: Operator,
    x: Tensor,
    residual: Tensor,
    measure: Callable[[Tensor, Tensor], Tensor],
    tolerance: float,
    max_steps: int,
) -> tuple[float, ...]:
    """Improve x and its residual r in place, until each column's ``measure(r, r'P⁻¹r)`` is within the tolerance.

    Returns the worst measure after each step.
    """
    direction = precondition(residual)
    energy, history = _dots(residual, direction), list[float]()
    live = measure(residual, energy) > tolerance
    while len(history) < max_steps and live.any():
        columns = slice(None) if live.all() else live.nonzero()[:, 0]
        image = multiply(direction[:, columns])
        length = _ratio(energy[columns], _dots(direction[:, columns], image))
        x[:, columns] += length * direction[:, columns]
        residual[:, columns] -= image.mul_(length)
        del image
        smoothed, last = precondition(residual[:, columns]), energy[columns].clone()
        energy[columns] = _dots(residual[:, columns], smoothed)
        direction[:, columns] = smoothed.addcmul_(_ratio(energy[columns], last), direction[:, columns])
        errors = measure(residual, energy)
        live[columns] = (errors[columns] > tolerance) & (length > 0)
        history.append(float(errors.max()))
    return tuple(history)


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(0)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """Zero where rounding has left no positive curvature."""
    return torch.where(bottom > 0, top / bottom, 0.0)
