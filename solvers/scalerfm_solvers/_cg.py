"""Conjugate gradients (Hestenes and Stiefel, 1952)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from scalerfm_solvers._solution import Solution


def conjugate_gradient(multiply: Callable[[Tensor], Tensor], b: Tensor, tolerance: float, max_steps: int) -> Solution:
    """Solve A x = b for a positive definite A, to |b - A x| ≤ tolerance · |b|. One product a step."""
    norm = float(b.norm())
    x, residual, direction = torch.zeros_like(b), b, b
    squared, steps = norm**2, 0
    if norm == 0:
        return Solution(x, "converged", 0, 0.0)
    while steps < max_steps and squared > (tolerance * norm) ** 2:
        image = multiply(direction)
        curvature = float(direction @ image)
        if curvature <= 0:
            break
        x = x + squared / curvature * direction
        residual = residual - squared / curvature * image
        squared, last = float(residual @ residual), squared
        direction = residual + squared / last * direction
        steps += 1

    # The recurrence drifts from the truth when the products are rounded to float32.
    error = float((b - multiply(x)).norm()) / norm
    if not math.isfinite(error):
        raise FloatingPointError("The solver met a value that is not finite. Rescale the data, or raise `ridge`.")
    status = "converged" if error <= 2 * tolerance else "max_steps" if steps == max_steps else "stalled"
    return Solution(x, status, steps, error)
