"""Threads that change no bit of a result.

BLAS and torch split a sum differently for each number of threads, and refinement and the quantiles'
training amplify that rounding into a visibly different model. So under `own_threads` they run on
one thread, and work is shared in chunks that do not depend on the number of threads.

These are Python threads around functions that release the GIL. Numba's own ``parallel=True`` is
avoided, because its fallback threading layer aborts the process when two threads enter it.
"""

import functools
import itertools
import numbers
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

import joblib
import torch
from torch import Tensor

from scalerfm_solvers._machine.library_threads import (
    one_blas_thread,
    set_torch_threads,
    torch_threads,
    using_torch_threads,
)

B = TypeVar("B")
T = TypeVar("T")

_SMALL_ITEMS = 4  # for each thread, so that uneven items end at about the same time; arbitrary
_LARGE_BYTES = 1 << 22  # of a copy that is worth sharing between threads; arbitrary
_PIECE_ROWS = 1 << 14  # that one task copies; arbitrary
_MOST_HELPERS = 4_096  # in effect no limit: a thread is started only when none is idle

_threads: ContextVar[int | None] = ContextVar("threads", default=None)


def thread_count(n_jobs: int | None) -> int:
    """The threads that ``n_jobs`` stands for, as in scikit-learn.

    A positive number is taken as it is. -1 is every usable core, -2 all but one, and so on, where
    the usable cores are those that the process's affinity and its container's CPU quota allow. None
    is the enclosing call's threads, or else torch's setting, up to the usable cores.
    """
    if n_jobs is None:
        return available_threads()
    if not isinstance(n_jobs, numbers.Integral) or n_jobs == 0:
        expected = "None, a number of threads, or -1 for all"
        raise ValueError(f"n_jobs={n_jobs!r} is not valid. It must be {expected}.")
    return int(n_jobs) if n_jobs > 0 else max(1, _usable_cores() + 1 + int(n_jobs))


def available_threads() -> int:
    """The threads that `over_chunks` may use here."""
    return _threads.get() or min(torch_threads(), _usable_cores())


def _usable_cores() -> int:
    return int(joblib.cpu_count())


@contextmanager
def own_threads(n_jobs: int | None = None) -> Iterator[None]:
    """Give `over_chunks` the threads of `thread_count`, and leave torch and BLAS one."""
    token = _threads.set(thread_count(n_jobs))
    try:
        with using_torch_threads(1), one_blas_thread():
            yield
    finally:
        _threads.reset(token)


def lent_threads() -> AbstractContextManager[None]:
    """Hand the threads back to torch and OpenMP, for one large call into a library."""
    return using_torch_threads(available_threads())


def over_chunks(work: Callable[[slice], T], n: int, chunk: int, alone: bool = False) -> list[T]:
    """The results of ``work`` on consecutive slices of ``range(n)``, in order.

    Args:
        work: May call this again, and then shares out only the threads that are left.
        n: The items.
        chunk: The items of a slice. Where it affects rounding, it must be a constant.
        alone: Whether to do it all on the calling thread.
    """
    slices = [slice(start, min(start + chunk, n)) for start in range(0, n, chunk)]
    n_workers = 1 if alone or len(slices) < 2 else min(available_threads(), len(slices))
    if n_workers == 1:
        return list(map(work, slices))

    waiting = deque(enumerate(slices))
    results: dict[int, T] = {}
    threads_each = available_threads() // n_workers
    # torch keeps these for each thread, so a helper must be given the caller's.
    library_threads = torch_threads()
    grad_enabled = torch.is_grad_enabled()
    inference_mode = torch.is_inference_mode_enabled()

    def drain() -> None:
        _threads.set(threads_each)
        set_torch_threads(library_threads)
        try:
            with torch.inference_mode(inference_mode), torch.set_grad_enabled(grad_enabled):
                for place, items in _popped(waiting):
                    results[place] = work(items)
        finally:
            waiting.clear()  # an error or Ctrl-C stops the other threads too

    # The caller works too: it is already running, and a helper can wait a millisecond for a core.
    helpers = _helpers(os.getpid())
    futures = [helpers.submit(copy_context().run, drain) for _ in range(n_workers - 1)]
    try:
        copy_context().run(drain)
    finally:
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
    return [results[place] for place in range(len(slices))]


def map_together(
    work: Callable[[B], T], items: Iterable[B], most: int, small: bool = False
) -> Iterator[T]:
    """As `map`, on threads.

    One item for each thread is in memory at a time, or several if they are ``small``, and never
    more than ``most`` in all.
    """
    remaining = iter(items)
    group_size = min(available_threads() * (_SMALL_ITEMS if small else 1), most)
    while group := list(itertools.islice(remaining, group_size)):
        yield from over_chunks(lambda place: work(group[place.start]), len(group), 1)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, for one dtype, except that a lone part is returned itself.

    Threads share a large copy on the host, since the first touch of fresh memory is slow.
    """
    if len(parts) == 1:
        return parts[0]
    if not parts[0].is_cpu or sum(part.nbytes for part in parts) < _LARGE_BYTES:
        return torch.cat(list(parts))
    pieces = [piece for part in parts for piece in part.split(_PIECE_ROWS)]
    out = parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:])
    targets = out.split(list(map(len, pieces)))
    over_chunks(lambda place: targets[place.start].copy_(pieces[place.start]), len(pieces), 1)
    return out


@functools.cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """Threads that outlast a call, since starting them would cost as much as a gradient step.

    They are cached by process, because a forked child inherits none of its parent's.
    """
    return ThreadPoolExecutor(_MOST_HELPERS, "scalerfm")


def _popped(waiting: deque[T]) -> Iterator[T]:
    """The items that this thread takes from a queue which others take from too."""
    while True:
        try:
            yield waiting.popleft()
        except IndexError:
            return
