"""Sharing a posterior's queries between threads and workers."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from scalerfm._posteriors.base import Posterior
from scalerfm._settings import Settings
from scalerfm_solvers._devices import HOST
from scalerfm_solvers._products import Products
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import Shards
from scalerfm_solvers._threads import over_chunks

QUERY_ROWS = 4_096  # at a time, which bounds the memory of a prediction
_THREAD_ROWS, _TASK_ROWS = 1_024, 16_384

T = TypeVar("T")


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
