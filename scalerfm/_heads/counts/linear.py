"""A log-linear model of the rate, from which the trees start.

    η = intercept + Σ_j slope_j t_j(x)

A term t is a coordinate, or its distance from a knot, at which the line may then bend. The
slopes minimise the deviance by Newton's method. Each has a normal prior whose variance is learned by
EM, and drawn towards that of the others (Tipping, 2001), so terms that explain nothing fade away.
With n rows and k terms, a step costs n k² + k³.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding import microaggregated
from scalerfm._trees import Examples, rate_loss
from scalerfm_solvers._machine import Array, Transient

_KNOTS = (-0.8, 0.0, 0.8)  # in standard deviations: about a column's quartiles
_MOST_TERMS = 300
_MOST_VALUES = 6_000_000  # rows times terms
_STEPS = 8
_EM_STEPS = 4  # for each of those
_FIRST_VARIANCE = 0.05  # of a slope
_REACH = 0.25  # of a coordinate's range: a line carries on this far past each end, as a trend would


@dataclass(frozen=True)
class LogLinear(Transient):
    columns: Tensor  # (k,) the coordinate of each term
    bent: Tensor  # (k,) whether the term is its distance from
    knots: Tensor  # (k,) this
    low: Tensor  # (k,) to which the coordinate is clipped
    high: Tensor
    slopes: Tensor
    intercept: float

    @classmethod
    def fit(cls, examples: Examples, width: int, power: float, least_rows: int) -> Self:
        """From rows in random order, as `boost_rates` takes them. Their first ``width`` features count."""
        x = torch.from_numpy(examples.x[: _MOST_VALUES // min(3 * width, _MOST_TERMS), :width])
        _, rate, weight = examples.at(slice(len(x)))
        model = cls._flat(x, least_rows)._most_telling(x, weight * (rate - 1), weight)
        terms = np.c_[np.ones(len(x)), model._terms(x).numpy()]
        slopes = _newton(terms, rate, weight, power)
        return replace(model, slopes=torch.from_numpy(slopes[1:]), intercept=float(slopes[0]))

    def __call__(self, x: Tensor) -> Tensor:
        own = self.on(x.device)
        return own._terms(x) @ own.slopes + self.intercept

    def _terms(self, x: Tensor) -> Tensor:
        x = x.index_select(1, self.columns).clamp_(self.low, self.high)
        return torch.where(self.bent, (x - self.knots).abs(), x).double()

    @classmethod
    def _flat(cls, x: Tensor, least_rows: int) -> Self:
        low, high = microaggregated(x, least_rows).aminmax(dim=0)
        knots = torch.tensor(_KNOTS)[:, None]
        can_bend = ((low < x) & (x < high)).any(0) & (low < knots) & (knots < high)
        knot, bending = can_bend.nonzero().unbind(1)
        columns = torch.cat([torch.arange(x.shape[1]), bending])
        reach = _REACH * (high - low)
        return cls(
            columns=columns,
            bent=torch.arange(len(columns)) >= x.shape[1],
            knots=torch.cat([torch.zeros_like(low), knots[knot, 0]]),
            low=(low - reach)[columns],
            high=(high + reach)[columns],
            slopes=torch.zeros(len(columns), dtype=torch.float64),
            intercept=0.0,
        )

    def _most_telling(self, x: Tensor, gradient: Array, weight: Array) -> Self:
        """Of too many terms, those that would each lower the deviance most by themselves."""
        if len(self.columns) <= _MOST_TERMS:
            return self

        def gain(term: int) -> float:
            values = x[:, self.columns[term]].double().numpy()
            values = np.abs(values - float(self.knots[term])) if self.bent[term] else values
            values = values - np.average(values, weights=weight)
            return float((gradient @ values) ** 2 / (weight @ values**2 + 1 / _FIRST_VARIANCE))

        kept = torch.tensor(list(map(gain, range(len(self.columns))))).topk(_MOST_TERMS).indices
        by_term = "columns", "bent", "knots", "low", "high", "slopes"
        return replace(self, **{name: getattr(self, name)[kept] for name in by_term})


def _newton(terms: Array, rate: Array, weight: Array, power: float) -> Array:
    """The slopes, of which the first is the intercept."""
    slopes = np.zeros(terms.shape[1])
    variances = np.r_[1.0, np.full(len(slopes) - 1, _FIRST_VARIANCE)]

    def loss(slopes: Array) -> float:
        log_rate = (terms @ slopes).clip(-100, 100)
        return float(weight @ rate_loss(rate, log_rate, power) + slopes**2 @ (0.5 / variances))

    for _ in range(_STEPS):
        mean = np.exp(terms @ slopes)
        precision = weight * mean ** (2 - power)
        scaled = terms * np.sqrt(precision)[:, None]
        information = scaled.T @ scaled
        pull = information @ slopes + (precision * (rate / mean - 1)) @ terms
        for _ in range(_EM_STEPS):
            covariance = np.linalg.inv(information + np.diag(1 / variances))
            proposed = covariance @ pull
            squares = (proposed**2 + covariance.diagonal())[1:]
            variances[1:] = 0.8 * squares + 0.2 * np.median(squares)
        step = np.linalg.solve(information + np.diag(1 / variances), pull) - slopes
        before = loss(slopes)
        tries = (slopes + step * 0.5**halvings for halvings in range(20))
        slopes = next((each for each in tries if loss(each) <= before), slopes)
    return slopes
