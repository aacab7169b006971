"""The one traversal of queries: sorted, moved to the device, worked on in chunks, joined and unsorted."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch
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
R = TypeVar("R", bound=Tensor | ByRow)  # with an entry for each row


def map_queries(
    posterior: Searched, products: Products, rows: Rows, work: Callable[..., R], *beside: ByRow
) -> R:
    """The results of ``work`` on chunks of the rows, joined in the rows' order on the products' device.

    Args:
        posterior: Whose search is quicker for rows in some order.
        products: Which say where the work runs.
        rows: At least one, on any device.
        work: Takes a chunk of the rows, and the same chunk of each of ``beside``.
        beside: What else is known of each row.
    """
    return _sorted(
        posterior, products, partial(_in_chunks, posterior, products, work), rows, *beside
    )


def over_shared_queries(
    posterior: Searched,
    rows: Rows,
    horizon: Horizon | None,
    work: Callable[[Products, Rows, Tensor | None], R],
    context: Context,
) -> R:
    """As `map_queries`, with cutoffs in time, and on the workers if any. The result lies where the rows do."""
    products = context.products
    on_own_card = products.device != HOST and not context.runner.remote
    task_rows = len(rows) if on_own_card else _TASK_ROWS

    def from_the_past(own: Rows) -> R:
        return work(products, own, None if horizon is None else horizon.cutoffs(own))

    def in_tasks(visited: Rows) -> R:
        def task(start: int) -> R:
            own = visited[start : start + task_rows]
            return _in_chunks(posterior, products, from_the_past, own)

        starts = Shards.of(range(0, len(visited), task_rows), context.runner)
        return moved(_joined(list(starts.map(task))), rows.device)

    return _sorted(posterior, products, in_tasks, rows)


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


def _sorted(
    posterior: Searched, products: Products, traverse: Callable[..., R], rows: Rows, *beside: ByRow
) -> R:
    """Rows that share neighbours go together, which halves the host's search of a large index."""
    is_worth_it = products.device == HOST and len(rows) > _THREAD_ROWS
    keys = posterior.locality(rows) if is_worth_it else None
    if keys is None:
        return traverse(rows, *beside)
    order = keys.argsort(stable=True)
    results = traverse(rows[order], *(each[order] for each in beside))
    return cast(R, results[order.argsort()])


def _in_chunks(
    posterior: Searched, products: Products, work: Callable[..., R], rows: Rows, *beside: ByRow
) -> R:
    on_device = moved((rows, *beside), products.device)

    def chunk(part: slice) -> R:
        return work(*(each[part] for each in cast(Any, on_device)))

    return _joined(over_queries(posterior, products, len(rows), chunk))


def _joined(parts: list[R]) -> R:
    first: Any = parts[0]
    if len(parts) == 1:
        return parts[0]
    return cast(
        R, torch.cat(cast(Any, parts)) if isinstance(first, Tensor) else first.concatenate(parts)
    )
