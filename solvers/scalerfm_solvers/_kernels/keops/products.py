"""Kernel products as KeOps lazy tensors (Charlier, Feydy, Glaunès, Collin and Durif, 2021).

Each formula and width takes seconds to compile. So widths are padded, and the four kernels share one formula,

    (a + b r + c r²) exp(-p r - q r²),    with slope    (a / r + b + c r) exp(-p r - q r²),

whose coefficients are parameters. Dense blocks, local solves and the search stay with torch.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scalerfm_solvers._kernels.keops.loading import load_keops
from scalerfm_solvers._kernels.torch_products import TorchProducts
from scalerfm_solvers._machine import HOST, lent_threads, over_blocks

_ROOT3, _ROOT5 = math.sqrt(3), math.sqrt(5)
# (a, b, c, p, q) of the value, and of the slope
_COEFFICIENTS = {
    "laplace": ((1, 0, 0, 1, 0), (-1, 0, 0, 1, 0)),
    "matern32": ((1, _ROOT3, 0, _ROOT3, 0), (0, -3, 0, _ROOT3, 0)),
    "matern52": ((1, _ROOT5, 5 / 3, _ROOT5, 0), (0, -5 / 3, -5 / 3 * _ROOT5, _ROOT5, 0)),
    "rbf": ((1, 0, 0, 0, 0.5), (0, -1, 0, 0, 0.5)),
}
_STRIP = 16  # columns of v at a time
_NARROW = 64  # columns of x, beyond which KeOps runs out of registers
_ROWS_ON_HOST = 1 << 18  # at a time: arbitrary
_FAR = 10**6  # a squared distance at which every kernel is zero; an overflowed one would give NaN

_compiling = threading.Lock()
_compiled: defaultdict[object, bool] = defaultdict(bool)


@dataclass(frozen=True)
class KeopsProducts(TorchProducts):
    only_narrow: bool = False  # leave wide inputs and wide right-hand sides to torch

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        if self._declines(x, z) or (self.only_narrow and v.shape[1] > _STRIP):
            return super().matmul(x, z, v)
        strips = [v] if v.shape[1] == 1 else _padded(v, _STRIP).split(_STRIP, 1)
        return torch.cat([self._sum(_values, x, z, strip) for strip in strips], 1)[:, : v.shape[1]]

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        if self._declines(x, z):
            return super().normal(x, z, v, y, weight)
        return self.matmul(z, x, (weight * (self.matmul(x, z, v[:, None])[:, 0] - y))[:, None])[:, 0]

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        if self._declines(x, z):
            return super().gradient(x, z, v)
        return self._sum(_pulls, x, z, v[:, None])[:, : x.shape[1]]

    def _declines(self, x: Tensor, z: Tensor) -> bool:
        return x.numel() == 0 or len(z) == 0 or (self.only_narrow and x.shape[1] > _NARROW)

    def _sum(self, formula: Callable[..., Any], x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        """Σⱼ formula(xᵢ - zⱼ) vⱼ, accumulated in float64."""
        lazy, width = load_keops(self.device), 8 if x.shape[1] <= 8 else 16

        def here(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, x.dtype).contiguous()

        z_j, v_j = lazy(here(_padded(z, width))[None]), lazy(here(v)[None])
        coefficients = torch.tensor(_COEFFICIENTS[self.kernel][formula is _pulls], dtype=x.dtype)
        # Left to itself, KeOps would take the GPU even for tensors on the CPU.
        options = {"backend": "CPU" if self.device == HOST else "GPU", "dtype_acc": "float64"}

        def reduce(block: Tensor) -> Tensor:
            terms = formula(lazy(here(_padded(block, width))[:, None]) - z_j, lazy(here(coefficients)))
            return torch.as_tensor((terms * v_j).sum(1, **options)).to(x.device, torch.float64)

        with _compiling:  # two threads must not compile into one folder
            if not _compiled[key := (formula, z_j.ndim, v.shape[1], x.dtype, self.device)]:
                reduce(x[:1])
                _compiled[key] = True
        row_bytes = 64 * (z_j.ndim + v.shape[1])
        with lent_threads():  # each row's sum stays on one thread
            parts = over_blocks(lambda rows: reduce(x[rows]), len(x), self.device, row_bytes, _ROWS_ON_HOST)
            return torch.cat(list(parts))


def _values(difference: Any, c: Any) -> Any:
    squared = difference.sqnorm2().clamp(0, _FAR)
    r = squared.sqrt()
    return (c[0] + c[1] * r + c[2] * squared) * (-c[3] * r - c[4] * squared).exp()


def _pulls(difference: Any, c: Any) -> Any:
    squared = difference.sqnorm2().clamp(0, _FAR)
    r = squared.sqrt()  # KeOps defines rsqrt(0) as 0, which is the convention for repeated rows
    return (c[0] * squared.rsqrt() + c[1] + c[2] * r) * (-c[3] * r - c[4] * squared).exp() * difference


def _padded(matrix: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % multiple))
