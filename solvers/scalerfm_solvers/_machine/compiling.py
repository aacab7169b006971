"""Compiling loops over NumPy arrays with Numba."""

import functools
import inspect
import sys
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.extending import is_jitted
from numpy.typing import NDArray
from torch import Tensor

from scalerfm_solvers._machine import simd

Array: TypeAlias = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])

# No C code calls the loops, and Python calls no helper. Each wrapper would be compiled too.
_OF_A_LOOP = {"error_model": "numpy", "no_cfunc_wrapper": True, "nogil": True}
_OF_A_HELPER = {"error_model": "numpy", "no_cfunc_wrapper": True, "no_cpython_wrapper": True}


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
        return cast(F, numba.njit(function, cache=True, **_OF_A_LOOP))
    except RuntimeError:  # "no locator available"
        return cast(F, numba.njit(function, **_OF_A_LOOP))


def inlined(function: F) -> F:
    """Compile into each caller, for the helpers of an inner loop. Python must not call it."""
    return cast(F, numba.njit(function, forceinline=True, **_OF_A_HELPER))


def as_array(tensor: Tensor) -> Array:
    """A host tensor as a C-ordered array, so that each loop is compiled for one layout only."""
    return np.ascontiguousarray(tensor.detach().numpy())


@functools.cache
def _helpers_checksum(module: str) -> int:
    """Of the source of the vector type, and of the compiled helpers that this module imports."""
    helpers = filter(is_jitted, vars(sys.modules[module]).values())
    checksum = zlib.crc32(inspect.getsource(simd).encode())
    for other in sorted({helper.__module__ for helper in helpers} - {module}):
        source = inspect.getsource(sys.modules[other])
        checksum = zlib.crc32(f"{source}{_helpers_checksum(other)}".encode(), checksum)
    return checksum
