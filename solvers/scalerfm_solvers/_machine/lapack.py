"""SciPy's LAPACK, called without the GIL, which its Python wrappers hold.

On an AMD core it factorises and inverts 1,000 rows in half the time of torch's. LAPACK reads by
columns, so what it calls the upper triangle is the lower one here.
"""

import ctypes
import functools
from collections.abc import Callable

import torch
from numba.extending import get_cython_function_address
from torch import Tensor


def factorise(matrix: Tensor) -> Tensor | None:
    """L with L L' = A, or None if A is not positive definite."""
    factor, succeeded = _run("dpotrf", matrix)
    is_definite = succeeded and factor.diagonal().isfinite().all()  # OpenBLAS lets a NaN through
    return factor.tril_() if is_definite else None


def lower_inverse(factor: Tensor) -> Tensor:
    """(L L')⁻¹ in the lower triangle, and anything in the rest."""
    inverse, succeeded = _run("dpotri", factor)
    if not succeeded:
        raise FloatingPointError("A Cholesky factor has a zero on its diagonal.")
    return inverse


def _run(name: str, matrix: Tensor) -> tuple[Tensor, bool]:
    """A float64 copy that the routine has overwritten, and whether it succeeded."""
    copy = matrix.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    n = ctypes.c_int(len(copy))
    stride = ctypes.c_int(max(len(copy), 1))
    status = ctypes.c_int()
    _routine(name)(b"U", n, copy.data_ptr(), stride, status)
    return copy, status.value == 0


@functools.cache
def _routine(name: str) -> Callable[..., None]:
    integer = ctypes.POINTER(ctypes.c_int)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, integer, ctypes.c_void_p, integer, integer)
    return signature(get_cython_function_address("scipy.linalg.cython_lapack", name))
