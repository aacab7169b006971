"""The pipeline, with its plan, its costs and its checkpoints, and updates of a fitted model."""

from scalerfm._fit.checkpoint import saved_seed
from scalerfm._fit.costs import Estimate, estimate
from scalerfm._fit.options import CheckpointOptions, FitOptions, SpreadOptions
from scalerfm._fit.pipeline import fit_model, fit_point_model
from scalerfm._fit.plan import Plan
from scalerfm._fit.updating import update_model

__all__ = [
    "CheckpointOptions",
    "Estimate",
    "FitOptions",
    "Plan",
    "SpreadOptions",
    "estimate",
    "fit_model",
    "fit_point_model",
    "saved_seed",
    "update_model",
]
