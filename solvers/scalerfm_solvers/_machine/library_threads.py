"""The thread counts of torch and BLAS, changed so that the user gets them back after any overlap.

Each library keeps its count in its own way:

- torch has one for each thread, and a default that a thread copies at its first use of torch and
  then keeps. `torch.set_num_threads` sets both the calling thread's count and the default.
- The OpenBLAS in NumPy's and SciPy's wheels has one for the whole process.
- MKL, and OpenBLAS built on OpenMP, can have one for each thread.

A thread that ends at once can read or set what is process-wide, and leaves nothing else behind.
"""

import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

from scalerfm_solvers._machine.shared_setting import SharedSetting

T = TypeVar("T")

_torch_default = threading.Lock()  # held whenever the default may not be the user's


def torch_threads() -> int:
    """This thread's count."""
    with _torch_default:
        return torch.get_num_threads()


def set_torch_threads(count: int) -> None:
    """Set this thread's count, and leave the default for new threads as it is."""
    with _torch_default:
        if count == torch.get_num_threads():
            return
        default = _on_new_thread(torch.get_num_threads)
        try:
            torch.set_num_threads(count)
        finally:
            if count != default:
                _on_new_thread(lambda: torch.set_num_threads(default))


@contextmanager
def using_torch_threads(count: int) -> Iterator[None]:
    """Give torch, and with it OpenMP, this many threads for the calls that this thread makes."""
    before = torch_threads()
    try:
        set_torch_threads(count)
        yield
    finally:
        set_torch_threads(before)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit the process-wide counts until the last call leaves, and this thread's until it does."""
    with _process_blas_limit, _blas().limit(limits=1):
        yield


@contextmanager
def _limit_process_blas() -> Iterator[None]:
    """On new threads, as threadpoolctl 3.8 reserves OpenBLAS's count for the thread that set it."""
    libraries = _blas()
    limit = _on_new_thread(lambda: libraries.limit(limits=1))
    try:
        yield
    finally:
        _on_new_thread(limit.restore_original_limits)


_process_blas_limit = SharedSetting(_limit_process_blas)


@functools.cache
def _blas() -> Any:
    """Cached, since finding the loaded libraries takes milliseconds."""
    importlib.import_module("scipy.linalg")  # whose BLAS the compiled loops call
    return ThreadpoolController().select(user_api="blas")


def _on_new_thread(function: Callable[[], T]) -> T:
    """An executor would not do: it refuses work once the main thread has ended."""
    results: list[T] = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]
