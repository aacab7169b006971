"""What the user says of the posterior."""

from dataclasses import dataclass

from scalerfm._metric import RefinementOptions, SolverOptions


@dataclass(frozen=True)
class PosteriorOptions:
    name: str
    variance: str  # of an iterative exact posterior: "solve", "bound" or "auto"
    n_neighbours: int
    max_global_rows: int | None
    memory_limit: float | None  # as stated, so that the model does not depend on what is free
    solver: SolverOptions
    refinement: RefinementOptions
