"""The kernels, and products with kernel matrices that are never held.

`profiles` has the formulas, and `backend` says what a back end provides. There are four: SIMD
loops, Triton, KeOps and torch. `products` chooses between them, and shares rows between devices.

Work is on the host if its device ``== HOST``. Any other device is called a card.
"""

from scalerfm_solvers._kernels.checks import once
from scalerfm_solvers._kernels.cpu.distances import squared_distances
from scalerfm_solvers._kernels.cpu.products import CpuProducts
from scalerfm_solvers._kernels.fourier import RandomFunctions
from scalerfm_solvers._kernels.keops.loading import own_cache
from scalerfm_solvers._kernels.matmul import kernel_matmul
from scalerfm_solvers._kernels.products import BACKENDS, ON_HOST, Products
from scalerfm_solvers._kernels.profiles import (
    KERNELS,
    kernel_code,
    slope,
    value,
    vector_slope,
    vector_value,
)
from scalerfm_solvers._kernels.rates import HOST_RATES, SMALL_ROWS, Rates, device_rates
from scalerfm_solvers._kernels.sums import Component, KernelSum
from scalerfm_solvers._kernels.torch_distances import distances, distances_from_gram
from scalerfm_solvers._kernels.torch_products import TorchProducts
from scalerfm_solvers._kernels.triton.launching import TritonError, launch
from scalerfm_solvers._kernels.triton.points import FURTHEST, Points, Tiling, central_point
from scalerfm_solvers._kernels.triton.products import TritonProducts

__all__ = [
    "BACKENDS",
    "FURTHEST",
    "HOST_RATES",
    "KERNELS",
    "ON_HOST",
    "SMALL_ROWS",
    "Component",
    "CpuProducts",
    "KernelSum",
    "Points",
    "Products",
    "RandomFunctions",
    "Rates",
    "Tiling",
    "TorchProducts",
    "TritonError",
    "TritonProducts",
    "central_point",
    "device_rates",
    "distances",
    "distances_from_gram",
    "kernel_code",
    "kernel_matmul",
    "launch",
    "once",
    "own_cache",
    "slope",
    "squared_distances",
    "value",
    "vector_slope",
    "vector_value",
]
