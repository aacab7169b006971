"""What every solve returns."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Solution:
    value: Tensor
    status: str  # "converged", "max_steps", or "stalled" when rounding stopped the progress
    steps: int
    residual: float  # |b - A x| / |b| of the worst column, recomputed from the solution
    history: tuple[float, ...] = ()  # the iteration's own estimate of that, after each step


def require_finite(residual: float) -> float:
    if not residual < float("inf"):
        raise FloatingPointError("The solver met a value that is not finite. Rescale the data, or raise `ridge`.")
    return residual
