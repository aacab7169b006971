"""What parameters are learned by: the AGOP, the marginal likelihood, warps, and the optimiser."""

from scalerfm_solvers._learning.adam import Adam, Schedule
from scalerfm_solvers._learning.agop import agop
from scalerfm_solvers._learning.likelihood import (
    RIDGES,
    Hyperparameters,
    fit_likelihood,
    rms_distance,
)
from scalerfm_solvers._learning.offsets_cpu import embedded_offsets
from scalerfm_solvers._learning.piecewise import piecewise_linear

__all__ = [
    "RIDGES",
    "Adam",
    "Hyperparameters",
    "Schedule",
    "agop",
    "embedded_offsets",
    "fit_likelihood",
    "piecewise_linear",
    "rms_distance",
]
