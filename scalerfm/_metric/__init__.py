"""Stage 1: the kernel's metric, from AGOP rounds and then from refinement."""

from scalerfm._metric.class_errors import class_means, class_sums, log_floored
from scalerfm._metric.effort import EFFORTS
from scalerfm._metric.embedding import Embedding, Warps
from scalerfm._metric.entities import Entities
from scalerfm._metric.indicators import as_indicators, fit_indicators, learn_class_metric
from scalerfm._metric.options import (
    MetricOptions,
    RefinementOptions,
    ScaleOptions,
    SolverOptions,
    check_matrix,
)
from scalerfm._metric.parameters import Refined
from scalerfm._metric.prior import Prior, fit_prior, or_by_column, with_known_noise
from scalerfm._metric.refinement import refine
from scalerfm._metric.ridge import (
    DIRECT_ROWS,
    ON_CENTRES,
    KernelRidge,
    factorise,
    residuals,
    ridge_solver,
    solve_in_full,
    solve_on_centres,
    solve_with_gaps,
)
from scalerfm._metric.rounds import Metric, Round, fit_function, learn_metric
from scalerfm._metric.scales import (
    Cases,
    Conditioned,
    Lessons,
    LocalKernel,
    fit_scales,
    is_repeat,
    new_entity_variance,
)
from scalerfm._metric.solves import Solve

__all__ = [
    "DIRECT_ROWS",
    "EFFORTS",
    "ON_CENTRES",
    "Cases",
    "Conditioned",
    "Embedding",
    "Entities",
    "KernelRidge",
    "Lessons",
    "LocalKernel",
    "Metric",
    "MetricOptions",
    "Prior",
    "Refined",
    "RefinementOptions",
    "Round",
    "ScaleOptions",
    "Solve",
    "SolverOptions",
    "Warps",
    "as_indicators",
    "check_matrix",
    "class_means",
    "class_sums",
    "factorise",
    "fit_function",
    "fit_indicators",
    "fit_prior",
    "fit_scales",
    "is_repeat",
    "learn_class_metric",
    "learn_metric",
    "log_floored",
    "new_entity_variance",
    "or_by_column",
    "refine",
    "residuals",
    "ridge_solver",
    "solve_in_full",
    "solve_on_centres",
    "solve_with_gaps",
    "with_known_noise",
]
