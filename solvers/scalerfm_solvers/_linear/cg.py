"""Preconditioned conjugate gradients (Hestenes and Stiefel, 1952), on a block of right-hand sides.

With r = b - A x and a preconditioner P, a step along the direction p is

    a = r'P⁻¹r / p'A p,    x ← x + a p,    r ← r - a A p,    p ← P⁻¹r + (new r'P⁻¹r / old) p.

The columns share each product, and nothing else: each has its own recurrence and stops by itself,
so its answer does not depend on its block.

Reading the residual stops a card until its work is done, so there it is checked only every few
steps. A column that has converged stands still until the next check, so the answer does not depend
on ``check_every`` either.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from scalerfm_solvers._linear.solution import LEAST_NORM, Solution, require_finite, status_of
from scalerfm_solvers._machine import HOST

Operator = Callable[[Tensor], Tensor]  # (n, t) -> (n, t)

# Both are estimates: no measurement is on record.
_CHECK_EVERY = 8  # steps: about a third of a typical solve
_CHEAP_PAIRS = 1 << 30  # about a millisecond, beyond which a wasted step costs more than a check


def steps_between_checks(device: torch.device, pairs: int) -> int:
    """The steps between two reads of the residual, if a step evaluates this many kernel values."""
    return _CHECK_EVERY if device != HOST and pairs <= _CHEAP_PAIRS else 1


def conjugate_gradient(
    multiply: Operator,
    b: Tensor,
    tolerance: float,
    max_steps: int,
    precondition: Operator = torch.clone,
    start: Tensor | None = None,
    check_every: int = 1,
) -> Solution:
    """Solve A x = b for a positive definite A, to |b - A x| ≤ tolerance · |b| in each column.

    b is (n, t). The cost is one product a step, one to check the answer, and one for a ``start``,
    which is first scaled to fit best.
    """
    norms = b.norm(dim=0).clamp_min(LEAST_NORM)
    if start is None:
        x = torch.zeros_like(b)
        residual = b.clone()
    else:
        image = multiply(start)
        size = _ratio(_dots(start, b), _dots(start, image))
        x = size * start
        residual = b - size * image

    def measure(r: Tensor, energy: Tensor) -> Tensor:
        return torch.as_tensor(r.norm(dim=0) / norms)

    history = iterate(
        multiply, precondition, x, residual, measure, tolerance, max_steps, check_every
    )
    # The recurrence drifts from the truth when the products are rounded to float32.
    true_errors = (b - multiply(x)).norm(dim=0) / norms
    error = require_finite(float(true_errors.max()))
    status = status_of(error, tolerance, len(history), max_steps)
    return Solution(x, status, len(history), error, history)


def iterate(
    multiply: Operator,
    precondition: Operator,
    x: Tensor,
    residual: Tensor,
    measure: Callable[[Tensor, Tensor], Tensor],
    tolerance: float,
    max_steps: int,
    check_every: int,
) -> tuple[float, ...]:
    """Improve x and its residual r in place, and return the worst measure after each step.

    A column is live until its ``measure(r, energy)`` is within the tolerance. The energy is r'P⁻¹r.
    """
    direction = precondition(residual)
    energy = _dots(residual, direction)
    live = measure(residual, energy) > tolerance

    def step(columns: Tensor | slice) -> Tensor:
        """Returns the worst measure afterwards, and the number of columns that are still live."""
        along = direction[:, columns]
        image = multiply(along)
        length = _ratio(energy[columns], _dots(along, image)) * live[columns]
        x[:, columns] += length * along
        residual[:, columns] -= image.mul_(length)
        del image  # one (n, t) array fewer while the preconditioner works

        preconditioned = precondition(residual[:, columns])
        old_energy = energy[columns].clone()
        energy[columns] = _dots(residual[:, columns], preconditioned)
        direction[:, columns] = preconditioned.addcmul_(_ratio(energy[columns], old_energy), along)

        errors = measure(residual, energy)
        live[columns] = (errors[columns] > tolerance) & (length > 0)
        return torch.stack([errors.max(), live.sum()])

    history: list[float] = []
    n_live = int(live.sum())
    while len(history) < max_steps and n_live:
        columns = slice(None) if n_live == len(live) else live.nonzero()[:, 0]
        outcomes = [step(columns) for _ in range(min(check_every, max_steps - len(history)))]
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
