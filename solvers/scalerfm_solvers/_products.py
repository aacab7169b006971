"""Products with the kernel matrix K = k(x, z), of shape (n, m), that never hold it."""

from typing import Protocol

import torch
from torch import Tensor

from scalerfm_solvers._kernels import KERNELS
from scalerfm_solvers._local import Local
from scalerfm_solvers._products_cpu import CpuProducts
from scalerfm_solvers._products_torch import TorchProducts

BACKENDS = ("auto", "cpu", "torch")


class Products(Protocol):
    """What a back end provides. x is (n, d) and z is (m, d), of one dtype. Sums come back in float64."""

    @property
    def kernel(self) -> str: ...

    def matrix(self, x: Tensor, z: Tensor) -> Tensor:
        """K itself, in the dtype of x, for blocks that are known to be small."""

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        """K v: (m, t) -> (n, t)."""

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        """K' diag(weight) (K v - y): (m,) -> (m,), from one evaluation of the kernel."""

    def gram(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        """K' diag(weight) K, of shape (m, m), wholly in float64. Costs n m²."""

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        """Σⱼ vⱼ ∇ₓ k(xᵢ, zⱼ): (m,) -> (n, d)."""

    def local(self, offsets: Tensor, noise: Tensor, y: Tensor) -> Local:
        """One small GP for each query: see `Local`."""


def products_for(kernel: str, backend: str = "auto", device: str = "cpu") -> Products:
    if kernel not in KERNELS:
        raise ValueError(f"kernel={kernel!r} is not known. Use one of {KERNELS}.")
    if backend not in BACKENDS:
        raise ValueError(f"backend={backend!r} is not known. Use one of {BACKENDS}.")
    if backend == "cpu" and device != "cpu":
        raise ValueError(f"backend='cpu' got tensors on {device!r}. Move them, or use backend='torch'.")
    return TorchProducts(kernel) if backend == "torch" or device != "cpu" else CpuProducts(kernel)


@torch.no_grad()
def kernel_matmul(x: Tensor, z: Tensor, v: Tensor, kernel: str = "laplace", backend: str = "auto") -> Tensor:
    """Multiply by a kernel matrix without forming it: out[i] = Σⱼ k(|xᵢ - zⱼ|) v[j].

    Costs O(n m (d + t)) time and O((n + m)(d + t)) memory. The result carries no autograd history.

    Args:
        x: (n, d), float32 or float64. Divide x and z by the lengthscale first.
        z: (m, d), with the dtype and device of x.
        v: (m, t) or (m,), likewise.
        kernel: "laplace" is exp(-r), "rbf" is exp(-r²/2), or "matern32" or "matern52".
        backend: "cpu" for fused SIMD loops, "torch" for tiles on any device, or "auto" to choose by device.

    Returns:
        (n, t) or (n,), with the dtype and device of x.
    """
    for name, tensor in {"x": x, "z": z, "v": v}.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}. Convert it with torch.as_tensor.")
        if tensor.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"{name} has dtype {tensor.dtype}. Convert it to float32 or float64.")
        if (tensor.dtype, tensor.device) != (x.dtype, x.device):
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}, but x is {x.dtype} on {x.device}. "
                "Give all three one dtype and device."
            )
        if not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinite values. Remove or fill them.")
    if x.ndim != 2 or z.ndim != 2 or v.ndim not in (1, 2) or x.shape[1] != z.shape[1] or len(v) != len(z):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, z, v))
        raise ValueError(f"x, z and v must have shapes (n, d), (m, d) and (m, t). Got {shapes}.")
    products = products_for(kernel, backend, x.device.type)
    out = products.matmul(x, z, v if v.ndim == 2 else v[:, None]).to(x.dtype)
    return out if v.ndim == 2 else out[:, 0]
