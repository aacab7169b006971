"""Scoring a model on rows with outcomes, and the reports that come of it."""

from scalerfm._reports.class_report import ClassBacktest, ClassReport, ClassTotals
from scalerfm._reports.report import Backtest, OutputsReport, Report
from scalerfm._reports.scoring import Totals
from scalerfm._reports.several_scoring import OutputTotals

__all__ = [
    "Backtest",
    "ClassBacktest",
    "ClassReport",
    "ClassTotals",
    "OutputTotals",
    "OutputsReport",
    "Report",
    "Totals",
]
