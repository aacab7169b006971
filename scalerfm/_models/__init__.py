"""The fitted model, and one pass of it over a table."""

from scalerfm._models.doubts import Doubts, Overlap
from scalerfm._models.model import Model
from scalerfm._models.query import Predictions, Query
from scalerfm._models.several import SeveralPredictions, bonferroni, has_joint_scores

__all__ = [
    "Doubts",
    "Model",
    "Overlap",
    "Predictions",
    "Query",
    "SeveralPredictions",
    "bonferroni",
    "has_joint_scores",
]
