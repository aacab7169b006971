"""Compiling loops over NumPy arrays with Numba.

Numba's disk cache watches only a function's own file. After editing an `inlined` helper, or the
vector type, delete the ``__pycache__`` folders of the loops that use it.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Array: TypeAlias = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """Compile on first use, and run without the GIL.

    Numba caches the code in ``NUMBA_CACHE_DIR``, beside the source, or in the user's cache folder.
    If none of them can be written, each process compiles for itself. A shared temporary folder
    would be unsafe, since a cache holds code that is run.
    """
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return cast(F, numba.njit(function, cache=True, **options))
    except RuntimeError:  # "no locator available"
        return cast(F, numba.njit(function, **options))


def inlined(function: F) -> F:
    """Compile into each caller, for the helpers of an inner loop."""
    return cast(F, numba.njit(function, forceinline=True, error_model="numpy"))


def as_array(tensor: Tensor) -> Array:
    """A host tensor as a C-ordered array, so that each loop is compiled for one layout only."""
    return np.ascontiguousarray(tensor.detach().numpy())
