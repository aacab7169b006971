"""The log rate, from the first estimate and the GP's: η = level + a · first + b · GP."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

import numpy as np
from scipy.optimize import minimize
from torch import Tensor

from scalerfm._heads.counts.amounts import Amounts
from scalerfm._heads.counts.dispersion import Dispersion
from scalerfm._trees import rate_loss
from scalerfm_solvers._machine import Array

A = TypeVar("A", Array, Tensor)

_LEAST_OF_GP = 0.05  # added rows reach the mean through the GP alone
# Of the prior on a + b about 1, and on a - b about 0. It decides only where there are few events.
_SUM_SD = 0.2
_DIFFERENCE_SD = 0.7


class Opinions(NamedTuple):
    """Of n rows."""

    first: Array  # log rates
    gp: Array
    doubt: Array  # the GP's variance of its own
    novelty: Array


@dataclass(frozen=True)
class RateStack:
    level: float
    of_first: float
    of_gp: float

    @classmethod
    def fit(
        cls, amounts: Amounts, opinions: Opinions, dispersion: Dispersion, scatter: float
    ) -> Self:
        """By the deviance of rows that neither has seen. The level then gives them their total.

        Out of fold, the first rate is one member's, which departs from the members' average by a
        variance of ``scatter``. New rows get the average, so what that adds to the deviance is taken off.
        """
        y, usual, weight = amounts
        power = dispersion.power
        noise = dispersion.scale + dispersion.excess * np.average(usual, weights=weight)
        events = weight * usual / noise
        terms = np.c_[np.ones(len(y)), opinions.first, opinions.gp]
        prior = np.array(
            [[1, 0, 0], [0, 1 / _SUM_SD, 1 / _SUM_SD], [0, 1 / _DIFFERENCE_SD, -1 / _DIFFERENCE_SD]]
        )
        spared = scatter * float(events @ np.exp((2 - power) * opinions.first))
        start = np.array([0.0, 0.5, 0.5])

        def loss(slopes: Array) -> tuple[float, Array]:
            log_rate = (terms @ slopes).clip(-100, 100)
            surprise = prior @ (slopes - start)
            value = events @ rate_loss(y / usual, log_rate, power) + surprise @ surprise / 2
            by_row = events * (np.exp(log_rate) - y / usual) * np.exp((1 - power) * log_rate)
            of_scatter = spared * slopes * [0, 1, 0]
            return value - of_scatter @ slopes / 2, by_row @ terms + surprise @ prior - of_scatter

        bounds = [(-5, 5), (0, 1.5), (_LEAST_OF_GP, 1.5)]
        fitted = minimize(
            loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-13}
        )
        stack = cls(*fitted.x.tolist())
        return stack.raised(amounts.imbalance(stack(opinions.first, opinions.gp)))

    def __call__(self, first: A, gp: A) -> A:
        return self.level + self.of_first * first + self.of_gp * gp

    def raised(self, by: float) -> Self:
        return replace(self, level=self.level + by)


def fit_stack_and_dispersion(
    amounts: Amounts, opinions: Opinions, about_first: Dispersion, scatter: float = 0.0
) -> tuple[RateStack, Dispersion]:
    stack = RateStack.fit(amounts, opinions, about_first, scatter)
    log_rate = stack(opinions.first, opinions.gp)
    counted = amounts._replace(weight=amounts.weight / amounts.weight.mean())
    return stack, Dispersion.fit(counted, log_rate, opinions.doubt, about_first.power == 1)
