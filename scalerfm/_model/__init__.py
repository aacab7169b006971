"""The fitted models, and one pass of a model over a table."""

from scalerfm._model.background import representatives, stratified
from scalerfm._model.classes import ClassModel, ClassPrediction, SetRule, warn_of_rare_classes
from scalerfm._model.coverage import RunningCoverage
from scalerfm._model.doubts import Doubts, Overlap
from scalerfm._model.joint import Joint, check_joint
from scalerfm._model.kinds import AnyModel, Sketched
from scalerfm._model.level_gp import LevelGP, LevelRows, sampled_shares
from scalerfm._model.model import Model, PointModel
from scalerfm._model.new_levels import NewLevels, among, unknown_levels
from scalerfm._model.observing import adapted, followed, judge, recent_of
from scalerfm._model.prediction import Flags, Prediction
from scalerfm._model.query import Predictions, Query
from scalerfm._model.schema import Schema
from scalerfm._model.several import (
    SeveralOutputs,
    SeveralPoints,
    SeveralPredictions,
    bonferroni,
    with_joint_scores,
)
from scalerfm._model.traits import text_hashes, traits_of

__all__ = [
    "AnyModel",
    "ClassModel",
    "ClassPrediction",
    "Doubts",
    "Flags",
    "Joint",
    "LevelGP",
    "LevelRows",
    "Model",
    "NewLevels",
    "Overlap",
    "PointModel",
    "Prediction",
    "Predictions",
    "Query",
    "RunningCoverage",
    "Schema",
    "SetRule",
    "SeveralOutputs",
    "SeveralPoints",
    "SeveralPredictions",
    "Sketched",
    "adapted",
    "among",
    "bonferroni",
    "check_joint",
    "followed",
    "judge",
    "recent_of",
    "representatives",
    "sampled_shares",
    "stratified",
    "text_hashes",
    "traits_of",
    "unknown_levels",
    "warn_of_rare_classes",
    "with_joint_scores",
]
