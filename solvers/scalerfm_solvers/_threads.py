"""Threads for the compiled loops. They follow torch's thread count, so one setting governs both.

These are Python threads around ``nogil`` functions. Numba's own ``parallel=True`` is avoided, because its
fallback threading layer aborts the process when two threads enter it.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch
from threadpoolctl import threadpool_limits

T = TypeVar("T")


def over_chunks(work: Callable[[slice], T], n: int, chunk: int) -> list[T]:
    """Run ``work`` on consecutive slices of ``range(n)``. Neither slices nor order depend on the threads."""
    slices = [slice(start, min(start + chunk, n)) for start in range(0, n, chunk)]
    threads = min(torch.get_num_threads(), len(slices))
    if threads <= 1:
        return [work(rows) for rows in slices]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, slices))


@contextmanager
def thread_count(threads: int | None) -> Iterator[None]:
    """Use this many threads inside the block. ``None`` leaves the process's setting alone."""
    before = torch.get_num_threads()
    if threads is None or threads == before:
        yield
        return
    torch.set_num_threads(threads)
    try:
        with threadpool_limits(threads, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)
