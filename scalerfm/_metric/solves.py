"""The record that a fitted model keeps of each linear solve."""

from dataclasses import dataclass, field
from typing import Self

from scalerfm._runtime import ConvergenceWarning
from scalerfm_solvers._linear import Solution
from scalerfm_solvers._machine import warn


@dataclass(frozen=True)
class Solve:
    stage: str  # "round 0", "round 1", ..., "posterior", "global model", "function" or "variance"
    solver: str
    status: str  # "converged", "max_steps", or "stalled" when rounding stopped the progress
    steps: int
    residual: float  # relative, and recomputed from the answer
    history: tuple[float, ...] = field(repr=False)  # the solver's own estimate after each step

    @classmethod
    def of(cls, stage: str, solver: str, solution: Solution, tolerance: float) -> Self:
        """Warns if the solve fell short."""
        if solution.status != "converged":
            remedy = (
                "Raise `max_steps`"
                if solution.status == "max_steps"
                else "Rounding stalled it: raise `ridge`"
            )
            warn(
                f"The {solver!r} solver, in stage {stage!r}, stopped after {solution.steps} steps at residual "
                f"{solution.residual:.2g}, above {tolerance:g}. {remedy} or `tolerance`, or try another `solver`.",
                ConvergenceWarning,
            )
        return cls(
            stage, solver, solution.status, solution.steps, solution.residual, solution.history
        )
