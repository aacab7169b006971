"""How widely amounts vary about their means, by maximum likelihood.

A row with log rate η and mean μ, whose log rate the GP doubts by a variance v, has a variance of

    μ² (scale · exp((power - 2) η) / usual  +  excess  +  caution · v).

For counts the power is 1, so that this is scale · μ + (excess + caution · v) μ².
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy.optimize import minimize
from torch import Tensor

from scalerfm._heads.counts.amounts import Amounts
from scalerfm._heads.counts.laws import Law, NegativeBinomial, PoissonGamma
from scalerfm_solvers._machine import Array

A = TypeVar("A", Array, Tensor)

_POWERS = 1.02, 1.98  # at either end, the law is another
_LOG_EXCESS = -12.0, 4.0
_LOG_CAUTION = -4.0, 0.0  # a GP that shares the mean with trees overstates its error
_CAUTION_SD = 0.4  # of the prior on its log, since noise is easily taken for doubt


@dataclass(frozen=True)
class Dispersion:
    power: float
    scale: float
    excess: float
    caution: float = 1.0

    @classmethod
    def fit(
        cls, amounts: Amounts, log_rate: Array, doubt: Array, whole_numbers: bool
    ) -> "Dispersion":
        """From rows that the log rates have not seen. Weak priors settle what a few rows cannot.

        Args:
            amounts: A weight of 1 counts as one row against those priors.
            log_rate: (n,) η.
            doubt: (n,) v.
            whole_numbers: Whether the law is the negative binomial. Tweedie's also learns its power.
        """
        y, usual, weight = amounts
        typical = 1.0 if whole_numbers else _typical_amount(amounts, log_rate)

        def at(parameters: Array) -> Dispersion:
            power, *logs = parameters.tolist()
            scale, excess, caution = np.exp(logs).tolist()
            return cls(power, typical * scale, excess, caution)

        def loss(parameters: Array) -> float:
            power, _, log_excess, log_caution = parameters
            penalty = (
                4 * (power - 1.5) ** 2 + np.exp(log_excess) + (log_caution / _CAUTION_SD) ** 2 / 2
            )
            law = at(parameters).law(usual, log_rate, doubt)
            return float(penalty - weight @ law.log_density(y))

        start = [1.0, 0.1, -2.0, 0.0] if whole_numbers else [1.5, 0.0, -2.0, 0.0]
        own = [(1, 1), (0, 25)] if whole_numbers else [_POWERS, (-20, 10)]
        bounds = [*own, _LOG_EXCESS, _LOG_CAUTION]
        settings = {"ftol": 1e-8, "gtol": 0.05, "eps": 1e-5}
        return at(minimize(loss, start, method="L-BFGS-B", bounds=bounds, options=settings).x)

    def law(self, usual: Array, log_rate: Array, doubt: Array) -> Law:
        own = self.own_variance(usual.clip(min=1e-100), np.exp(log_rate))
        moments = usual * np.exp(log_rate), own, self.excess + self.caution * doubt
        return NegativeBinomial(*moments) if self.power == 1 else PoissonGamma(*moments, self.power)

    def own_variance(self, usual: A, rate: A) -> A:
        """Over μ², at a rate of exp(η)."""
        return self.scale * rate ** (self.power - 2) / usual


def _typical_amount(amounts: Amounts, log_rate: Array) -> float:
    """The scale at a power of 1.5, by moments."""
    y, usual, weight = amounts
    squares = weight @ (y - usual * np.exp(log_rate)) ** 2
    return float(squares / amounts.total(1.5 * log_rate)) or float(usual.mean())
