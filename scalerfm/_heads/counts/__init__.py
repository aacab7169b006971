"""Counts and amounts over an exposure: a log rate, and a distribution with a mass at zero."""

from scalerfm._heads.counts.dispersion import Dispersion
from scalerfm._heads.counts.first import FirstRate, Folds
from scalerfm._heads.counts.head import CountHead
from scalerfm._heads.counts.linear import LogLinear
from scalerfm._heads.counts.prediction import CountPrediction
from scalerfm._heads.counts.stack import RateStack
from scalerfm._heads.counts.working import Working

__all__ = [
    "CountHead",
    "CountPrediction",
    "Dispersion",
    "FirstRate",
    "Folds",
    "LogLinear",
    "RateStack",
    "Working",
]
