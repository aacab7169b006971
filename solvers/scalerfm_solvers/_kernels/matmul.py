"""The public kernel product, and the checks of its arguments."""

import torch
from torch import Tensor

from scalerfm_solvers._kernels.products import Products
from scalerfm_solvers._machine import naming_card_errors, own_threads


@torch.no_grad()
def kernel_matmul(
    x: Tensor,
    z: Tensor,
    v: Tensor,
    kernel: str = "laplace",
    backend: str = "auto",
) -> Tensor:
    """Multiply by a kernel matrix without forming it: out[i] = Σⱼ k(|xᵢ - zⱼ|) v[j].

    Costs O(n m (d + t)) time and O((n + m)(d + t)) memory. The result carries no autograd history.

    Args:
        x: (n, d), float32 or float64. Divide x and z by the lengthscale first.
        z: (m, d), with the dtype and device of x.
        v: (m, t) or (m,), likewise.
        kernel: "laplace" is exp(-r), "rbf" is exp(-r²/2), or "matern32" or "matern52".
        backend: "cpu" for fused SIMD loops, "triton" for fused GPU kernels, "keops" for lazy
            tensors, "torch" for tiles on any device, or "auto" to choose by device and shape.

    Returns:
        (n, t) or (n,), with the dtype and device of x.
    """
    for name, tensor in {"x": x, "z": z, "v": v}.items():
        _check_tensor(name, tensor, x)
    _check_shapes(x, z, v)
    products = Products(kernel, backend, (str(x.device),))
    columns = v if v.ndim == 2 else v[:, None]
    with own_threads(), naming_card_errors():
        out = products.matmul(x, z, columns).to(x.dtype)
    return out if v.ndim == 2 else out[:, 0]


def _check_tensor(name: str, tensor: object, x: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}. Convert it with torch.as_tensor.")
    if tensor.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"{name} has dtype {tensor.dtype}. Convert it to float32 or float64.")
    if tensor.dtype != x.dtype or tensor.device != x.device:
        raise ValueError(
            f"{name} is {tensor.dtype} on {tensor.device}, but x is {x.dtype} on {x.device}. "
            "Give all three one dtype and device."
        )
    if not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite values. Remove or fill them.")


def _check_shapes(x: Tensor, z: Tensor, v: Tensor) -> None:
    right_axes = x.ndim == 2 and z.ndim == 2 and v.ndim in (1, 2)
    if not (right_axes and x.shape[1] == z.shape[1] and len(v) == len(z)):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, z, v))
        raise ValueError(f"x, z and v must have shapes (n, d), (m, d) and (m, t). Got {shapes}.")
