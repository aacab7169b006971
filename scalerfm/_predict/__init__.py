"""The fitted model, and what is asked of it: predictions, joint laws, reports and output files."""

from scalerfm._predict.comparables import comparables_table
from scalerfm._predict.coverage import RunningCoverage
from scalerfm._predict.dependence import Dependence
from scalerfm._predict.destination import check_output, checked_output
from scalerfm._predict.doubts import Doubts, Overlap
from scalerfm._predict.explanation import Explanation
from scalerfm._predict.joint import Joint, check_joint
from scalerfm._predict.model import Model, PointModel
from scalerfm._predict.observing import adapted
from scalerfm._predict.output import (
    effects_table,
    named_slopes,
    prediction_columns,
    prediction_table,
    write_tables,
)
from scalerfm._predict.prediction import Prediction
from scalerfm._predict.query import Query
from scalerfm._predict.report import Backtest, Report
from scalerfm._predict.schema import SAMPLED_ROWS, Schema
from scalerfm._predict.scoring import Totals, evaluate
from scalerfm._predict.shapley import Walks
from scalerfm._predict.slopes import default_step, numeric_columns, slope_table
from scalerfm._predict.summands import with_groups_and_times
from scalerfm._predict.sums import totals_table

__all__ = [
    "SAMPLED_ROWS",
    "Backtest",
    "Dependence",
    "Doubts",
    "Explanation",
    "Joint",
    "Model",
    "Overlap",
    "PointModel",
    "Prediction",
    "Query",
    "Report",
    "RunningCoverage",
    "Schema",
    "Totals",
    "Walks",
    "adapted",
    "check_joint",
    "check_output",
    "checked_output",
    "comparables_table",
    "default_step",
    "effects_table",
    "evaluate",
    "named_slopes",
    "numeric_columns",
    "prediction_columns",
    "prediction_table",
    "slope_table",
    "totals_table",
    "with_groups_and_times",
    "write_tables",
]
