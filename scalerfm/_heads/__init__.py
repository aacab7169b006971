"""A head for each kind of target: how it is fitted, and what it predicts from a GP."""

from scalerfm._heads.base import Evidence, Head, Output, Predicted
from scalerfm._heads.classes.head import ClassHead
from scalerfm._heads.classes.prediction import ClassPrediction, SetRule
from scalerfm._heads.counts import (
    CountHead,
    CountPrediction,
    Dispersion,
    FirstRate,
    Folds,
    LogLinear,
    RateStack,
    Working,
)
from scalerfm._heads.gp import GPHead, groups_in
from scalerfm._heads.held_out import HeldOut
from scalerfm._heads.level_gp import LevelGP, LevelRows, sampled_shares
from scalerfm._heads.new_levels import NewLevels, among, unknown_levels
from scalerfm._heads.point import PointHead
from scalerfm._heads.regression.head import RegressionHead
from scalerfm._heads.regression.joint import Joint, check_joint
from scalerfm._heads.regression.prediction import Prediction
from scalerfm._heads.traits import text_hashes, traits_of

__all__ = [
    "ClassHead",
    "ClassPrediction",
    "CountHead",
    "CountPrediction",
    "Dispersion",
    "Evidence",
    "FirstRate",
    "Folds",
    "GPHead",
    "Head",
    "HeldOut",
    "Joint",
    "LevelGP",
    "LevelRows",
    "LogLinear",
    "NewLevels",
    "Output",
    "PointHead",
    "Predicted",
    "Prediction",
    "RateStack",
    "RegressionHead",
    "SetRule",
    "Working",
    "among",
    "check_joint",
    "groups_in",
    "sampled_shares",
    "text_hashes",
    "traits_of",
    "unknown_levels",
]
