"""The pipeline, with its plan, its costs and its checkpoints, and updates of a fitted model."""

from scalerfm._fit.checkpoint import saved_seed
from scalerfm._fit.classes import fit_classes
from scalerfm._fit.costs import Estimate, estimate
from scalerfm._fit.options import CheckpointOptions, FitOptions, SpreadOptions
from scalerfm._fit.pipeline import fit_model, fit_point_model
from scalerfm._fit.plan import Plan
from scalerfm._fit.setup import Setup
from scalerfm._fit.several import fit_several, fit_several_points
from scalerfm._fit.splits import begin
from scalerfm._fit.updating import update_model

__all__ = [
    "CheckpointOptions",
    "Estimate",
    "FitOptions",
    "Plan",
    "Setup",
    "SpreadOptions",
    "begin",
    "estimate",
    "fit_classes",
    "fit_model",
    "fit_point_model",
    "fit_several",
    "fit_several_points",
    "saved_seed",
    "update_model",
]
