"""What the user says of the posterior."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from scalerfm._encoding import LEAST_ROWS, Training
from scalerfm._metric import RefinementOptions, ScaleOptions, SolverOptions
from scalerfm._trees import TreeOptions
from scalerfm_solvers._learning import LengthAndRidge


@dataclass(frozen=True)
class CentroidOptions:
    """Of a posterior that holds no row."""

    least_rows: int = LEAST_ROWS  # in a cluster
    # Centroids are sparser than rows, which favours a smoother kernel than the local GP's.
    kernels: tuple[str, ...] = ("laplace", "matern32", "matern52")
    # In radii of the rows. Longer ones gain little among the data, and extrapolate as polynomials.
    lengthscales: tuple[float, ...] = (0.5, 1.5, 4.0)
    ridges: tuple[float, ...] = (10.0, 1.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-7)
    pilot_rows: int = (
        5_000  # which choose the kernel and the lengthscale in a fraction of a second,
    )
    pilot_centres: int = 300  # on this many centroids
    likelihood_rows: int = 1_000  # for the variance, as for the local GP's global model
    least_judges: int = 500  # fewer tuning rows choose only together with the folds
    directions: int = 8  # of the metric, along which the trees may split too
    most_coefficients: int = 100_000  # centroids times classes: 0.8 MB
    most_values: int = 4_000_000  # rows times classes, in the sample of indicators

    def trusts(self, training: Training) -> bool:
        """Whether the tuning rows alone choose. In time they do, since only they are of the future."""
        is_future = training.horizon is not None and training.can_tune
        return is_future or len(training.tuning) >= self.least_judges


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
    left_open: frozenset[str] = frozenset()  # parameters at "auto", which may follow the table
    trees: TreeOptions | None = None
    centroids: CentroidOptions | None = None  # in place of any row
    settled_likelihood: LengthAndRidge | None = None  # from another fit, in place of a search
    scales: ScaleOptions = field(default_factory=ScaleOptions)

    def refining(self, **changes: Any) -> Self:
        return replace(self, refinement=replace(self.refinement, **changes))
