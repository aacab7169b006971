"""Scoring predictive distributions against the truth, in one streaming pass.

Each block of rows becomes `Totals`, which add up, and their sum becomes a `Report`.
A row counts as often as its weight says.
The scoring rules are proper (Gneiting and Raftery, 2007), and lower is better. A row costs 127
quantiles, and memory does not grow with the rows.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scalerfm._conformal import MOST_GROUPS
from scalerfm._heads import CountPrediction, Prediction
from scalerfm._reports.report import Report, Subset
from scalerfm._tables import Batch, labels
from scalerfm_solvers._machine import Array

CRPS_LEVELS = (np.arange(100) + 0.5) / 100  # the midpoint rule, at an arbitrary resolution
_CRPS_PARTS = 5  # arbitrary. All the levels at once would be most of a prediction's memory
_ECE_LEVELS = np.arange(1, 26) / 26  # evenly spaced. That there are 25 is arbitrary
_WIDTH_SUBSETS = 5  # arbitrary
_BINS_PER_LOG_WIDTH = 100  # arbitrary. Bins 1% wide stand in for sorting the rows by width

# By key, the sums behind a `Subset`: rows, weight, and then weighted coverage, width, interval score
# and squared error.
SubsetSums = dict[Any, Array]


def interval_score(y: Array, lower: Array, upper: Array, coverage: float) -> Array:
    """(n,) the width, plus 2 / (1 - coverage) times the distance by which y is missed."""
    miss = np.maximum(np.maximum(lower - y, y - upper), 0)
    return np.asarray(upper - lower + 2 / (1 - coverage) * miss)


def pinball(y: Array, quantiles: Array, levels: Array) -> Array:
    """(n, levels) max(δ e, (δ - 1) e), e = y - q_δ. Twice its mean on `CRPS_LEVELS` is the CRPS."""
    error = y[:, None] - quantiles
    return np.asarray(np.maximum(levels * error, (levels - 1) * error))


@dataclass(frozen=True)
class Totals:
    """Sums over some rows, which add up to those of more rows."""

    nll: float
    crps: float
    extrapolating: float
    below: Array  # the weight at or under each quantile of the ECE
    by_width: SubsetSums
    by_group: SubsetSums
    power: float | None  # of the deviance, if the targets are counts
    of_counts: Array  # the deviance, the means and the targets

    def __post_init__(self) -> None:
        check_groups(self.by_group)

    @classmethod
    def of(
        cls, batch: Batch, prediction: Prediction | CountPrediction, coverage: float
    ) -> "Totals":
        y, weight = batch.y, batch.weight
        deviance = prediction.deviance(batch)  # which refuses a target that cannot occur
        lower, upper = prediction.quantiles(np.array([1 - coverage, 1 + coverage]) / 2).T
        width = upper - lower
        covered = (lower <= y) & (y <= upper)
        score = interval_score(y, lower, upper, coverage)
        terms = weighted_terms(weight, covered, width, score, (y - prediction.mean) ** 2)

        width_bin = np.floor(_BINS_PER_LOG_WIDTH * np.log(width + 1e-300))  # a width may be zero
        bins, index = np.unique(width_bin, return_inverse=True)
        return cls(
            nll=float(weight @ prediction.nll(y)),
            crps=float(weight @ _crps(y, prediction)),
            extrapolating=float(weight @ prediction.extrapolating),
            below=weight @ prediction.are_below(batch, _ECE_LEVELS),
            by_width=sums_by_key(bins.tolist(), index, terms),
            by_group={} if batch.by is None else sums_by_key(*labels(batch.by, "by"), terms),
            power=prediction.power,
            of_counts=np.array([deviance, prediction.mean, y]) @ weight,
        )

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            nll=self.nll + other.nll,
            crps=self.crps + other.crps,
            extrapolating=self.extrapolating + other.extrapolating,
            below=self.below + other.below,
            by_width=added(self.by_width, other.by_width),
            by_group=added(self.by_group, other.by_group),
            power=self.power,
            of_counts=self.of_counts + other.of_counts,
        )

    def report(self, coverage: float) -> Report:
        bins = np.array([self.by_width[key] for key in sorted(self.by_width)])
        whole = _subset(bins.sum(0))
        weight = float(bins[:, 1].sum())
        groups = sorted(self.by_group, key=str)
        report = Report(
            rows=whole.rows,
            rmse=whole.rmse,
            nll=self.nll / weight,
            crps=self.crps / weight,
            nominal_coverage=float(coverage),
            coverage=whole.coverage,
            coverage_error=whole.coverage - coverage,
            width=whole.width,
            interval_score=whole.interval_score,
            ece=float(((self.below / weight - _ECE_LEVELS) ** 2).mean()),
            extrapolating=self.extrapolating / weight,
            by_width=_subsets_by_width(bins),
            by_group={label: _subset(self.by_group[label]) for label in groups},
        )
        if self.power is None:
            return report
        deviance, predicted, observed = self.of_counts.tolist()
        return replace(
            report,
            deviance=deviance / weight,
            power=self.power,
            predicted_total=predicted,
            observed_total=observed,
        )


def _crps(y: Array, prediction: Prediction | CountPrediction) -> Array:
    total = np.zeros(len(y))
    for levels in np.array_split(CRPS_LEVELS, _CRPS_PARTS):
        total += pinball(y, prediction.quantiles(levels), levels).sum(1) * 2 / len(CRPS_LEVELS)
    return total


def check_groups(sums: SubsetSums) -> None:
    if len(sums) > MOST_GROUPS:
        raise ValueError(f"`by` has more than {MOST_GROUPS:,} groups. Use a coarser column.")


def weighted_terms(weight: Array, *values: Array) -> list[Array]:
    """Terms whose sums are the rows, their weight, and the weighted sum of each of the values."""
    return [np.ones(len(weight)), weight, *(weight * each for each in values)]


def sums_by_key(keys: list[Any], index: Array, terms: list[Array]) -> SubsetSums:
    """``index`` has each row's place among the keys."""
    sums = np.stack([np.bincount(index, term, len(keys)) for term in terms], 1)
    return dict(zip(keys, sums, strict=True))


def added(a: SubsetSums, b: SubsetSums) -> SubsetSums:
    return a | {key: a.get(key, 0) + sums for key, sums in b.items()}


def _subsets_by_width(bins: Array) -> tuple[Subset, ...]:
    """Equal shares of the weight, as nearly as whole bins allow: a bin goes with its middle."""
    weights = bins[:, 1]
    share = (weights.cumsum() - weights / 2) * _WIDTH_SUBSETS // weights.sum()
    return tuple(_subset(bins[share == each].sum(0)) for each in np.unique(share))


def _subset(sums: Array) -> Subset:
    rows, weight = sums[:2]
    coverage, width, score, squared_error = (sums[2:] / weight).tolist()
    return Subset(int(rows), coverage, width, score, math.sqrt(squared_error))
