"""What the user says of the linear solves, the AGOP rounds and refinement."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class RefinementOptions:
    form: str  # as for M. With "fixed", only the lengthscale and the ridge are trained
    n_neighbours: int
    max_rows: int | None
    effort: str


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
