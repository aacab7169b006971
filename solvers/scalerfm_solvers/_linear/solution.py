"""What every solve returns, and how its outcome is judged."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

# "stalled" is when rounding stopped the progress.
Status = Literal["converged", "max_steps", "stalled"]

LEAST_NORM = 1e-300  # near float64's smallest: a right-hand side of zeros then has a residual of 0
_DRIFT = 1.1  # the true residual may pass the tolerance by this factor. Arbitrary


@dataclass(frozen=True)
class Solution:
    value: Tensor
    status: Status
    steps: int
    residual: float  # |b - A x| / |b| of the worst column, recomputed from the solution
    history: tuple[float, ...] = ()  # the iteration's own estimate of that, after each step


def status_of(residual: float, tolerance: float, steps: int, max_steps: int) -> Status:
    """For an iteration that stops by its own estimate, which drifts from the true ``residual``."""
    if residual <= _DRIFT * tolerance:
        return "converged"
    return "max_steps" if steps == max_steps else "stalled"


def require_finite(residual: float) -> float:
    if not residual < float("inf"):
        raise FloatingPointError(
            "The solver met a value that is not finite. Rescale the data, or raise `ridge`."
        )
    return residual
