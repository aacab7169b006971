"""The isotropic kernels, each a function of the distance r at unit lengthscale.

    laplace   exp(-r)                       matern32  (1 + √3 r) exp(-√3 r)
    rbf       exp(-r²/2)                    matern52  (1 + √5 r + 5r²/3) exp(-√5 r)

These are the Matérn kernels of order 1/2, 3/2, 5/2 and ∞ (Rasmussen and Williams, 2006, section
4.2). The *slope* is k'(r) / r, so that ∇ₓ k(x, z) = slope · (x - z). The Laplace kernel has a cusp
at r = 0, where its slope is defined as zero: a row exerts no pull on itself or on its repeats.

A new kernel needs an entry in `_PROFILES`, and a code with a case in `vector_value` and in
`vector_slope`. The solvers take k(0) to be 1, and the back ends take k to be 0 from r = 1,000 on.
KeOps and Triton have formulas of their own, and refuse a kernel that they lack.
CONTRIBUTING.md has the whole list.
"""

import functools
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._machine import (
    BYTES,
    Array,
    Vector,
    compiled,
    decay,
    inlined,
    load,
    sqrt,
    total,
    where_positive,
)

_ROOT3 = math.sqrt(3)  # the scale of r in Matérn 3/2
_ROOT5 = math.sqrt(5)  # and in Matérn 5/2


class _Profile(NamedTuple):
    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]


# Each takes a tensor of distances.
_PROFILES = {
    "laplace": _Profile(
        value=lambda r: torch.exp(-r),
        slope=lambda r: torch.where(r > 0, -torch.exp(-r) / r, 0.0),
    ),
    "matern32": _Profile(
        value=lambda r: (1 + _ROOT3 * r) * torch.exp(-_ROOT3 * r),
        slope=lambda r: -3 * torch.exp(-_ROOT3 * r),
    ),
    "matern52": _Profile(
        value=lambda r: (1 + _ROOT5 * r + 5 / 3 * r * r) * torch.exp(-_ROOT5 * r),
        slope=lambda r: -5 / 3 * (1 + _ROOT5 * r) * torch.exp(-_ROOT5 * r),
    ),
    "rbf": _Profile(
        value=lambda r: torch.exp(-0.5 * r * r),
        slope=lambda r: -torch.exp(-0.5 * r * r),
    ),
}
KERNELS = tuple(_PROFILES)


def value(kernel: str, r: Tensor) -> Tensor:
    """k(r), entry by entry."""
    return _PROFILES[kernel].value(r)


def slope(kernel: str, r: Tensor) -> Tensor:
    """k'(r) / r, entry by entry."""
    return _PROFILES[kernel].slope(r)


def _code(kernel: str) -> int:
    """From the name alone, so that a cached loop cannot take a new kernel for an old one."""
    return zlib.crc32(kernel.encode())


_LAPLACE = _code("laplace")
_MATERN32 = _code("matern32")
_MATERN52 = _code("matern52")
_RBF = _code("rbf")


@inlined
def vector_value(kernel: int, s: Vector) -> Vector:
    """`value` in each lane, from a `kernel_code` and the squared distances s = r²."""
    if kernel == _LAPLACE:
        return decay(sqrt(s))
    if kernel == _MATERN32:
        r = sqrt(3.0 * s)
        return _damped(1.0 + r, r)
    if kernel == _MATERN52:
        r = sqrt(5.0 * s)
        return _damped(1.0 + r + 5 / 3 * s, r)
    if kernel == _RBF:
        return decay(0.5 * s)
    return math.nan * s  # raising here would put reference counting into the callers' loops


@inlined
def vector_slope(kernel: int, s: Vector) -> Vector:
    """`slope` in each lane, likewise."""
    if kernel == _LAPLACE:
        r = sqrt(s)
        return where_positive(s, -1.0 * decay(r) / r, 0.0)
    if kernel == _MATERN32:
        return -3.0 * decay(sqrt(3.0 * s))
    if kernel == _MATERN52:
        r = sqrt(5.0 * s)
        return -5 / 3 * _damped(1.0 + r, r)
    if kernel == _RBF:
        return -1.0 * decay(0.5 * s)
    return math.nan * s


@inlined
def _damped(polynomial: Vector, r: Vector) -> Vector:
    """polynomial · exp(-r), which is zero and not NaN where a squared distance has overflowed."""
    return where_positive(1e4 - r, polynomial * decay(r), 0.0)


@functools.cache
def kernel_code(kernel: str) -> int:
    """The integer that stands for a kernel in the compiled loops, which must have its formulas."""
    code = _code(kernel)
    if not _has_formulas(code, np.ones(BYTES // 8)):
        raise NotImplementedError(
            f"kernel={kernel!r} has no SIMD formula. Use backend='torch', "
            "or add it to vector_value and vector_slope in _kernels/profiles.py."
        )
    return code


@compiled
def _has_formulas(kernel: int, squared: Array) -> bool:
    s = load(squared, (0,))
    return not math.isnan(total(vector_value(kernel, s) + vector_slope(kernel, s)))
