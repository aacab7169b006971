"""Threads for the compiled loops. They follow torch's thread count, so one setting governs both.

These are Python threads around ``nogil`` functions. Numba's own ``parallel=True`` is avoided, because its
fallback threading layer aborts the process when two threads enter it.
"""

from collections import deque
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
    waiting, results = deque(enumerate(slices)), {}

    def drain() -> None:
        try:
            while (task := _next(waiting)) is not None:
                results[task[0]] = work(task[1])
        finally:
            waiting.clear()  # an error or Ctrl-C stops the other threads too

    # The caller works too: it is already running, and a helper can take a millisecond to get a core.
    helpers = min(torch.get_num_threads(), len(slices)) - 1
    with ThreadPoolExecutor(max(helpers, 1)) as pool:
        futures = [pool.submit(drain) for _ in range(helpers)]
        drain()
    for future in futures:
        future.result()
    return [results[place] for place in range(len(slices))]


def _next(waiting: deque[T]) -> T | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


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
