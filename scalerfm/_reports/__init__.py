"""Scoring a model on rows with outcomes, and the reports that come of it."""

from scalerfm._reports.class_report import ClassReport, ClassTotals
from scalerfm._reports.report import Backtest, OutputsReport, Report
from scalerfm._reports.scoring import Totals, evaluate
from scalerfm._reports.several_scoring import OutputTotals, evaluate_outputs

__all__ = [
    "Backtest",
    "ClassReport",
    "ClassTotals",
    "OutputTotals",
    "OutputsReport",
    "Report",
    "Totals",
    "evaluate",
    "evaluate_outputs",
]
