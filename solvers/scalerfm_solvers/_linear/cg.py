"""Preconditioned conjugate gradients (Hestenes and Stiefel, 1952), on a block of right-hand sides.

The columns share each product, and nothing else: each has its own recurrence and stops by itself, so its
answer does not depend on its block.

Reading the residual stops a card until its work is done. So there the steps run in legs, with one read after each. A
column that has converged stands still for the rest of its leg, so the answer does not depend on the legs either.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from scalerfm_solvers._linear.solution import Solution, require_finite
from scalerfm_solvers._machine import HOST

Operator = Callable[[Tensor], Tensor]

_LEG = 8  # steps: about a third of a usual solve
_CHEAP_PAIRS = 1 << 30  # a millisecond of a card, beyond which a wasted step costs more than a read


def leg_steps(device: torch.device, pairs: int) -> int:
    """The steps between two reads, where a step evaluates this many kernel values."""
    return _LEG if device != HOST and pairs <= _CHEAP_PAIRS else 1


def conjugate_gradient(
    multiply: Operator,
    b: Tensor,
    tolerance: float,
    max_steps: int,
    precondition: Operator = torch.clone,
    start: Tensor | None = None,
    leg: int = 1,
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

    def measure(r: Tensor, energy: Tensor) -> Tensor:
        return torch.as_tensor(r.norm(dim=0) / norms)

    history = iterate(multiply, precondition, x, residual, measure, tolerance, max_steps, leg)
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
    leg: int,
) -> tuple[float, ...]:
    """Improve x and its residual r in place, until each column's ``measure(r, r'P⁻¹r)`` is within the tolerance.

    Returns the worst measure after each step.
    """
    direction = precondition(residual)
    energy = _dots(residual, direction)
    live = measure(residual, energy) > tolerance

    def step(columns: Tensor | slice) -> Tensor:
        """The worst measure afterwards, and the columns that are still live."""
        along = direction[:, columns]
        image = multiply(along)
        length = _ratio(energy[columns], _dots(along, image)) * live[columns]
        x[:, columns] += length * along
        residual[:, columns] -= image.mul_(length)
        del image
        smoothed, last = precondition(residual[:, columns]), energy[columns].clone()
        energy[columns] = _dots(residual[:, columns], smoothed)
        direction[:, columns] = smoothed.addcmul_(_ratio(energy[columns], last), along)
        errors = measure(residual, energy)
        live[columns] = (errors[columns] > tolerance) & (length > 0)
        return torch.stack([errors.max(), live.sum()])

    history, n_live = list[float](), int(live.sum())
    while len(history) < max_steps and n_live:
        columns = slice(None) if n_live == len(live) else live.nonzero()[:, 0]
        outcomes = [step(columns) for _ in range(min(leg, max_steps - len(history)))]
        for error, n_live in torch.stack(outcomes).tolist():
            history.append(error)
            if not n_live:
                break
    return tuple(history)


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(0)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """Zero where rounding has left no positive curvature."""
    return torch.where(bottom > 0, top / bottom, 0.0)
