"""The fitted model, and one pass of it over a table."""

from scalerfm._models.doubts import Doubts, Overlap
from scalerfm._models.model import Model
from scalerfm._models.query import Predictions, Query
from scalerfm._models.sampling import Sampler, draw_options, predict_with_errors
from scalerfm._models.several import SeveralPredictions, bonferroni, has_joint_scores

__all__ = [
    "Doubts",
    "Model",
    "Overlap",
    "Predictions",
    "Query",
    "Sampler",
    "SeveralPredictions",
    "bonferroni",
    "draw_options",
    "has_joint_scores",
    "predict_with_errors",
]
