"""Scoring several outputs in one streaming pass."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from scalerfm._models import SeveralPredictions
from scalerfm._reports.report import OutputsReport
from scalerfm._reports.scoring import Totals
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array


@dataclass(frozen=True)
class OutputTotals:
    """Sums over some rows, which add up to those of more rows."""

    names: tuple[str, ...]
    by_output: dict[int, Totals]  # of those that some row has
    counts: Array  # the rows, the weight of those with every output, and of those covered jointly

    @classmethod
    def of(
        cls, names: tuple[str, ...], batch: Batch, predictions: SeveralPredictions, coverage: float
    ) -> Self:
        known = ~np.isnan(batch.y)
        by_output = {
            place: Totals.of(batch.having(place), prediction.at(known[:, place]), coverage)
            for place, prediction in enumerate(predictions.outputs)
            if known[:, place].any()
        }
        tails = np.array([1 - coverage, 1 + coverage]) / 2
        lower, upper = np.moveaxis(predictions.joint_intervals(tails), 2, 0)
        covered = ((lower <= batch.y) & (batch.y <= upper)).all(1)
        counts = [len(batch), batch.weight @ known.all(1), batch.weight @ covered]
        return cls(names, by_output, np.array(counts))

    def __add__(self, other: "OutputTotals") -> "OutputTotals":
        both = {
            place: self.by_output[place] + other.by_output[place]
            for place in self.by_output.keys() & other.by_output
        }
        by_output = self.by_output | other.by_output | both
        return OutputTotals(self.names, by_output, self.counts + other.counts)

    def report(self, coverage: float) -> OutputsReport:
        rows, complete, covered = self.counts.tolist()
        by_output = sorted(self.by_output.items())
        reports = {self.names[place]: own.report(coverage) for place, own in by_output}
        joint_coverage = covered / complete if complete else math.nan
        return OutputsReport(int(rows), float(coverage), joint_coverage, reports)
