"""Boosted trees, which learn the steps and the rules that a smooth kernel cannot."""

from scalerfm._trees.boosting import (
    Examples,
    Stopping,
    boost_quantile,
    features_of,
    side_by_side,
    threads_to_lend,
)
from scalerfm._trees.classes import ClassTrees
from scalerfm._trees.counts import Boosted, RateTreeOptions, boost_rates, rate_loss
from scalerfm._trees.folded import FoldedTrees
from scalerfm._trees.forest import Forest
from scalerfm._trees.library import check_lightgbm
from scalerfm._trees.mean import TreeMean
from scalerfm._trees.options import TreeOptions
from scalerfm._trees.samples import folds_of, most_tree_rows
from scalerfm._trees.training import TreesIfPromising, training_trees

__all__ = [
    "Boosted",
    "ClassTrees",
    "Examples",
    "FoldedTrees",
    "Forest",
    "RateTreeOptions",
    "Stopping",
    "TreeMean",
    "TreeOptions",
    "TreesIfPromising",
    "boost_quantile",
    "boost_rates",
    "check_lightgbm",
    "features_of",
    "folds_of",
    "most_tree_rows",
    "rate_loss",
    "side_by_side",
    "threads_to_lend",
    "training_trees",
]
