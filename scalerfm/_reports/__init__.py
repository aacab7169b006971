"""Scoring a model on rows with outcomes, and the reports that come of it."""

from scalerfm._reports.class_report import (
    ClassBacktest,
    ClassReport,
    ClassSubset,
    ClassTotals,
    ReliabilityBin,
)
from scalerfm._reports.report import Backtest, OutputsReport, Report, Subset
from scalerfm._reports.scoring import Totals
from scalerfm._reports.several_scoring import OutputTotals

__all__ = [
    "Backtest",
    "ClassBacktest",
    "ClassReport",
    "ClassSubset",
    "ClassTotals",
    "OutputTotals",
    "OutputsReport",
    "ReliabilityBin",
    "Report",
    "Subset",
    "Totals",
]
