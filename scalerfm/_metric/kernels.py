"""Choosing the kernel by its errors on held-out rows.

The Laplace kernel suits most tables, and is the quickest and the best conditioned. So the smoother
ones are tried in turn for as long as each improves on the last, and must then win clearly. A rough
or noisy table pays for one trial.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from scalerfm._metric.class_errors import ClassErrors

ROUGHEST = "laplace"
_SMOOTHER = ("matern32", "matern52", "rbf")

# Arbitrary.
_LEAST_GAIN = 0.02  # in log density a row, which is about 2% of the error
_STANDARD_ERRORS = 2.0  # that a gain must exceed as well
_DEGREES_OF_FREEDOM = 6  # of the errors
_EM_STEPS = 8  # for their common scale

T = TypeVar("T")


class Errors(NamedTuple):
    """Of n rows, each predicted without itself."""

    squared: Tensor
    variance: Tensor  # as predicted, up to a common factor

    def losses(self, shares: Tensor | None = None) -> Tensor:
        """(n,) negative log densities under Student's t, at the best factor c on the variances.

        Under a normal law, the noisiest few rows would choose for all. With s = error² / variance,
        EM finds the factor by c ← mean((ν + 1) s / (ν + s / c)). The rows count in that mean by their
        ``shares``, or else alike.
        """
        nu = _DEGREES_OF_FREEDOM
        squared = self.squared / self.variance
        fixed = squared.detach() + 1e-12
        numerator = (nu + 1) * fixed
        nus = torch.full_like(fixed, nu)
        mean = Tensor.mean if shares is None else shares.dot
        factor = mean(fixed)
        for _ in range(_EM_STEPS):
            factor = mean(numerator / nus.addcdiv(fixed, factor))
        tails = (squared / (nu * factor)).log1p()
        return (factor.log() + self.variance.log().add(tails, alpha=nu + 1)) / 2


AnyErrors = Errors | ClassErrors


class Gain(NamedTuple):
    """Of one model over another, on the same rows."""

    mean: float  # in log density a row
    standard_error: float
    squared_error_ratio: float

    @classmethod
    def of(cls, errors: AnyErrors, over: AnyErrors) -> "Gain":
        gains = over.losses() - errors.losses()
        standard_error = gains.std(correction=0) / math.sqrt(len(gains))
        ratio = errors.squared.sum() / over.squared.sum()
        return cls(*torch.stack([gains.mean(), standard_error, ratio]).tolist())

    @property
    def is_positive(self) -> bool:
        """A smooth kernel may gain on most rows and overshoot at a jump, which the ratio shows."""
        return self.mean > 0 and self.squared_error_ratio < 1

    @property
    def is_clear(self) -> bool:
        significant = self.mean > max(_LEAST_GAIN, _STANDARD_ERRORS * self.standard_error)
        return significant and self.is_positive


@dataclass(frozen=True)
class Candidate(Generic[T]):
    kernel: str
    fitted: T
    errors: AnyErrors


def choose_kernel(
    roughest: Candidate[T],
    fit: Callable[[str, Candidate[T]], Candidate[T]],
    leans_smooth: bool = False,
) -> Candidate[T]:
    """``fit`` takes a kernel, and the candidate before it as a place to start.

    With ``leans_smooth``, any gain is enough for the first step. Under noise the Laplace kernel predicts
    a smooth function nearly as well as the next does, but overstates its std by a third or more.
    """
    best = roughest
    last = roughest
    for kernel in _SMOOTHER:
        candidate = fit(kernel, last)
        gain = Gain.of(candidate.errors, over=best.errors)
        if gain.is_clear or (leans_smooth and last is roughest and gain.is_positive):
            best = candidate
        if not gain.is_clear and not gain.mean > _LEAST_GAIN / 2:
            break
        last = candidate
    return best
