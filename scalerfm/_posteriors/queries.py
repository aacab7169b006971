"""Sharing a posterior's queries between threads and workers."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from scalerfm._encoding import Horizon
from scalerfm._posteriors.base import ByRow, Posterior
from scalerfm._runtime import Settings
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, moved, over_blocks, over_chunks
from scalerfm_solvers._shards import Rows, Shards

QUERY_ROWS = 4_096  # at a time on the host, which bounds the memory of a prediction
_QUERY_BYTES = 100_000  # on a card: 64 neighbours' records and offsets, with their temporaries
_THREAD_ROWS, _TASK_ROWS = 1_024, 16_384

T = TypeVar("T")
R = TypeVar("R", bound=ByRow)


def over_queries(posterior: Posterior, products: Products, n: int, work: Callable[[slice], T]) -> list[T]:
    """Run ``work`` on slices of n rows: as large as a card has room for, or else one for each thread."""
    if not products.on_host or getattr(posterior, "solves_for_queries", False):
        return list(over_blocks(work, n, products.device, _QUERY_BYTES, QUERY_ROWS))
    # The first goes alone, since it builds whatever the posterior caches.
    first, rest = work(slice(0, min(n, 16))), max(n - 16, 0)
    return [first, *over_chunks(lambda part: work(slice(16 + part.start, 16 + part.stop)), rest, _THREAD_ROWS)]


def over_shared_queries(
    posterior: Posterior,
    rows: Rows,
    horizon: Horizon | None,
    work: Callable[[Products, Rows, Tensor | None], R],
    settings: Settings,
) -> R:
    """As `over_queries`, for rows with cutoffs in time, and on the workers if there are any. One result for all."""
    products, task_rows = settings.products, _TASK_ROWS
    if products.device != HOST and not settings.runner.remote:
        task_rows = len(rows)

    order = visiting_order(posterior, products, rows)
    visited = rows if order is None else rows[order]

    def task(start: int) -> list[R]:
        queries = moved(visited[start : start + task_rows], products.device)

        def some(part: slice) -> R:
            own = queries[part]
            return work(products, own, None if horizon is None else horizon.cutoffs(own))

        return over_queries(posterior, products, len(queries), some)

    tasks = Shards.of(range(0, len(rows), task_rows), settings.runner).map(task)
    parts = [part for parts in tasks for part in parts]
    whole = moved(parts[0].concatenate(parts), rows.device)
    return whole if order is None else whole[order.argsort()]


def visiting_order(posterior: Posterior, products: Products, rows: Rows) -> Tensor | None:
    """Rows that share neighbours go together, which makes the host's search of a large index twice as fast."""
    nearest_leaves = getattr(posterior, "nearest_leaves", None)
    if nearest_leaves is None or products.device != HOST or len(rows) <= _THREAD_ROWS:
        return None
    return torch.as_tensor(nearest_leaves(rows)).argsort(stable=True)
