"""Kernel products: the choice of back end, and the sharing of rows between devices."""

import functools
import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from scalerfm_solvers._backend import Backend
from scalerfm_solvers._devices import HOST, find_devices
from scalerfm_solvers._keops import KeopsError, keops_installed, load_keops
from scalerfm_solvers._kernels import KERNELS
from scalerfm_solvers._local import Local
from scalerfm_solvers._products_cpu import CpuProducts
from scalerfm_solvers._products_keops import KeopsProducts
from scalerfm_solvers._products_torch import TorchProducts
from scalerfm_solvers._threads import over_chunks, own_threads
from scalerfm_solvers._warnings import warn

BACKENDS = ("auto", "cpu", "torch", "keops")
_TORCH_ROWS = 1_024

T = TypeVar("T")


@dataclass(frozen=True)
class Products:
    """A `Backend` over any number of devices. It holds only names, so a worker resolves "auto" for itself."""

    kernel: str
    backend: str = "auto"
    device_names: tuple[str, ...] = ("cpu",)

    def __post_init__(self) -> None:
        if self.kernel not in KERNELS:
            raise ValueError(f"kernel={self.kernel!r} is not known. Use one of {KERNELS}.")
        if self.backend not in BACKENDS:
            raise ValueError(f"backend={self.backend!r} is not known. Use one of {BACKENDS}.")
        if self.backend == "cpu" and not all(name.startswith(("cpu", "auto")) for name in self.device_names):
            raise ValueError(
                f"backend='cpu' cannot run on {', '.join(self.device_names)}. "
                "Use device='cpu', or backend='auto', 'torch' or 'keops'."
            )

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return (HOST,) if (self.backend, self.device_names) == ("cpu", ("auto",)) else find_devices(self.device_names)

    @property
    def device(self) -> torch.device:
        """For the work that cannot be shared, such as a factorisation."""
        return self.devices[0]

    def check(self) -> None:
        """Fail now if a device or the back end cannot be used."""
        self._shared(0, lambda own, rows: None)

    def matrix(self, x: Tensor, z: Tensor) -> Tensor:
        return _joined(self._shared(len(x), lambda own, rows: own.matrix(x[rows], z)))

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        return _joined(self._shared(len(x), lambda own, rows: own.matmul(x[rows], z, v)))

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        return _summed(self._shared(len(x), lambda own, rows: own.normal(x[rows], z, v, y[rows], weight[rows])))

    def gram(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        return _summed(self._shared(len(x), lambda own, rows: own.gram(x[rows], z, weight[rows]), whole=True))

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        return _joined(self._shared(len(x), lambda own, rows: own.gradient(x[rows], z, v)))

    def local(self, offsets: Tensor, noise: Tensor, y: Tensor) -> Local:
        parts = self._shared(len(y), lambda own, rows: own.local(offsets[rows], noise[rows], y[rows]))
        return Local(*(_joined(list(field)) for field in zip(*parts, strict=True)))

    def on_each_device(self, n: int, work: Callable[[torch.device, slice], T]) -> list[T]:
        """Give each device an equal share of ``range(n)``, and a thread, so that they all work at once."""
        devices, tracks = self.devices[: max(n, 1)], torch.is_grad_enabled()
        if len(devices) == 1:
            return [work(devices[0], slice(0, n))]

        def share(place: int) -> T:
            with torch.set_grad_enabled(tracks):
                return work(devices[place], slice(place * n // len(devices), (place + 1) * n // len(devices)))

        with ThreadPoolExecutor(len(devices)) as pool:
            return list(pool.map(share, range(len(devices))))

    def _shared(self, n: int, work: Callable[[Backend, slice], T], whole: bool = False) -> list[T]:
        backends = {device: _backend(self.kernel, self.backend, device) for device in self.devices}
        if self.backend == "torch" and self.devices == (HOST,) and n and not whole:  # torch itself has one thread
            return over_chunks(lambda rows: work(backends[HOST], rows), n, _TORCH_ROWS)
        return self.on_each_device(n, lambda device, rows: work(backends[device], rows))


ON_HOST = Products("laplace")  # for a small index, which needs no kernel and no card


def _backend(kernel: str, name: str, device: torch.device) -> Backend:
    if name == "keops":
        load_keops(device)
        return KeopsProducts(kernel, device)
    if name != "torch" and device == HOST:
        return CpuProducts(kernel)
    if name == "auto" and _keops_serves(device):
        return KeopsProducts(kernel, device, only_narrow=True)
    return TorchProducts(kernel, device)


@functools.cache
def _keops_serves(device: torch.device) -> bool:
    if not keops_installed():
        return False
    try:
        load_keops(device)
    except KeopsError as error:
        warn(f"Falling back on backend='torch'. {error}")
        return False
    return True


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _summed(parts: list[Tensor]) -> Tensor:
    return functools.reduce(operator.add, parts)


@torch.no_grad()
def kernel_matmul(x: Tensor, z: Tensor, v: Tensor, kernel: str = "laplace", backend: str = "auto") -> Tensor:
    """Multiply by a kernel matrix without forming it: out[i] = Σⱼ k(|xᵢ - zⱼ|) v[j].

    Costs O(n m (d + t)) time and O((n + m)(d + t)) memory. The result carries no autograd history.

    Args:
        x: (n, d), float32 or float64. Divide x and z by the lengthscale first.
        z: (m, d), with the dtype and device of x.
        v: (m, t) or (m,), likewise.
        kernel: "laplace" is exp(-r), "rbf" is exp(-r²/2), or "matern32" or "matern52".
        backend: "cpu" for fused SIMD loops, "torch" for tiles on any device, "keops" for lazy tensors, or "auto"
            to choose by device and shape.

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
    products = Products(kernel, backend, (str(x.device),))
    with own_threads():
        out = products.matmul(x, z, v if v.ndim == 2 else v[:, None]).to(x.dtype)
    return out if v.ndim == 2 else out[:, 0]
