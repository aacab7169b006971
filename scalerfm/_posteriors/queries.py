"""Sharing a posterior's queries between threads and workers."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from scalerfm._encoding import Horizon
from scalerfm._posteriors.base import ByRow, Searched
from scalerfm._runtime import Context
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, moved, over_blocks, over_chunks
from scalerfm_solvers._shards import Rows, Shards

QUERY_ROWS = 4_096  # at a time on the host, which bounds the memory of a prediction
_QUERY_BYTES = 100_000  # on a card: 64 neighbours' records and offsets, with their temporaries
# Arbitrary.
_FIRST_ROWS = 16  # go alone, since they build whatever the posterior caches
_THREAD_ROWS = 1_024  # for a thread at a time
_TASK_ROWS = 16_384  # for a worker at a time

T = TypeVar("T")
R = TypeVar("R", bound=ByRow)


def over_queries(
    posterior: Searched, products: Products, n: int, work: Callable[[slice], T]
) -> list[T]:
    """Run ``work`` on slices of n rows: as large as a card has room for, or else one a thread."""
    if not products.on_host or posterior.solves_for_queries:
        return list(over_blocks(work, n, products.device, _QUERY_BYTES, QUERY_ROWS))

    def after_the_first(part: slice) -> T:
        return work(slice(_FIRST_ROWS + part.start, _FIRST_ROWS + part.stop))

    first = work(slice(0, min(n, _FIRST_ROWS)))
    return [first, *over_chunks(after_the_first, max(n - _FIRST_ROWS, 0), _THREAD_ROWS)]


def over_shared_queries(
    posterior: Searched,
    rows: Rows,
    horizon: Horizon | None,
    work: Callable[[Products, Rows, Tensor | None], R],
    context: Context,
) -> R:
    """As `over_queries`, with cutoffs in time, and on the workers if any. One result for all rows."""
    products = context.products
    on_own_card = products.device != HOST and not context.runner.remote
    task_rows = len(rows) if on_own_card else _TASK_ROWS
    order = visiting_order(posterior, products, rows)
    visited = rows if order is None else rows[order]

    def task(start: int) -> list[R]:
        queries = moved(visited[start : start + task_rows], products.device)

        def some(part: slice) -> R:
            own = queries[part]
            return work(products, own, None if horizon is None else horizon.cutoffs(own))

        return over_queries(posterior, products, len(queries), some)

    tasks = Shards.of(range(0, len(rows), task_rows), context.runner).map(task)
    parts = [part for parts in tasks for part in parts]
    whole = moved(parts[0].concatenate(parts), rows.device)
    return whole if order is None else whole[order.argsort()]


def visiting_order(posterior: Searched, products: Products, rows: Rows) -> Tensor | None:
    """Rows that share neighbours go together, which halves the host's search of a large index."""
    if products.device != HOST or len(rows) <= _THREAD_ROWS:
        return None
    keys = posterior.locality(rows)
    return None if keys is None else keys.argsort(stable=True)
