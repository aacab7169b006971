"""What the posteriors have in common."""

from dataclasses import dataclass, fields
from typing import Protocol, Self

import torch
from torch import Tensor

from scalerfm._metric import Embedding, Solve
from scalerfm._runtime import Settings
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._neighbours import Neighbours
from scalerfm_solvers._shards import Rows, Shards


@dataclass(frozen=True)
class ByRow:
    """A record whose fields each have an entry for every row."""

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@dataclass(frozen=True)
class Moments(ByRow):
    """The prediction for n rows, in standardised units and float64."""

    mean: Tensor
    variance: Tensor  # of the function
    noise: Tensor  # the variance that a new observation adds
    novelty: Tensor  # from 0 on a training row to 1 far from all of them
    error_features: Tensor  # (n, c) whatever else the posterior knows about the size and the skew of its error

    @property
    def total(self) -> Tensor:
        return self.variance + self.noise

    @classmethod
    def of_gp(cls, mean: Tensor, novelty: Tensor, hyperparameters: Hyperparameters) -> Self:
        """From a stationary GP's mean, and its variance at unit output scale."""
        novelty, noise = novelty.clamp(0, 1), torch.full_like(mean, hyperparameters.scale * hyperparameters.ridge)
        return cls(mean, hyperparameters.scale * novelty, noise, novelty, mean.new_empty(len(mean), 0))


class Posterior(Protocol):
    """Queries lie on the products' first device, and so do the answers."""

    def predict(self, products: Products, rows: Rows) -> Moments:
        """For as many new rows as `over_queries` gives at a time."""

    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        """For as many rows that the posterior holds, each as if it did not, and where it can, from the past alone."""

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        """Of the function at new rows. Up to varying noise, its diagonal is the variance that `predict` gives."""

    def extend(self, shards: Shards[Rows], settings: Settings) -> "Posterior":
        """Conditioned on more rows as well, with the same hyperparameters."""

    def refit(self, shards: Shards[Rows], settings: Settings) -> "Posterior":
        """Conditioned on other rows, with the same hyperparameters."""

    @property
    def solves(self) -> tuple[Solve, ...]: ...

    @property
    def support(self) -> tuple[Embedding, Neighbours, float]:
        """The points that the variance depends on, the map into their space, and the ridge."""


def novelty_threshold_of(novelty: Tensor) -> float:
    """The novelty that 99% of held-out rows stay within."""
    return max(float(novelty.kthvalue(len(novelty) - len(novelty) // 100).values), 1e-12)


def trust(novelty: Tensor, novelty_threshold: float) -> Tensor:
    """1 among the data, and falling to 0 beyond it: the weight of whatever was learned from held-out rows."""
    beyond = (novelty - novelty_threshold).clamp_min(0)
    # The second factor matters where rows are so sparse that the usual novelty is itself near 1.
    return (1 - beyond / max(1 - novelty_threshold, 1e-12)).clamp_min(0) / (1 + beyond / novelty_threshold).square()
