"""The first estimate of the log rate: a log-linear model, and trees on what it leaves.

A line saves the trees many steps where it is near the truth, and costs them as many where it is not.
So they are grown with it and without it, and at two sizes, and the deviance out of fold chooses.

There is a member for each fold. A training row's value comes from the one that did not see it, and a
new row's from their average. A row's fold follows from its position, its group or its time, so
nothing is stored for each row.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding import CountTarget
from scalerfm._heads.counts.amounts import Amounts
from scalerfm._heads.counts.dispersion import Dispersion
from scalerfm._heads.counts.linear import LogLinear
from scalerfm._heads.counts.options import CountOptions
from scalerfm._trees import (
    Boosted,
    Examples,
    Forest,
    RateTreeOptions,
    boost_rates,
    features_of,
    rate_loss,
)
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows

_LEAST_EVENTS = 10  # rows that have any, outside each fold, for there to be trees
_DISPERSION_ROWS = 20_000
_FURTHEST = 30.0  # a log rate, from the table's


@dataclass(frozen=True)
class Folds:
    count: int
    window: float | None  # with a time axis, folds are interleaved windows this long
    grouped: bool
    seed: int

    def __call__(self, rows: Rows) -> Tensor:
        if self.window:
            return (rows.time / self.window).floor().remainder(self.count).long()
        keyed = replace(rows, position=rows.group) if self.grouped else rows
        return (keyed.draws(self.seed) * self.count).long()


@dataclass(frozen=True)
class FirstRate:
    folds: Folds
    lines: tuple[LogLinear, ...]  # one for each fold, or none
    forests: tuple[Forest, ...]  # likewise
    level: float  # with which the rows, each out of its fold, expect the total that they have

    @classmethod
    def fit(
        cls,
        rows: Rows,
        counts: CountTarget,
        folds: Folds,
        options: CountOptions,
        with_trees: bool,
    ) -> tuple[Self, Dispersion]:
        """From a sample on the host, in random order. With the dispersion about it."""
        amounts = Amounts.of(rows, counts)
        fold = folds(rows).numpy()
        x = features_of(rows).numpy()

        def dispersion_about(log_rate: Array) -> Dispersion:
            few, own = amounts.thinned(_DISPERSION_ROWS)
            return Dispersion.fit(
                own, log_rate[few], np.zeros(len(few)), counts.likelihood == "poisson"
            )

        def examples_under(dispersion: Dispersion) -> Examples:
            """The deviance's own weights, in units of events."""
            y, usual, weight = amounts
            noise = dispersion.scale + dispersion.excess * np.average(usual, weights=weight)
            return Examples(x, y / usual, weight * usual / noise)

        dispersion = dispersion_about(np.zeros(len(rows)))
        examples = examples_under(dispersion)
        others = [
            fold != each if (fold != each).any() else fold == each for each in range(folds.count)
        ]
        lines = [
            LogLinear.fit(
                examples.at(own), rows.x.shape[1], dispersion.power, options.trees.least_rows
            )
            for own in others
        ]
        starts = [line(rows.x).numpy().clip(-_FURTHEST, _FURTHEST) for line in lines]
        log_rate = np.choose(fold, starts)
        dispersion = dispersion_about(log_rate)

        forests: list[Forest] = []
        events = min(int((amounts.y[own] > 0).sum()) for own in others)
        if with_trees and len(np.unique(fold)) == folds.count and events >= _LEAST_EVENTS:
            examples = examples_under(dispersion)
            boosted, on_lines = _boosted(examples, folds, fold, starts, dispersion.power, options)
            forests, log_rate, _ = boosted
            lines = lines if on_lines else []
            dispersion = dispersion_about(log_rate)
        return cls(folds, tuple(lines), tuple(forests), amounts.imbalance(log_rate)), dispersion

    def __call__(self, rows: Rows) -> Tensor:
        """For new rows, on their own device."""
        return self.members(rows).mean(0)

    def members(self, rows: Rows) -> Tensor:
        """(folds, n)."""
        return torch.stack([self._member(each, rows) for each in range(self.folds.count)])

    def out_of_fold(self, rows: Rows) -> Tensor:
        fold = self.folds(rows)
        log_rate = torch.zeros_like(rows.y)
        for each in range(self.folds.count):
            if len(places := (fold == each).nonzero()[:, 0]):
                log_rate[places] = self._member(each, rows[places])
        return log_rate

    def _member(self, fold: int, rows: Rows) -> Tensor:
        log_rate = torch.full_like(rows.y, self.level)
        if self.lines:
            log_rate = log_rate + self.lines[fold](rows.x)
        if self.forests:
            log_rate = log_rate + self.forests[fold].at(features_of(rows))
        return log_rate.clamp(-_FURTHEST, _FURTHEST)


def _boosted(
    examples: Examples,
    folds: Folds,
    fold: Array,
    lines: list[Array],
    power: float,
    options: CountOptions,
) -> tuple[Boosted, bool]:
    """The best of a few kinds of trees, and whether they add to the lines.

    In time they do, for a trend to carry on. A long table tries only what is likely to pay.
    """

    def boost(on_lines: bool, trees: RateTreeOptions = options.trees) -> tuple[Boosted, bool]:
        starts = lines if on_lines else [np.zeros(len(fold))] * folds.count
        return boost_rates(examples, fold, power, trees, folds.seed, starts), on_lines

    def loss(log_rate: Array) -> float:
        return float(examples.weight @ rate_loss(examples.y, log_rate, power))

    def best_of(*tried: tuple[Boosted, bool]) -> tuple[Boosted, bool]:
        return min(tried, key=lambda each: each[0].loss)

    is_long = len(fold) > options.long_rows
    best = boost(on_lines=bool(folds.window))
    flat = loss(np.zeros(len(fold)))
    is_promising = flat - loss(np.choose(fold, lines)) > options.promising_line * (
        flat - best[0].loss
    )
    if not folds.window and (is_promising or not is_long):
        best = best_of(best, boost(on_lines=True))
    if is_long:
        return best
    return best_of(best, boost(best[1], replace(options.trees, leaves=options.trees.leaves / 2.5)))
