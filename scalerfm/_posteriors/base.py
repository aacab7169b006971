"""What the posteriors have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from scalerfm._metric import Embedding, Solve
from scalerfm._posteriors.options import PosteriorOptions
from scalerfm._runtime import Context
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._machine import moved
from scalerfm_solvers._neighbours import Neighbours, OneOutput
from scalerfm_solvers._shards import Rows, Shards

if TYPE_CHECKING:
    from scalerfm._posteriors.draws import Rule


@dataclass(frozen=True)
class ByRow:
    """A record whose fields each have an entry for every row."""

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        names = [field.name for field in fields(cls)]
        return cls(*(torch.cat([getattr(part, name) for part in parts]) for name in names))


@dataclass(frozen=True)
class Moments(ByRow):
    """The prediction for n rows, in standardised units and float64."""

    mean: Tensor
    variance: Tensor  # of the function
    noise: Tensor  # the variance that a new observation adds
    novelty: Tensor  # from 0 on a training row to 1 far from all of them
    error_features: Tensor  # (n, c) what else the posterior knows of its error's size and skew

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return super().__getitem__(moved(rows, self.mean.device))

    @property
    def total(self) -> Tensor:
        return self.variance + self.noise

    def scaled(self, factor: Tensor) -> Self:
        """With both variances multiplied."""
        return replace(self, variance=factor * self.variance, noise=factor * self.noise)

    def weighed(self, weight: Tensor) -> Self:
        """For rows whose weights state their noise."""
        return replace(self, noise=self.noise / weight)

    @classmethod
    def of_gp(cls, mean: Tensor, novelty: Tensor, hyperparameters: Hyperparameters) -> Self:
        """From a stationary GP's mean, and its variance at unit output scale."""
        scale = hyperparameters.scale
        novelty = novelty.clamp(0, 1)
        noise = torch.full_like(mean, scale * hyperparameters.ridge)
        return cls(mean, scale * novelty, noise, novelty, mean.new_empty(len(mean), 0))


class Support(NamedTuple):
    """What a local GP needs, to stand in for a posterior's variance."""

    embedding: Embedding
    neighbours: Neighbours | OneOutput  # the points that the variance depends on
    ridge: float


class ExactGP(NamedTuple):
    """All that defines a textbook GP."""

    embedding: Embedding
    hyperparameters: Hyperparameters
    rows: Rows  # embedded

    def raised(self, by: float) -> "ExactGP":
        """With a constant added to its prior mean and to every target."""
        hyperparameters = replace(self.hyperparameters, mean=self.hyperparameters.mean + by)
        return ExactGP(self.embedding, hyperparameters, replace(self.rows, y=self.rows.y + by))


class Searched:
    """Whatever answers queries. This is what sharing them between threads needs to know."""

    holds_rows: ClassVar[bool] = True

    def without_rows(self) -> Self:
        """One that does not hold rows, without what it kept of them for the length of the fit."""
        return self

    @property
    def solves_for_queries(self) -> bool:
        """Whether `predict` runs a solver, which keeps every thread busy by itself."""
        return False

    def locality(self, rows: Rows) -> Tensor | None:
        """A key for each row, if rows with close keys are quicker to predict together."""
        return None


class Posterior(Searched, ABC):
    """A GP conditioned on rows. Queries lie on the products' first device, and so do the answers.

    A new posterior writes the abstract methods. The others have defaults that are always right.
    """

    name: ClassVar[str]  # as the parameter `posterior` has it

    @abstractmethod
    def predict(self, products: Products, rows: Rows) -> Moments:
        """For as many new rows as `over_queries` gives at a time."""

    @abstractmethod
    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        """For rows that it holds, each as if it did not and, where it can, from the past alone."""

    @abstractmethod
    def covariance(self, products: Products, rows: Rows) -> Tensor:
        """(n, n) of the function. Up to varying noise, its diagonal is the variance of `predict`."""

    @abstractmethod
    def extend(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        """Conditioned on more rows as well, with the same hyperparameters."""

    @abstractmethod
    def refit(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        """Conditioned on other rows, with the same hyperparameters."""

    @property
    @abstractmethod
    def rule(self) -> "Rule[Any]":
        """For draws that have that covariance."""

    @property
    @abstractmethod
    def solves(self) -> tuple[Solve, ...]: ...

    @property
    @abstractmethod
    def support(self) -> Support: ...

    @property
    @abstractmethod
    def rank(self) -> int:
        """The points on which `covariance` projects each row, which sets its memory."""

    @property
    def index_file(self) -> Path | None:
        """A file that must last as long as the posterior."""
        return None

    @property
    def has_trees(self) -> bool:
        """Whether trees showed promise. Their mean is then the last of the error features."""
        return False

    @property
    def prior_mean_variance(self) -> float:
        """Over the rows, if a mean was fitted to them before the GP was."""
        return 0.0

    def function_share(self, moments: Moments, variance: Tensor) -> Tensor:
        """The function's share of a ``variance`` that a noise model has put in the total's place."""
        return moments.variance / moments.total

    def mean(self, products: Products, rows: Rows) -> Tensor:
        """That of `predict`, without the cost of a variance."""
        return self.for_means().predict(products, rows).mean

    def for_means(self) -> Self:
        """With the same means, and variances that may be rougher and cheaper."""
        return self

    def rolling(self, shards: Shards[Rows], context: Context) -> Self | None:
        """Over these rows, if `leave_one_out` can then predict each of them from its past alone."""
        return None

    def thinner(self) -> list[Self]:
        """Conditioned on ever fewer of its rows, if that is cheap, so that the others lie in gaps."""
        return []

    def settle(self, kernel: str, options: PosteriorOptions) -> PosteriorOptions:
        """With those of this fit's choices that a short table's folds take over."""
        return options

    def jackknifed(
        self, shards: Shards[Rows], options: PosteriorOptions, context: Context
    ) -> "Posterior":
        """For predicting these very rows: where it can, each from the others as well as from its own."""
        return self

    def as_exact_gp(self) -> ExactGP | None:
        return None


def novelty_threshold_of(novelty: Tensor) -> float:
    """The novelty that 99% of held-out rows stay within."""
    rank = len(novelty) - len(novelty) // 100
    return max(float(novelty.kthvalue(rank).values), 1e-12)


def remoteness(novelty: Tensor, threshold: float) -> Tensor:
    """From 0 where the novelty is within its threshold, to 1 far from all rows."""
    return (novelty - threshold).clamp_min(0) / max(1 - threshold, 1e-12)


def trust(novelty: Tensor, threshold: float) -> Tensor:
    """The weight of whatever was learned from held-out rows: 1 among the data, and 0 far beyond."""
    beyond = (novelty - threshold).clamp_min(0)
    # This matters where rows are so sparse that the threshold is itself near 1.
    room_left = (1 - beyond / max(1 - threshold, 1e-12)).clamp_min(0)
    return room_left / (1 + beyond / threshold).square()
