"""Compiling loops over NumPy arrays with Numba."""

import functools
import inspect
import os
import sys
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.extending import is_jitted
from numpy.typing import NDArray
from torch import Tensor

from scalerfm_solvers._machine import simd

Array: TypeAlias = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])

# No C code calls the loops, and Python calls no helper. Each wrapper would be compiled too.
_OF_A_LOOP = {"error_model": "numpy", "no_cfunc_wrapper": True, "nogil": True}
_OF_A_HELPER = {"error_model": "numpy", "no_cfunc_wrapper": True, "no_cpython_wrapper": True}

_cache_folders: set[str] = set()  # Numba has one for each folder of source


def compiled(function: F) -> F:
    """Compile on first use, and run without the GIL.

    Numba caches the code in ``NUMBA_CACHE_DIR``, beside the source, or in the user's cache folder.
    If none of them can be written, each process compiles for itself. A shared temporary folder
    would be unsafe, since a cache holds code that is run.
    """
    # Numba's cache watches only the function's own file, and is named after the function. With this
    # suffix, an edit or an upgrade that changes a helper in another file also compiles it afresh.
    function.__qualname__ += f"_{_helpers_checksum(function.__module__):08x}"
    try:
        loop = numba.njit(function, cache=True, **_OF_A_LOOP)
    except RuntimeError:  # "no locator available"
        return cast(F, numba.njit(function, **_OF_A_LOOP))
    _cache_folders.add(loop.stats.cache_path)
    return cast(F, loop)


def inlined(function: F) -> F:
    """Compile into each caller, for the helpers of an inner loop. Python must not call it."""
    return cast(F, numba.njit(function, forceinline=True, **_OF_A_HELPER))


def as_array(tensor: Tensor) -> Array:
    """A host tensor as a C-ordered array, so that each loop is compiled for one layout only."""
    return np.ascontiguousarray((tensor.detach() if tensor.requires_grad else tensor).numpy())


def cache_folder() -> Path | None:
    """That under which the compiled loops are kept, or None if they cannot be."""
    return Path(os.path.commonpath(list(_cache_folders))) if _cache_folders else None


def watching_compiler(show: Callable[[bool], object]) -> AbstractContextManager[object]:
    """Within the block, ``show`` is told whether Numba is compiling, in any thread."""
    return cast(
        AbstractContextManager[object], event.install_listener("numba:compile", _Watcher(show))
    )


class _Watcher(event.Listener):  # type: ignore[misc]
    def __init__(self, show: Callable[[bool], object]) -> None:
        self._show = show
        self._depth = 0  # a loop's helpers are compiled in the midst of it

    def on_start(self, _: object) -> None:
        self._depth += 1
        if self._depth == 1:
            self._show(True)

    def on_end(self, _: object) -> None:
        self._depth = max(self._depth - 1, 0)  # it may have started before the block did
        if self._depth == 0:
            self._show(False)


@functools.cache
def _helpers_checksum(module: str) -> int:
    """Of the source of the vector type, and of the compiled helpers that this module imports."""
    helpers = filter(is_jitted, vars(sys.modules[module]).values())
    checksum = zlib.crc32(inspect.getsource(simd).encode())
    for other in sorted({helper.__module__ for helper in helpers} - {module}):
        source = inspect.getsource(sys.modules[other])
        checksum = zlib.crc32(f"{source}{_helpers_checksum(other)}".encode(), checksum)
    return checksum
