"""Scoring predictive distributions against the truth, in one streaming pass."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from scalerfm._calibration.conformal import MOST_GROUPS
from scalerfm._data.batches import Batch
from scalerfm._data.values import labels
from scalerfm._model import Prediction
from scalerfm_solvers._simd import Array

CRPS_LEVELS = (np.arange(100) + 0.5) / 100
_ECE_LEVELS = np.arange(1, 26) / 26
_WIDTH_BINS = 5


@dataclass(frozen=True)
class Subset:
    """How the intervals fared on some of the rows."""

    rows: int
    coverage: float
    width: float
    interval_score: float
    rmse: float


@dataclass(frozen=True)
class Report:
    """Means over the rows, in the target's units. ``report["rmse"]`` is ``report.rmse``."""

    rows: int
    rmse: float
    nll: float  # of a normal with the predicted mean and std
    crps: float
    nominal_coverage: float
    coverage: float
    coverage_error: float  # coverage minus the nominal
    width: float
    interval_score: float  # the width, plus 2 / (1 - nominal) times any miss
    ece: float  # the mean squared coverage error of 25 quantiles
    extrapolating: float  # the share of the rows
    by_width: tuple[Subset, ...]  # about a fifth of the rows each, narrowest first
    by_group: dict[str | None, Subset]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __str__(self) -> str:
        lines = [f"{'rows':<18}{self.rows:,}"]
        lines += [
            f"{name.replace('_', ' '):<18}{value:.4g}" for name, value in vars(self).items() if isinstance(value, float)
        ]
        by_width = {f"{place + 1} of {len(self.by_width)}": subset for place, subset in enumerate(self.by_width)}
        by_group = {repr(label): subset for label, subset in self.by_group.items()}
        for title, subsets in ("by width", by_width), ("by group", by_group):
            if subsets:
                lines += ["", f"{title:<18}{'rows':>10}{'coverage':>10}{'width':>11}{'score':>11}{'rmse':>11}"]
            for name, s in subsets.items():
                lines.append(
                    f"{name:<18}{s.rows:>10,}{s.coverage:>10.3f}{s.width:>11.4g}{s.interval_score:>11.4g}{s.rmse:>11.4g}"
                )
        return "\n".join(lines)


def interval_score(y: Array, lower: Array, upper: Array, coverage: float) -> Array:
    return np.asarray(upper - lower + 2 / (1 - coverage) * np.maximum(np.maximum(lower - y, y - upper), 0))


def crps(y: Array, quantiles: Array) -> Array:
    """Twice the mean pinball loss of the quantiles at `CRPS_LEVELS`."""
    error = y[:, None] - quantiles
    return np.asarray(2 * np.maximum(CRPS_LEVELS * error, (CRPS_LEVELS - 1) * error).mean(1))


def gaussian_nll(y: Array, mean: Array, std: Array) -> Array:
    return np.asarray(np.log(std * math.sqrt(2 * math.pi)) + ((y - mean) / std) ** 2 / 2)


def evaluate(blocks: Iterable[tuple[Batch, Prediction]], coverage: float) -> Report:
    sums, below = np.zeros(3), np.zeros(len(_ECE_LEVELS))
    widths: defaultdict[Any, Array] = defaultdict(lambda: np.zeros(5))  # in bins 1% wide
    groups: defaultdict[Any, Array] = defaultdict(lambda: np.zeros(5))
    for batch, prediction in blocks:
        y, (lower, upper) = batch.y, prediction.quantiles(np.array([1 - coverage, 1 + coverage]) / 2).T
        nll = gaussian_nll(y, prediction.mean, prediction.std)
        sums += nll.sum(), crps(y, prediction.quantiles(CRPS_LEVELS)).sum(), prediction.extrapolating.sum()
        below += (y[:, None] <= prediction.quantiles(_ECE_LEVELS)).sum(0)
        inside, score = (lower <= y) & (y <= upper), interval_score(y, lower, upper, coverage)
        terms = [np.ones(len(y)), inside, upper - lower, score, (y - prediction.mean) ** 2]
        bins, index = np.unique(np.floor(100 * np.log(upper - lower + 1e-300)), return_inverse=True)
        _add(widths, bins.tolist(), index, terms)
        if batch.by is not None:
            _add(groups, *labels(batch.by, "by"), terms)
            if len(groups) > MOST_GROUPS:
                raise ValueError(f"`by` has more than {MOST_GROUPS:,} groups. Use a coarser column.")

    ordered = np.array([widths[key] for key in sorted(widths)])
    whole = _subset(ordered.sum(0))
    fifth = (ordered[:, 0].cumsum() - ordered[:, 0] / 2) * _WIDTH_BINS // whole.rows
    mean_nll, mean_crps, extrapolating = (sums / whole.rows).tolist()
    return Report(
        rows=whole.rows,
        rmse=whole.rmse,
        nll=mean_nll,
        crps=mean_crps,
        nominal_coverage=float(coverage),
        coverage=whole.coverage,
        coverage_error=whole.coverage - coverage,
        width=whole.width,
        interval_score=whole.interval_score,
        ece=float(((below / whole.rows - _ECE_LEVELS) ** 2).mean()),
        extrapolating=extrapolating,
        by_width=tuple(_subset(ordered[fifth == each].sum(0)) for each in np.unique(fifth)),
        by_group={label: _subset(groups[label]) for label in sorted(groups, key=str)},
    )


def _add(totals: defaultdict[Any, Array], keys: list[Any], index: Array, terms: list[Array]) -> None:
    for key, row in zip(keys, np.stack([np.bincount(index, term, len(keys)) for term in terms], 1), strict=True):
        totals[key] += row


def _subset(sums: Array) -> Subset:
    coverage, width, score, squared = (sums[1:] / sums[0]).tolist()
    return Subset(int(sums[0]), coverage, width, score, math.sqrt(squared))
