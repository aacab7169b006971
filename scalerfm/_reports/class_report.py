"""Scoring a classifier in one streaming pass, and the report that comes of it."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Self

import numpy as np

from scalerfm._heads import ClassPrediction
from scalerfm._reports.report import Shown, Table
from scalerfm._reports.scoring import SubsetSums, added, check_groups, sums_by_key, weighted_terms
from scalerfm._tables import Batch, Classes, labels
from scalerfm_solvers._machine import Array

_RELIABILITY_BINS = 15  # as in Guo et al. (2017)
# Arbitrary. For the AUC, narrow bins of the log odds stand in for sorting the rows.
_MOST_LOG_ODDS = 20
_ODDS_BINS = 2_000


@dataclass(frozen=True)
class ClassSubset:
    """How the classifier fared on some of the rows."""

    rows: int
    coverage: float
    set_size: float
    accuracy: float
    log_loss: float


@dataclass(frozen=True)
class ReliabilityBin:
    rows: int
    predicted: float  # their mean probability
    observed: float  # the share of them in which it came true


@dataclass(frozen=True, repr=False)
class ClassReport(Shown):
    """Weighted means over the rows. ``report["log_loss"]`` is ``report.log_loss``.

    Attributes:
        rows: Those that had a label.
        log_loss: Minus the logarithm of the true class's probability.
        accuracy: Of the likeliest class.
        brier: The probabilities' squared error, summed over the classes or, of two, for one of them.
        calibration_error: The mean gap between predicted and observed in ``reliability``.
        auc: Of each class against the rest, averaged over those that the rows hold.
        nominal_coverage: That which was asked for.
        coverage: The share of the sets that hold the true class. NaN without a calibration.
        set_size: The classes in a set, likewise.
        extrapolating: The share of the rows that are unlike the training rows.
        reliability: Predicted against observed in bins, for the likeliest class or, of two, the second.
        by_class: The scores of each class.
        by_group: The scores of each group of ``by``.
    """

    __module__ = "scalerfm"  # which is what a pickle names

    rows: int
    log_loss: float
    accuracy: float
    brier: float
    calibration_error: float
    auc: float
    nominal_coverage: float
    coverage: float
    set_size: float
    extrapolating: float
    reliability: tuple[ReliabilityBin, ...]
    by_class: dict[str, ClassSubset]
    by_group: dict[str | None, ClassSubset]

    def of_calibration_rows(self, cross_fitted: bool) -> Self:
        """A short table's folds also choose the one temperature of its probabilities."""
        marked: tuple[str, ...] = "coverage", "set_size", "extrapolating"
        if cross_fitted:
            marked = "log_loss", "brier", "calibration_error", "reliability", *marked
        return replace(self, not_independent=marked)

    def _with_windows(self, windows: dict[str, "ClassReport"]) -> "ClassBacktest":
        by_window = {
            start: ClassSubset(*(each[field.name] for field in fields(ClassSubset)))
            for start, each in windows.items()
        }
        return ClassBacktest(**vars(self), by_window=by_window)

    def _breakdowns(self) -> list[Table]:
        # Quoting a label escapes its control characters.
        by_class = {repr(label): each for label, each in self.by_class.items()}
        by_group = {repr(label): each for label, each in self.by_group.items()}
        titled = {"by class": by_class, "by group": by_group}
        return [_subset_table(title, subsets) for title, subsets in titled.items() if subsets]


@dataclass(frozen=True, repr=False)
class ClassBacktest(ClassReport):
    """A `ClassReport` on all the windows together, and on each by the time or the row at which it starts."""

    __module__ = "scalerfm"  # which is what a pickle names

    by_window: dict[str, ClassSubset]

    def _breakdowns(self) -> list[Table]:
        return [*super()._breakdowns(), _subset_table("by window", self.by_window)]


@dataclass(frozen=True)
class ClassTotals:
    """Sums over some rows, which add up to those of more rows."""

    labels: tuple[str, ...]
    brier: float
    extrapolating: float
    odds: Array  # (classes, 2, bins) the weight of other classes, and then of that one
    by_probability: SubsetSums
    by_class: SubsetSums
    by_group: SubsetSums

    def __post_init__(self) -> None:
        check_groups(self.by_group)

    @classmethod
    def of(
        cls, classes: Classes, batch: Batch, prediction: ClassPrediction, sets: Array | None
    ) -> Self:
        p = prediction.mean
        n, n_classes = p.shape
        weight = batch.weight
        codes = batch.y.astype(np.int64)
        truth = codes[:, None] == np.arange(n_classes)
        correct = p.argmax(1) == codes
        covered, size = np.full((2, n), np.nan) if sets is None else (sets[truth], sets.sum(1))
        terms = weighted_terms(weight, covered, size, correct, -prediction.log_probabilities[truth])

        stated, came_true = (p[:, 1], truth[:, 1]) if n_classes == 2 else (p.max(1), correct)
        bins = (stated * _RELIABILITY_BINS).astype(np.int64).clip(max=_RELIABILITY_BINS - 1)
        odds = (_ODDS_BINS / 2 * (1 - prediction.log_odds_against / _MOST_LOG_ODDS)).clip(
            0, _ODDS_BINS - 1
        )
        cells = (2 * np.arange(n_classes) + truth) * _ODDS_BINS + odds.astype(np.int64)
        by_cell = np.bincount(cells.ravel(), weight.repeat(n_classes), 2 * n_classes * _ODDS_BINS)
        return cls(
            labels=classes.labels,
            brier=float(weight @ np.square(p - truth).sum(1) / (2 if n_classes == 2 else 1)),
            extrapolating=float(weight @ prediction.extrapolating),
            odds=by_cell.reshape(n_classes, 2, -1),
            by_probability=sums_by_key(
                list(range(_RELIABILITY_BINS)), bins, weighted_terms(weight, stated, came_true)
            ),
            by_class=sums_by_key(list(range(n_classes)), codes, terms),
            by_group={} if batch.by is None else sums_by_key(*labels(batch.by, "by"), terms),
        )

    def __add__(self, other: "ClassTotals") -> "ClassTotals":
        return ClassTotals(
            labels=self.labels,
            brier=self.brier + other.brier,
            extrapolating=self.extrapolating + other.extrapolating,
            odds=self.odds + other.odds,
            by_probability=added(self.by_probability, other.by_probability),
            by_class=added(self.by_class, other.by_class),
            by_group=added(self.by_group, other.by_group),
        )

    def report(self, coverage: float) -> ClassReport:
        whole = _subset(np.sum(list(self.by_class.values()), 0))
        weight = float(sum(sums[1] for sums in self.by_class.values()))
        bins = [sums.tolist() for sums in self.by_probability.values() if sums[0]]
        return ClassReport(
            rows=whole.rows,
            log_loss=whole.log_loss,
            accuracy=whole.accuracy,
            brier=self.brier / weight,
            calibration_error=sum(abs(stated - true) for *_, stated, true in bins) / weight,
            auc=_auc(self.odds),
            nominal_coverage=float(coverage),
            coverage=whole.coverage,
            set_size=whole.set_size,
            extrapolating=self.extrapolating / weight,
            reliability=tuple(
                ReliabilityBin(int(n), stated / own, true / own) for n, own, stated, true in bins
            ),
            by_class={
                self.labels[code]: _subset(sums) for code, sums in self.by_class.items() if sums[0]
            },
            by_group={
                label: _subset(self.by_group[label]) for label in sorted(self.by_group, key=str)
            },
        )


def _subset_table(title: str, subsets: dict[str, ClassSubset]) -> Table:
    table = [[title, "rows", "coverage", "set size", "accuracy", "log loss"]]
    for name, subset in subsets.items():
        rows, *scores = asdict(subset).values()
        table.append([name, f"{rows:,}", *(f"{each:.3f}" for each in scores)])
    return table


def _subset(sums: Array) -> ClassSubset:
    return ClassSubset(int(sums[0]), *(sums[2:] / sums[1]).tolist())


def _auc(odds: Array) -> float:
    """Two rows in one bin are a tie."""
    others, own = odds.transpose(1, 0, 2)
    pairs = own.sum(1) * others.sum(1)
    won = (own * (others.cumsum(1) - others / 2)).sum(1)
    return float((won[pairs > 0] / pairs[pairs > 0]).mean()) if pairs.any() else np.nan
