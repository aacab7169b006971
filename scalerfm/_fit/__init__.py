"""The driver of every fit, with its costs and its checkpoints, and updates of a fitted model."""

from scalerfm._fit.beginning import begin
from scalerfm._fit.checkpoint import saved_seed
from scalerfm._fit.compiling import compiling_aside
from scalerfm._fit.costs import Estimate, estimate
from scalerfm._fit.pipeline import fit_model
from scalerfm._fit.trials import TotalsOf
from scalerfm._fit.updating import update_model

__all__ = [
    "Estimate",
    "TotalsOf",
    "begin",
    "compiling_aside",
    "estimate",
    "fit_model",
    "saved_seed",
    "update_model",
]
