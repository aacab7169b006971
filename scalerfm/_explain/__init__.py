"""Why a model predicts what it does: attributions, slopes and the rows behind a prediction."""

from scalerfm._explain.comparables import comparables_table
from scalerfm._explain.dependence import Dependence
from scalerfm._explain.explanation import Explanation
from scalerfm._explain.shapley import Walks
from scalerfm._explain.slopes import default_step, numeric_columns, slope_tables

__all__ = [
    "Dependence",
    "Explanation",
    "Walks",
    "comparables_table",
    "default_step",
    "numeric_columns",
    "slope_tables",
]
