"""Kernel products as KeOps lazy tensors (Charlier, Feydy, Glaunès, Collin and Durif, 2021).

Each formula and width takes seconds to compile. So widths are padded, and the kernels share one
formula,

    (a + b r + c r²) exp(-p r - q r²),    with slope    (a / r + b + c r) exp(-p r - q r²),

whose coefficients are parameters. Dense blocks, local solves and the search stay with torch.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalerfm_solvers._kernels.checks import checked
from scalerfm_solvers._kernels.keops.loading import KeopsError, load_keops
from scalerfm_solvers._kernels.torch_products import TorchProducts
from scalerfm_solvers._machine import HOST, lent_threads, over_blocks

_STRIP = 16  # columns of v at a time: arbitrary
_NARROW = 64  # columns of x, beyond which KeOps runs out of registers
_ROWS_ON_HOST = 1 << 18  # at a time: arbitrary
_FAR = 10**6  # a squared distance at which every kernel is zero; an overflowed one would give NaN


class _Coefficients(NamedTuple):
    """Each is (a, b, c, p, q)."""

    value: tuple[float, ...]
    slope: tuple[float, ...]


# A kernel that does not fit the formula is left out, and this back end then refuses it.
_COEFFICIENTS = {
    "laplace": _Coefficients(
        value=(1, 0, 0, 1, 0),
        slope=(-1, 0, 0, 1, 0),
    ),
    "matern32": _Coefficients(
        value=(1, math.sqrt(3), 0, math.sqrt(3), 0),
        slope=(0, -3, 0, math.sqrt(3), 0),
    ),
    "matern52": _Coefficients(
        value=(1, math.sqrt(5), 5 / 3, math.sqrt(5), 0),
        slope=(0, -5 / 3, -5 / 3 * math.sqrt(5), math.sqrt(5), 0),
    ),
    "rbf": _Coefficients(
        value=(1, 0, 0, 0, 0.5),
        slope=(0, -1, 0, 0, 0.5),
    ),
}

_compiling = threading.Lock()
_compiled: set[object] = set()


@dataclass(frozen=True)
class KeopsProducts(TorchProducts):
    """A `Backend` that evaluates the kernel in the dtype of x, by direct differences."""

    only_narrow: bool = False  # leave wide inputs and wide right-hand sides to torch

    def __post_init__(self) -> None:
        if self.kernel not in _COEFFICIENTS:
            raise NotImplementedError(
                f"kernel={self.kernel!r} has no KeOps formula. Use backend='torch', "
                "or add it to _COEFFICIENTS in _kernels/keops/products.py."
            )

    @checked(KeopsError)
    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        t = v.shape[1]
        if self._declines(x, z) or (self.only_narrow and t > _STRIP):
            return super().matmul(x, z, v)
        coefficients = _COEFFICIENTS[self.kernel].value
        strips = [v] if t == 1 else _padded(v, _STRIP).split(_STRIP, 1)
        sums = [self._sum(_values, coefficients, x, z, strip) for strip in strips]
        return torch.cat(sums, 1)[:, :t]

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        if self._declines(x, z):
            return super().normal(x, z, v, y, weight)
        residual = weight * (self.matmul(x, z, v[:, None])[:, 0] - y)
        return self.matmul(z, x, residual[:, None])[:, 0]

    @checked(KeopsError)
    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        if self._declines(x, z):
            return super().gradient(x, z, v)
        coefficients = _COEFFICIENTS[self.kernel].slope
        return self._sum(_gradients, coefficients, x, z, v[:, None])[:, : x.shape[1]]

    def _declines(self, x: Tensor, z: Tensor) -> bool:
        return x.numel() == 0 or len(z) == 0 or (self.only_narrow and x.shape[1] > _NARROW)

    def _sum(
        self,
        formula: Callable[[Any, Any], Any],
        coefficients: tuple[float, ...],
        x: Tensor,
        z: Tensor,
        v: Tensor,
    ) -> Tensor:
        """Σⱼ formula(xᵢ - zⱼ, coefficients) vⱼ, accumulated in float64."""
        lazy_tensor = load_keops(self.device)
        multiple = 8 if x.shape[1] <= 8 else 16

        def here(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, x.dtype).contiguous()

        # The axes are stated. From its shape, KeOps would take a lone row for a parameter, and
        # compile another formula for it.
        z_j = lazy_tensor(here(_padded(z, multiple)), axis=1)
        v_j = lazy_tensor(here(v), axis=1)
        parameters = torch.tensor(coefficients, dtype=x.dtype)
        # Left to itself, KeOps would take the GPU even for tensors on the CPU.
        options = {"backend": "CPU" if self.device == HOST else "GPU", "dtype_acc": "float64"}

        def reduce(rows: slice) -> Tensor:
            x_i = lazy_tensor(here(_padded(x[rows], multiple)), axis=0)
            terms = formula(x_i - z_j, lazy_tensor(here(parameters))) * v_j
            return torch.as_tensor(terms.sum(1, **options)).to(x.device, torch.float64)

        width = z_j.ndim  # as KeOps calls the last axis's length
        signature = (formula, width, v.shape[1], x.dtype, self.device)
        with _compiling:  # two threads must not compile into one folder
            if signature not in _compiled:
                reduce(slice(0, 1))
                _compiled.add(signature)
        row_bytes = 64 * (width + v.shape[1])
        with lent_threads():  # each row's sum stays on one thread
            parts = over_blocks(reduce, len(x), self.device, row_bytes, _ROWS_ON_HOST)
            return torch.cat(list(parts))


def _values(difference: Any, coefficients: Any) -> Any:
    a, b, c, p, q = (coefficients[place] for place in range(5))
    squared = difference.sqnorm2().clamp(0, _FAR)
    r = squared.sqrt()
    return (a + b * r + c * squared) * (-p * r - q * squared).exp()


def _gradients(difference: Any, coefficients: Any) -> Any:
    """KeOps defines rsqrt(0) as 0, which is the convention for repeated rows."""
    a, b, c, p, q = (coefficients[place] for place in range(5))
    squared = difference.sqnorm2().clamp(0, _FAR)
    r = squared.sqrt()
    return (a * squared.rsqrt() + b + c * r) * (-p * r - q * squared).exp() * difference


def _padded(matrix: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % multiple))
