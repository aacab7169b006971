"""Numerics on tensors: kernel products, solvers and neighbours.

Only the names in ``__all__`` are public.
"""

from scalerfm_solvers._kernels import kernel_matmul

__all__ = ["kernel_matmul"]
