"""Scoring predictive distributions against the truth, in one streaming pass."""

import functools
import html
import math
import operator
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from scalerfm._calibration import MOST_GROUPS
from scalerfm._predict.model import Prediction
from scalerfm._tables import Batch, labels
from scalerfm_solvers._machine import Array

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


@dataclass(frozen=True, repr=False)
class Report:
    """Means over the rows, in the target's units. ``report["rmse"]`` is ``report.rmse``."""

    __module__ = "scalerfm"  # which is what a pickle names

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

    def __repr__(self) -> str:
        summary, *others = self._tables()
        first = max(18, *(len(row[0]) + 1 for table in others for row in table))
        blocks = ["\n".join(f"{name:<18}{value}" for name, value in summary)]
        blocks += [
            "\n".join(f"{name:<{first}}" + "".join(f"{cell:>11}" for cell in cells) for name, *cells in table)
            for table in others
        ]
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        def row(cells: list[str], heads: int) -> str:
            tags = ["th"] * heads + ["td"] * len(cells)
            return (
                "<tr>"
                + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for tag, cell in zip(tags, cells, strict=False))
                + "</tr>"
            )

        tables = [
            [row(cells, len(cells) if number and not place else 1) for place, cells in enumerate(table)]
            for number, table in enumerate(self._tables())
        ]
        # The classes keep a notebook from setting a label with two $ signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            + "".join(f"<table>{''.join(rows)}</table>" for rows in tables)
            + "</div>"
        )

    def _tables(self) -> list[list[list[str]]]:
        """The summary, and then tables with a header. Labels are quoted, which escapes control characters."""
        scores = [
            [name.replace("_", " "), f"{value:.4g}"] for name, value in vars(self).items() if isinstance(value, float)
        ]
        by_width = {f"{place + 1} of {len(self.by_width)}": subset for place, subset in enumerate(self.by_width)}
        by_group = {repr(label): subset for label, subset in self.by_group.items()}
        tables = [[["rows", f"{self.rows:,}"], *scores]]
        for title, subsets in ("by width", by_width), ("by group", by_group):
            rows = [
                [
                    name,
                    f"{s.rows:,}",
                    f"{s.coverage:.3f}",
                    *(f"{each:.4g}" for each in (s.width, s.interval_score, s.rmse)),
                ]
                for name, s in subsets.items()
            ]
            tables += [[[title, "rows", "coverage", "width", "score", "rmse"], *rows]] * bool(rows)
        return tables


def interval_score(y: Array, lower: Array, upper: Array, coverage: float) -> Array:
    return np.asarray(upper - lower + 2 / (1 - coverage) * np.maximum(np.maximum(lower - y, y - upper), 0))


def pinball(y: Array, quantiles: Array, levels: Array) -> Array:
    """Twice its mean over `CRPS_LEVELS` is the CRPS."""
    error = y[:, None] - quantiles
    return np.asarray(np.maximum(levels * error, (levels - 1) * error))


def gaussian_nll(y: Array, mean: Array, std: Array) -> Array:
    return np.asarray(np.log(std * math.sqrt(2 * math.pi)) + ((y - mean) / std) ** 2 / 2)


@dataclass(frozen=True)
class Totals:
    """Sums over some rows, which add up to those of more rows."""

    scores: Array  # of the NLL, the CRPS and the extrapolating rows
    below: Array  # the rows under each quantile of the ECE
    widths: dict[Any, Array]  # the terms of a `Subset`, in bins 1% wide
    groups: dict[Any, Array]

    @classmethod
    def of(cls, batch: Batch, prediction: Prediction, coverage: float) -> "Totals":
        y, (lower, upper) = batch.y, prediction.quantiles(np.array([1 - coverage, 1 + coverage]) / 2).T
        scores = np.array([gaussian_nll(y, prediction.mean, prediction.std).sum(), 0, prediction.extrapolating.sum()])
        for levels in np.array_split(CRPS_LEVELS, 5):  # all at once, they would be most of a prediction's memory
            scores[1] += pinball(y, prediction.quantiles(levels), levels).sum() * 2 / len(CRPS_LEVELS)
        below = (y[:, None] <= prediction.quantiles(_ECE_LEVELS)).sum(0)
        inside, score = (lower <= y) & (y <= upper), interval_score(y, lower, upper, coverage)
        terms = [np.ones(len(y)), inside, upper - lower, score, (y - prediction.mean) ** 2]
        bins, index = np.unique(np.floor(100 * np.log(upper - lower + 1e-300)), return_inverse=True)
        groups = {} if batch.by is None else _by_key(*labels(batch.by, "by"), terms)
        _check_groups(groups)
        return cls(scores, below, _by_key(bins.tolist(), index, terms), groups)

    def __add__(self, other: "Totals") -> "Totals":
        widths, groups = _merged(self.widths, other.widths), _merged(self.groups, other.groups)
        _check_groups(groups)
        return Totals(self.scores + other.scores, self.below + other.below, widths, groups)


def evaluate(blocks: Iterable[Totals], coverage: float) -> Report:
    totals = functools.reduce(operator.add, blocks)
    widths, groups, below = totals.widths, totals.groups, totals.below
    ordered = np.array([widths[key] for key in sorted(widths)])
    whole = _subset(ordered.sum(0))
    fifth = (ordered[:, 0].cumsum() - ordered[:, 0] / 2) * _WIDTH_BINS // whole.rows
    mean_nll, mean_crps, extrapolating = (totals.scores / whole.rows).tolist()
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


def _by_key(keys: list[Any], index: Array, terms: list[Array]) -> dict[Any, Array]:
    return dict(zip(keys, np.stack([np.bincount(index, term, len(keys)) for term in terms], 1), strict=True))


def _merged(a: dict[Any, Array], b: dict[Any, Array]) -> dict[Any, Array]:
    return a | {key: a.get(key, 0) + sums for key, sums in b.items()}


def _check_groups(groups: dict[Any, Array]) -> None:
    if len(groups) > MOST_GROUPS:
        raise ValueError(f"`by` has more than {MOST_GROUPS:,} groups. Use a coarser column.")


def _subset(sums: Array) -> Subset:
    coverage, width, score, squared = (sums[1:] / sums[0]).tolist()
    return Subset(int(sums[0]), coverage, width, score, math.sqrt(squared))
