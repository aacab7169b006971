"""Scoring several outputs in one streaming pass."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple, Self

import numpy as np

from scalerfm._model import SeveralPredictions
from scalerfm._reports.report import OutputsReport
from scalerfm._reports.scoring import Totals, evaluate
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array


class OutputTotals(NamedTuple):
    by_output: dict[int, Totals]  # of those that some row has
    counts: Array  # the rows, the weight of those with every output, and of those covered jointly

    @classmethod
    def of(
        cls, batch: Batch, predictions: SeveralPredictions, coverage: float, tails: Array
    ) -> Self:
        known = ~np.isnan(batch.y)
        by_output = {
            place: Totals.of(batch.having(place), prediction.at(known[:, place]), coverage)
            for place, prediction in enumerate(predictions.outputs)
            if known[:, place].any()
        }
        lower, upper = np.moveaxis(predictions.joint_intervals(tails), 2, 0)
        covered = ((lower <= batch.y) & (batch.y <= upper)).all(1)
        counts = [len(batch), batch.weight @ known.all(1), batch.weight @ covered]
        return cls(by_output, np.array(counts))

    def plus(self, other: "OutputTotals") -> "OutputTotals":
        both = {
            place: self.by_output[place] + other.by_output[place]
            for place in self.by_output.keys() & other.by_output
        }
        return OutputTotals(self.by_output | other.by_output | both, self.counts + other.counts)


def evaluate_outputs(
    blocks: Iterable[OutputTotals], names: Sequence[str], coverage: float
) -> OutputsReport:
    totals = reduce(OutputTotals.plus, blocks)
    rows, complete, covered = totals.counts.tolist()
    reports = {
        names[place]: evaluate([own], coverage) for place, own in sorted(totals.by_output.items())
    }
    return OutputsReport(
        int(rows), float(coverage), covered / complete if complete else math.nan, reports
    )
