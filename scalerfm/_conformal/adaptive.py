"""A calibration that follows a stream of outcomes.

Several histograms of the scores forget at different rates. Their quantiles are averaged, with more
weight on those whose pinball loss was lately the least (in the spirit of Gibbs and Candès, 2024). So
the memory is long while nothing changes, and short after a break.

Adaptive conformal inference (Gibbs and Candès, 2021) then repays what was missed. An interval that
has missed D rows too many aims at a miss rate of α - D / H, and not α. That rate is kept within
fixed multiples of α, so every quantile is a score that was seen, and finite. The price is their
guarantee of long-run coverage, which needs infinite intervals.

The rows of one call arrive together, share its say by their weights, and have no order. Time and
memory do not grow with the stream.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtri, softmax

from scalerfm._conformal.conformal import Calibration, Scored, Scores, ranks_to_keep
from scalerfm_solvers._machine import Array

# The bins are even in asinh(score), once the first scores have been centred and scaled.
# They are 0.5% wide, and reach a million times as far as those scores.
_EDGES = np.linspace(-15, 15, 6_001)
_HALF_LIVES = np.r_[32 * 4.0 ** np.arange(8), np.inf]  # in rows
_MISS_RATES = np.array([0.01, 0.05, 0.1, 0.2, 0.5])  # of the intervals that keep a debt
_TAILS = np.r_[_MISS_RATES / 2, 1 - _MISS_RATES / 2]
_RANKS_KEPT = 2_000  # arbitrary

# All arbitrary. A span is so many rows or so many calls, whichever is longer.
_LOSS_SPAN = 300, 8
_REPAYMENT_SPAN = 1_000, 20  # H
_MOST_DEBT = 0.2  # of H. More is forgiven, or one bad spell would widen intervals for ever
_FACTORS = 0.2, 1.5  # the least and the greatest multiple of α
_SELECTIVITY = 60  # a loss that is greater by a sixtieth divides a weight by e


@dataclass(frozen=True)
class Outcomes:
    """Weighted sums over some rows, which add up to those of more rows."""

    rows: int
    counts: Array  # in each bin
    squares: float  # Σ z²
    misses: Array  # of each interval that keeps a debt

    def __add__(self, other: "Outcomes") -> "Outcomes":
        return Outcomes(
            self.rows + other.rows,
            self.counts + other.counts,
            self.squares + other.squares,
            self.misses + other.misses,
        )


@dataclass(frozen=True)
class Adaptation:
    pooled: Scores  # as it was before the stream
    groups: tuple[Scores, ...]  # likewise
    centre: float  # of those first scores
    unit: float
    rows: int  # of the stream
    shares: Array  # (histograms, bins)
    squares: Array  # (histograms,) the mean z²
    losses: Array  # (histograms,)
    debts: Array  # for each interval, D / H
    two_sided: bool  # as intervals are. A set misses only by too high a score

    @classmethod
    def of(cls, start: Calibration, two_sided: bool = True) -> Self:
        pooled = start.pooled
        centre, unit = 0.0, 1.0  # the scores of sets are log odds, which have a scale of their own
        if two_sided:
            low, centre, high = pooled.at(np.array([0.05, 0.5, 0.95]))
            unit = (high - low) / 3
        shares = _counts((pooled.values - centre) / unit, np.diff(pooled.ranks, prepend=0))
        each = np.ones(len(_HALF_LIVES))
        return cls(
            pooled=pooled,
            groups=start.groups,
            centre=float(centre),
            unit=float(unit),
            rows=0,
            shares=np.outer(each, shares / pooled.count),
            squares=each * pooled.std_scale**2,
            losses=0 * each,
            debts=np.zeros(len(_MISS_RATES)),
            two_sided=two_sided,
        )

    def outcomes(self, scored: Scored, calibration: Calibration, place: Array) -> Outcomes:
        """Of rows that were predicted with this calibration, in these groups of it."""
        missed = calibration.missed(scored.score, place, _MISS_RATES, self.two_sided)
        weight = np.broadcast_to(scored.weight, scored.score.shape)
        counts = _counts((scored.score - self.centre) / self.unit, weight)
        return Outcomes(len(weight), counts, float(weight @ scored.z**2), weight @ missed)

    def after(self, outcomes: Outcomes) -> Self:
        n = outcomes.rows
        weight = outcomes.counts.sum()
        shares = outcomes.counts / weight
        tails = _TAILS if self.two_sided else 1 - _MISS_RATES
        loss = _pinball(self._quantiles(tails), tails, shares)
        debts = self.debts + n * (outcomes.misses / weight - _MISS_RATES) / _span(
            _REPAYMENT_SPAN, n
        )
        # No histogram gives the new rows less than their share of all the rows.
        even_share = n / (self.pooled.count + self.rows + n)
        new = np.maximum(1 - 0.5 ** (n / _HALF_LIVES), even_share)
        return replace(
            self,
            rows=self.rows + n,
            shares=self.shares + new[:, None] * (shares - self.shares),
            squares=self.squares + new * (outcomes.squares / weight - self.squares),
            losses=self.losses + n / _span(_LOSS_SPAN, n) * (loss - self.losses),
            debts=debts.clip((1 - _FACTORS[1]) * _MISS_RATES, _MOST_DEBT),
        )

    def applied_to(self, calibration: Calibration) -> Calibration:
        """Each group's scores move as those of all the rows did, so groups keep their differences."""
        first = self.pooled
        count = first.count + self.rows
        ranks = ranks_to_keep(count, _RANKS_KEPT)
        std_scale = float(np.sqrt(self._weights @ self.squares))
        moved = self._scores(first.ranks / (first.count + 1)) if self.groups else first.values

        def follow(group: Scores) -> Scores:
            values = np.interp(group.values, first.values, moved)
            return replace(
                group, values=values, std_scale=group.std_scale * std_scale / first.std_scale
            )

        pooled = Scores(count, ranks, self._scores(ranks / (count + 1)), std_scale)
        return replace(calibration, pooled=pooled, groups=tuple(map(follow, self.groups)))

    def _scores(self, levels: Array) -> Array:
        """For increasing levels."""
        factors = (1 - self.debts / _MISS_RATES).clip(*_FACTORS)
        in_lower_tail = (levels < 0.5) & self.two_sided
        tail = np.where(in_lower_tail, levels, 1 - levels)
        miss_rate = 2 * tail if self.two_sided else tail
        tail = tail * np.interp(miss_rate, [*_MISS_RATES, 1], [*factors, 1])
        aimed = np.sort(np.where(in_lower_tail, tail, 1 - tail))
        quantiles = self._weights @ self._quantiles(aimed)
        return np.asarray(self.centre + self.unit * np.sinh(quantiles))

    def _quantiles(self, levels: Array) -> Array:
        """(histograms, levels). Each is the outer edge of its bin, so that ties stay inside."""
        bins = np.stack([each.searchsorted(levels * each[-1]) for each in self.shares.cumsum(1)])
        is_upper = (levels >= 0.5) | (not self.two_sided)
        return np.asarray(_EDGES[bins + is_upper])

    @property
    def _weights(self) -> Array:
        return np.asarray(softmax(-_SELECTIVITY * self.losses / (self.losses.min() + 1e-300)))


def _span(span: tuple[int, int], call_rows: int) -> int:
    rows, calls = span
    return max(rows, calls * call_rows)


def _counts(scores: Array, weights: Array) -> Array:
    bins = _EDGES[1:-1].searchsorted(np.arcsinh(scores), "right")
    return np.bincount(bins, weights, len(_EDGES) - 1)


def _pinball(quantiles: Array, levels: Array, shares: Array) -> Array:
    """(histograms,) over the levels, each divided by a normal's loss so that all count alike."""
    filled = np.flatnonzero(shares)
    errors = _EDGES[filled] - quantiles[..., None]
    losses = (errors * (levels[:, None] - (errors < 0))) @ shares[filled]
    return np.asarray(losses @ np.exp(ndtri(levels) ** 2 / 2))
