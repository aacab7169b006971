"""The kernels, and products with kernel matrices that are never held: by SIMD loops, Triton, KeOps or torch."""

from scalerfm_solvers._kernels.cpu.distances import squared_distances
from scalerfm_solvers._kernels.cpu.products import CpuProducts
from scalerfm_solvers._kernels.keops.loading import own_cache
from scalerfm_solvers._kernels.products import BACKENDS, ON_HOST, Products, kernel_matmul
from scalerfm_solvers._kernels.profiles import (
    KERNELS,
    distances,
    distances_from_gram,
    slope,
    value,
    vector_slope,
    vector_value,
)
from scalerfm_solvers._kernels.rates import HOST_RATES, Rates, device_rates
from scalerfm_solvers._kernels.torch_products import TorchProducts
from scalerfm_solvers._kernels.triton.launching import launch
from scalerfm_solvers._kernels.triton.points import Points, Tiling, central_point
from scalerfm_solvers._kernels.triton.products import TritonProducts

__all__ = [
    "BACKENDS",
    "HOST_RATES",
    "KERNELS",
    "ON_HOST",
    "CpuProducts",
    "Points",
    "Products",
    "Rates",
    "Tiling",
    "TorchProducts",
    "TritonProducts",
    "central_point",
    "device_rates",
    "distances",
    "distances_from_gram",
    "kernel_matmul",
    "launch",
    "own_cache",
    "slope",
    "squared_distances",
    "value",
    "vector_slope",
    "vector_value",
]
