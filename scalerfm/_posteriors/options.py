"""What the user says of the posterior."""

from dataclasses import dataclass

from scalerfm._metric import RefinementOptions, SolverOptions
from scalerfm._trees import TreeOptions


@dataclass(frozen=True)
class PosteriorOptions:
    name: str
    kernel: str | None  # None is chosen on held-out rows
    variance: str  # of an iterative exact posterior: "solve", "bound" or "auto"
    n_neighbours: int
    max_global_rows: int | None
    memory_limit: float | None  # as stated, so that the model does not depend on what is free
    solver: SolverOptions
    refinement: RefinementOptions
    neighbours_follow_kernel: bool = False  # whether the user left their number open
    trees: TreeOptions | None = None
