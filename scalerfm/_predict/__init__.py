"""The fitted model, and what is asked of it: predictions, joint laws, reports and output files."""

from scalerfm._predict.destination import check_output
from scalerfm._predict.doubts import Doubts, Overlap
from scalerfm._predict.joint import Joint, check_joint
from scalerfm._predict.model import Model, PointModel
from scalerfm._predict.output import prediction_columns, prediction_table, write_tables
from scalerfm._predict.prediction import Prediction
from scalerfm._predict.query import Query
from scalerfm._predict.report import Report
from scalerfm._predict.schema import Schema
from scalerfm._predict.scoring import Totals, evaluate

__all__ = [
    "Doubts",
    "Joint",
    "Model",
    "Overlap",
    "PointModel",
    "Prediction",
    "Query",
    "Report",
    "Schema",
    "Totals",
    "check_joint",
    "check_output",
    "evaluate",
    "prediction_columns",
    "prediction_table",
    "write_tables",
]
