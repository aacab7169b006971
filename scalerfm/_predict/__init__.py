"""The fitted model, and what is asked of it: predictions, joint laws, reports and output files."""

from scalerfm._predict.class_report import ClassReport, ClassTotals
from scalerfm._predict.classes import ClassModel, ClassPrediction, SetRule, warn_of_rare_classes
from scalerfm._predict.columns import (
    by_output,
    class_columns,
    class_table,
    effects_table,
    named_slopes,
    prediction_columns,
    prediction_table,
)
from scalerfm._predict.comparables import comparables_table
from scalerfm._predict.coverage import RunningCoverage
from scalerfm._predict.dependence import Dependence
from scalerfm._predict.destination import check_output, checked_output
from scalerfm._predict.doubts import Doubts, Overlap
from scalerfm._predict.explanation import Explanation
from scalerfm._predict.joint import Joint, check_joint
from scalerfm._predict.kinds import AnyModel, Sketched
from scalerfm._predict.model import Model, PointModel
from scalerfm._predict.observing import adapted
from scalerfm._predict.output import write_tables
from scalerfm._predict.prediction import Prediction
from scalerfm._predict.query import Query
from scalerfm._predict.report import Backtest, OutputsReport, Report
from scalerfm._predict.schema import SAMPLED_ROWS, Schema
from scalerfm._predict.scoring import Totals, evaluate
from scalerfm._predict.several import (
    SeveralOutputs,
    SeveralPoints,
    SeveralPredictions,
    bonferroni,
    with_joint_scores,
)
from scalerfm._predict.several_scoring import OutputTotals, evaluate_outputs
from scalerfm._predict.shapley import Walks
from scalerfm._predict.slopes import default_step, numeric_columns, slope_table
from scalerfm._predict.summands import with_groups_and_times
from scalerfm._predict.sums import totals_table

__all__ = [
    "SAMPLED_ROWS",
    "AnyModel",
    "Backtest",
    "ClassModel",
    "ClassPrediction",
    "ClassReport",
    "ClassTotals",
    "Dependence",
    "Doubts",
    "Explanation",
    "Joint",
    "Model",
    "OutputTotals",
    "OutputsReport",
    "Overlap",
    "PointModel",
    "Prediction",
    "Query",
    "Report",
    "RunningCoverage",
    "Schema",
    "SetRule",
    "SeveralOutputs",
    "SeveralPoints",
    "SeveralPredictions",
    "Sketched",
    "Totals",
    "Walks",
    "adapted",
    "bonferroni",
    "by_output",
    "check_joint",
    "check_output",
    "checked_output",
    "class_columns",
    "class_table",
    "comparables_table",
    "default_step",
    "effects_table",
    "evaluate",
    "evaluate_outputs",
    "named_slopes",
    "numeric_columns",
    "prediction_columns",
    "prediction_table",
    "slope_table",
    "totals_table",
    "warn_of_rare_classes",
    "with_groups_and_times",
    "with_joint_scores",
    "write_tables",
]
