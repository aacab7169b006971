"""What parameters are learned by: the AGOP, the marginal likelihood, warps, and the optimiser."""

from scalerfm_solvers._learning.adam import Adam, Schedule
from scalerfm_solvers._learning.agop import agop
from scalerfm_solvers._learning.left_out import left_out_errors
from scalerfm_solvers._learning.likelihood import (
    RIDGES,
    Hyperparameters,
    LengthAndRidge,
    Profiled,
    fit_known_noise,
    fit_likelihood,
    profiled,
    rms_distance,
)
from scalerfm_solvers._learning.offsets_cpu import embedded_offsets
from scalerfm_solvers._learning.piecewise import piecewise_linear
from scalerfm_solvers._learning.relevance import RelevancePrior, fit_relevance

__all__ = [
    "RIDGES",
    "Adam",
    "Hyperparameters",
    "LengthAndRidge",
    "Profiled",
    "RelevancePrior",
    "Schedule",
    "agop",
    "embedded_offsets",
    "fit_known_noise",
    "fit_likelihood",
    "fit_relevance",
    "left_out_errors",
    "piecewise_linear",
    "profiled",
    "rms_distance",
]
