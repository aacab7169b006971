"""What every solve returns."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Solution:
    value: Tensor
    status: str  # "converged", "max_steps", or "stalled" when rounding stopped the progress
    steps: int
    residual: float  # |b - A x| / |b|, recomputed from the solution
