"""Stage 1: the kernel's metric, from AGOP rounds and then from refinement."""

from scalerfm._metric.embedding import Embedding, Warps
from scalerfm._metric.refinement import Refined, refine
from scalerfm._metric.ridge import (
    DIRECT_ROWS,
    ON_CENTRES,
    KernelRidge,
    factorise,
    fit_ridge,
    residuals,
    ridge_solver,
    solve_in_full,
    solve_on_centres,
)
from scalerfm._metric.rounds import Metric, Round, final_hyperparameters, learn_metric
from scalerfm._metric.solves import Solve

__all__ = [
    "DIRECT_ROWS",
    "ON_CENTRES",
    "Embedding",
    "KernelRidge",
    "Metric",
    "Refined",
    "Round",
    "Solve",
    "Warps",
    "factorise",
    "final_hyperparameters",
    "fit_ridge",
    "learn_metric",
    "refine",
    "residuals",
    "ridge_solver",
    "solve_in_full",
    "solve_on_centres",
]
