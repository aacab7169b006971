"""Threads that change no bit of a result.

BLAS and torch split a sum differently for each number of threads, and refinement and the quantiles' training
amplify that rounding into a visibly different model. So under `own_threads` they run on one thread, and work is
shared in chunks that do not depend on the number of threads.

These are Python threads around functions that release the GIL. Numba's own ``parallel=True`` is avoided, because
its fallback threading layer aborts the process when two threads enter it.
"""

import functools
import importlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

B = TypeVar("B")
T = TypeVar("T")

_SMALL_ITEMS = 4  # for each thread, so that items of uneven size still end at about the same time
_LARGE_BYTES, _PIECE_ROWS = 1 << 22, 1 << 14  # arbitrary
_MOST_HELPERS = 4_096  # in effect no limit: a thread is started only when none is idle
_threads: ContextVar[int | None] = ContextVar("threads", default=None)


def available_threads() -> int:
    return _threads.get() or torch.get_num_threads()


def over_chunks(work: Callable[[slice], T], n: int, chunk: int, alone: bool = False) -> list[T]:
    """Run ``work`` on consecutive slices of ``range(n)``. It may share out again only the threads that are left."""
    slices = [slice(start, min(start + chunk, n)) for start in range(0, n, chunk)]
    # The caller works too: it is already running, and a helper can take a millisecond to get a core.
    helpers = min(available_threads(), len(slices)) - 1
    if alone or helpers < 1:
        return list(map(work, slices))
    waiting, results, share = deque(enumerate(slices)), {}, available_threads() // (helpers + 1)
    torch_threads, tracks, infers = torch.get_num_threads(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def drain() -> None:
        _threads.set(share)
        if torch.get_num_threads() != torch_threads:  # each thread has settings of its own
            torch.set_num_threads(torch_threads)
        try:
            with torch.inference_mode(infers), torch.set_grad_enabled(tracks):
                while (task := _next(waiting)) is not None:
                    results[task[0]] = work(task[1])
        finally:
            waiting.clear()  # an error or Ctrl-C stops the other threads too

    futures = [_helpers(os.getpid()).submit(copy_context().run, drain) for _ in range(helpers)]
    try:
        copy_context().run(drain)
    finally:
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
    return [results[place] for place in range(len(slices))]


def map_together(work: Callable[[B], T], items: Iterable[B], most: int, small: bool = False) -> Iterator[T]:
    """As `map`, with an item for each thread in memory at a time, or several if they are ``small``, up to ``most``."""
    remaining, size = iter(items), available_threads() * (_SMALL_ITEMS if small else 1)
    while group := list(itertools.islice(remaining, min(size, most))):
        yield from over_chunks(lambda place: work(group[place.start]), len(group), 1)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, for one dtype, except that a lone part is returned itself.

    A large copy on the host is shared between threads, since the first touch of fresh memory is slow.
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


@contextmanager
def own_threads(threads: int | None = None) -> Iterator[None]:
    """Give `over_chunks` this many threads, or as many as torch has, and leave torch and BLAS one."""
    token = _threads.set(threads or available_threads())
    try:
        with _library_threads(1):
            yield
    finally:
        _threads.reset(token)


def lent_threads() -> AbstractContextManager[None]:
    """Hand the threads back, for one large call into a library."""
    return _library_threads(available_threads())


@contextmanager
def _library_threads(threads: int) -> Iterator[None]:
    if threads == (before := torch.get_num_threads()):
        yield
        return
    torch.set_num_threads(threads)
    try:
        with _pools().limit(limits=threads, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)


@functools.cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """They outlast a call, since starting them would cost as much as a gradient step. A forked child has its own."""
    return ThreadPoolExecutor(_MOST_HELPERS, "scalerfm")


@functools.cache
def _pools() -> Any:
    importlib.import_module("scipy.linalg")  # whose BLAS the compiled loops call
    return ThreadpoolController()  # finding the loaded libraries takes milliseconds


def _next(waiting: deque[T]) -> T | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
