"""What the posteriors have in common."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Protocol, Self, TypeVar

import torch
from torch import Tensor

from scalerfm._embedding import Embedding
from scalerfm._settings import Settings
from scalerfm._solves import Solve
from scalerfm_solvers._devices import HOST
from scalerfm_solvers._likelihood import Hyperparameters
from scalerfm_solvers._neighbours import Neighbours
from scalerfm_solvers._products import Products
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import Shards
from scalerfm_solvers._threads import over_chunks

QUERY_ROWS = 4_096  # at a time, which bounds the memory of a prediction
_THREAD_ROWS, _TASK_ROWS = 1_024, 16_384

T = TypeVar("T")


@dataclass(frozen=True)
class Moments:
    """The prediction for n rows, in standardised units and float64."""

    mean: Tensor
    variance: Tensor  # of the function
    noise: Tensor  # the variance that a new observation adds
    novelty: Tensor  # from 0 on a training row to 1 far from all of them
    clues: Tensor  # (n, c) whatever else the posterior knows about the size and the skew of its error

    @property
    def total(self) -> Tensor:
        return self.variance + self.noise

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def of_gp(cls, mean: Tensor, novelty: Tensor, fitted: Hyperparameters) -> Self:
        """From a stationary GP's mean, and its variance at unit output scale."""
        novelty, noise = novelty.clamp(0, 1), torch.full_like(mean, fitted.scale * fitted.ridge)
        return cls(mean, fitted.scale * novelty, noise, novelty, mean.new_empty(len(mean), 0))

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))


class Posterior(Protocol):
    def predict(self, products: Products, rows: Rows) -> Moments:
        """For at most `QUERY_ROWS` new rows."""

    def rehearse(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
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


def over_queries(posterior: Posterior, products: Products, n: int, work: Callable[[slice], T]) -> list[T]:
    """Run ``work`` on slices of n rows, each on a thread of its own unless one slice can keep them all busy."""
    if products.devices != (HOST,) or getattr(posterior, "solves_for_queries", False):
        return over_chunks(work, n, QUERY_ROWS, alone=True)
    # The first goes alone, since it builds whatever the posterior caches.
    first, rest = work(slice(0, min(n, 16))), max(n - 16, 0)
    return [first, *over_chunks(lambda part: work(slice(16 + part.start, 16 + part.stop)), rest, _THREAD_ROWS)]


def over_shared_queries(
    posterior: Posterior,
    rows: Rows,
    before: Tensor | None,
    work: Callable[[Products, Rows, Tensor | None], T],
    settings: Settings,
) -> list[T]:
    """As `over_queries`, for rows with cutoffs in time, and on the workers if there are any."""
    products = settings.products

    def task(start: int) -> list[T]:
        def some(part: slice) -> T:
            part = slice(start + part.start, start + part.stop)
            return work(products, rows[part], None if before is None else before[part])

        return over_queries(posterior, products, min(_TASK_ROWS, len(rows) - start), some)

    return [part for parts in Shards.of(range(0, len(rows), _TASK_ROWS), settings.runner).map(task) for part in parts]


def visiting_order(posterior: Posterior, rows: Rows) -> Tensor:
    """Rows that share neighbours go together, which makes the search of a large index twice as fast."""
    if len(rows) > _THREAD_ROWS and (nearest_leaves := getattr(posterior, "nearest_leaves", None)) is not None:
        return torch.as_tensor(nearest_leaves(rows)).argsort(stable=True)
    return torch.arange(len(rows))


def usual_novelty(novelty: Tensor) -> float:
    """The novelty that 99% of held-out rows stay within."""
    return max(float(novelty.kthvalue(len(novelty) - len(novelty) // 100).values), 1e-12)


def trust(novelty: Tensor, usual: float) -> Tensor:
    """1 among the data, and falling to 0 beyond it: the weight of whatever was learned from held-out rows."""
    beyond = (novelty - usual).clamp_min(0)
    # The second factor matters where rows are so sparse that the usual novelty is itself near 1.
    return (1 - beyond / max(1 - usual, 1e-12)).clamp_min(0) / (1 + beyond / usual).square()
