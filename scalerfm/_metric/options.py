"""What the user says of the linear solves, the AGOP rounds and refinement."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scalerfm_solvers._machine import Array


@dataclass(frozen=True)
class SolverOptions:
    name: str
    preconditioner: str
    n_centres: int
    tolerance: float
    max_steps: int


@dataclass(frozen=True)
class MetricOptions:
    kernel: str | None  # None is chosen on held-out rows
    effort: str
    form: str  # what may be learned of M: "full", "diagonal", or nothing ("fixed")
    matrix: Array | None  # the first M, where None is the identity
    n_rounds: int
    select_round: bool
    lengthscale: float | None  # None follows the data, as does the next
    ridge: float | None
    metric_ridge: float
    centre_gradients: bool
    max_rows: int | None
    solver: SolverOptions
    stops_early: bool = False  # once a round lowers the tuning rows' error by less than this share:
    least_gain: float = 0.01
    least_judges: int = 250  # fewer tuning rows would stop by chance, and their rounds are cheap


@dataclass(frozen=True)
class RefinementOptions:
    form: str  # as for M. With "fixed", only the lengthscale and the ridge are trained
    n_neighbours: int
    max_rows: int | None
    effort: str
    finds_entities: bool = False  # for a GP that can give them a term
    leans_smooth: bool = False  # for a GP of one kernel: see `choose_kernel`
    settled_kernel: str | None = None  # which another fit has chosen, so that no other is tried


@dataclass(frozen=True)
class ScaleOptions:
    """How the local GP's kernel and prior mean are trained."""

    free_smoothness: bool = True  # False gives every term the kernel that the user named
    free_shape: bool = True  # False keeps every term isotropic, in a metric that the user fixed
    steps: int = 60  # of Adam, and half as many again once the terms are chosen
    batch: int = 192  # rows among their nearest. A third as many more lie in gaps
    neighbours: int = 32  # of each, at an eighth of the cost of a prediction's 64
    # Adam's rates. Over all the steps, a variance can move by about e^10 and a coefficient by 1.
    scale_rate: float = 0.15
    variance_rate: float = 0.25
    coefficient_rate: float = 0.04
    tuning_rows: int = 8_192  # plenty for a few numbers
    gap_rows: int = 768  # for each nested sample
    # Weights in the loss, beside the near rows' log density, which has 1.
    gap_share: float = 0.25  # most queries lie among the data
    prior_share: float = 0.03  # enough to keep the prior's variance near the target's
    squares_weight: float = 2.0  # of the squared error. Without it, the RMSE of prices rose by 3%
    judges: int = 2_048  # rows of each kind, that choose the terms
    least_gain: float = 0.003  # in log density a row, for which a term is worth its time
    least_mean_gain: float = 0.005  # of the squared error, likewise for a part of the mean
    least_neighbours_gain: float = 0.004  # and for the farther half of the neighbours,
    least_function_gain: float = 0.02  # plus this share of the part that is not noise,
    neighbour_judges: int = 4_096  # which it takes this many rows to see
    entity_rows: int = 250_000  # whose keys are kept
    most_new_entities: float = 0.005  # of the rows. With more, the spread learns from those rows
    least_repeats: int = 10  # among the rows, to tell a nugget from the noise
    nugget_shares: tuple[float, ...] = (0.1, 0.3, 0.6, 0.9, 0.99)  # of the noise, that are tried
    # The nested samples. The largest bounds their memory, and the smallest spans the whole table.
    most_sample_rows: int = 16_384
    least_sample_rows: int = 64
    thinning: int = 8  # at least, from one to the next

    def at_effort(self, effort: str) -> "ScaleOptions":
        """Smaller batches when it is "fast". Larger ones when it is "best", which gives up less for time."""
        if effort == "fast":
            return replace(self, batch=self.batch // 2, judges=self.judges // 4)
        if effort == "best":
            return replace(self, batch=4 * self.batch, least_function_gain=0.0)
        return self

    def sample_sizes(self, n_rows: int) -> list[int]:
        """Of up to three nested samples."""
        largest = min(n_rows // self.thinning, self.most_sample_rows)
        sizes = [largest // self.thinning**level for level in range(3)]
        return [size for size in sizes if size >= self.least_sample_rows]


def check_matrix(given: Any) -> None:
    matrix = np.asarray(given, np.float64)
    square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1]
    if not (square and np.isfinite(matrix).all() and matrix.any()):
        raise ValueError(
            f"feature_matrix must be square, finite and not zero. Got an array of shape {matrix.shape}."
        )
    slack = 1e-6 * np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > slack or np.linalg.eigvalsh(matrix)[0] < -slack:
        raise ValueError(
            "feature_matrix must be symmetric and positive semi-definite, as a fitted feature_matrix_ is."
        )
