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
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Self, TypeVar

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


@dataclass(frozen=True)
class _Share:
    """The threads of one caller."""

    count: int
    lent: list[int] = field(default_factory=list)  # to each job that is running `Meanwhile`


_share: ContextVar[_Share | None] = ContextVar("share", default=None)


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
    if (share := _share.get()) is None:
        return min(torch_threads(), _usable_cores())
    return max(share.count - sum(share.lent), 1)


def has_every_core() -> bool:
    """Whether one thread more would keep no further core busy."""
    return available_threads() >= _usable_cores()


def _usable_cores() -> int:
    return int(joblib.cpu_count())


@contextmanager
def own_threads(n_jobs: int | None = None) -> Iterator[None]:
    """Give `over_chunks` the threads of `thread_count`, and leave torch and BLAS one."""
    token = _share.set(_Share(thread_count(n_jobs)))
    try:
        with using_torch_threads(1), one_blas_thread():
            yield
    finally:
        _share.reset(token)


def lent_threads() -> AbstractContextManager[None]:
    """Hand the threads back to torch and OpenMP, for one large call into a library."""
    return using_torch_threads(available_threads())


def over_chunks(
    work: Callable[[slice], T], n: int, chunk: int, most: int = _MOST_HELPERS
) -> list[T]:
    """The results of ``work`` on consecutive slices of ``range(n)``, in order.

    Args:
        work: May call this again, and then shares out only the threads that are left.
        n: The items.
        chunk: The items of a slice. Where it affects rounding, it must be a constant.
        most: The slices that may be worked on at once.
    """
    if 0 < n <= chunk:
        return [work(slice(0, n))]
    slices = [slice(start, min(start + chunk, n)) for start in range(0, n, chunk)]
    threads = available_threads()
    n_workers = min(threads, len(slices), most)
    if n_workers <= 1:
        return list(map(work, slices))

    waiting = deque(enumerate(slices))
    results: dict[int, T] = {}

    def work_through_the_queue() -> None:
        try:
            for place, items in _popped(waiting):
                results[place] = work(items)
        finally:
            waiting.clear()  # an error or Ctrl-C stops the other threads too

    drain = _for_any_thread(work_through_the_queue, threads // n_workers)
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


class Meanwhile:
    """A second thread, for jobs whose results the caller needs later. They run in turn.

    Stages of small steps leave cores idle, and an independent stage can use them.
    Leaving the context waits for the job that is running, and drops the others.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "scalerfm")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def submit(self, job: Callable[[], T], threads: int | None = None) -> Future[T]:
        """While the job runs, it has so many of the caller's threads. The caller keeps at least one.

        With None it has them all and takes none, for a caller that only drives a card.
        """
        share = _share.get()
        lent = [] if share is None else share.lent

        def borrowing() -> T:
            lent.append(threads or 0)
            try:
                return job()
            finally:
                lent.remove(threads or 0)

        own = _for_any_thread(borrowing, threads or available_threads())
        return self._executor.submit(copy_context().run, own)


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


def taken(source: Tensor, places: Tensor) -> Tensor:
    """``source[places]``, for one axis of places. Threads share a large copy, as in `joined`."""
    if len(places) <= 4 * _PIECE_ROWS or not source.is_cpu or source.requires_grad:
        return source.index_select(0, places)
    out = source.new_empty(len(places), *source.shape[1:])

    def copy(part: slice) -> None:
        torch.index_select(source, 0, places[part], out=out[part])

    over_chunks(copy, len(places), _PIECE_ROWS)
    return out


def _for_any_thread(work: Callable[[], T], threads: int) -> Callable[[], T]:
    """With so many threads of its own, and with the caller's state of torch, which is kept by thread."""
    library_threads = torch_threads()
    grad_enabled = torch.is_grad_enabled()
    inference_mode = torch.is_inference_mode_enabled()

    def run() -> T:
        _share.set(_Share(threads))
        set_torch_threads(library_threads)
        with torch.inference_mode(inference_mode), torch.set_grad_enabled(grad_enabled):
            return work()

    return run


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
