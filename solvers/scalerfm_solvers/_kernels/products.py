"""Kernel products: the choice of back end, and the sharing of rows between devices."""

import functools
import operator
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from scalerfm_solvers._kernels.backend import Backend
from scalerfm_solvers._kernels.cpu.products import CpuProducts
from scalerfm_solvers._kernels.keops.loading import KeopsError, load_keops
from scalerfm_solvers._kernels.keops.products import KeopsProducts
from scalerfm_solvers._kernels.profiles import KERNELS
from scalerfm_solvers._kernels.torch_products import TorchProducts
from scalerfm_solvers._kernels.triton.launching import TritonError
from scalerfm_solvers._kernels.triton.products import TritonProducts, require_triton
from scalerfm_solvers._machine import HOST, find_devices, joined, naming_card_errors, over_chunks, own_threads, warn

BACKENDS = ("auto", "cpu", "torch", "keops", "triton")
_TORCH_ROWS = 1_024

_choosing = threading.Lock()  # so that threads do not each try, and warn

T = TypeVar("T")


@dataclass(frozen=True)
class Products:
    """A `Backend` over any number of devices. It holds only names, so a worker resolves "auto" for itself.

    Rows that lie on a card are worked on there. Rows on the host are shared between the devices.
    """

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
                "Use device='cpu', or backend='auto', 'triton', 'keops' or 'torch'."
            )

    @property
    def used_names(self) -> tuple[str, ...]:
        return ("cpu",) if (self.backend, self.device_names) == ("cpu", ("auto",)) else self.device_names

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return find_devices(self.used_names)

    @property
    def device(self) -> torch.device:
        """For the work that cannot be shared, such as a factorisation."""
        return self.devices[0]

    @property
    def on_host(self) -> bool:
        """Whether the package's own threads share the work, as opposed to one or more devices."""
        return self.devices == (HOST,)

    def check(self) -> None:
        """Fail now if a device or the back end cannot be used."""
        for device in self.devices:
            self._backend(device)

    def matrix(self, x: Tensor, z: Tensor) -> Tensor:
        return joined(self.share_rows(lambda own, x: own.matrix(x, z), x))

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        return joined(self.share_rows(lambda own, x: own.matmul(x, z, v), x))

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        return _summed(self.share_rows(lambda own, x, y, weight: own.normal(x, z, v, y, weight), x, y, weight))

    def gram(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        return _summed(self.share_rows(lambda own, x, weight: own.gram(x, z, weight), x, weight, whole=True))

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        return joined(self.share_rows(lambda own, x: own.gradient(x, z, v), x))

    def on_card(self, device: torch.device) -> TorchProducts:
        """The back end of a card."""
        if self.backend == "triton":
            require_triton(device)
            return TritonProducts(self.kernel, device)
        if self.backend == "keops":
            load_keops(device)
            return KeopsProducts(self.kernel, device)
        if self.backend == "torch" or device == HOST:  # a list of cards may have the host among them
            return TorchProducts(self.kernel, device)
        with _choosing:
            return _best_backend(self.devices)(self.kernel, device)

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

    def share_rows(self, work: Callable[..., T], *by_row: Tensor, whole: bool = False) -> list[T]:
        """``work`` gets a back end, and its share of each tensor's rows."""
        n, lying_on = len(by_row[0]), by_row[0].device
        if lying_on != HOST:
            return [work(self._backend(lying_on), *by_row)]
        backends = {device: self._backend(device) for device in self.devices}

        def share(device: torch.device, rows: slice) -> T:
            return work(backends[device], *(each[rows] for each in by_row))

        if self.backend == "torch" and self.on_host and n and not whole:  # torch itself has one thread
            return over_chunks(functools.partial(share, HOST), n, _TORCH_ROWS)
        return self.on_each_device(n, share)

    def _backend(self, device: torch.device) -> Backend:
        return CpuProducts(self.kernel) if device == HOST and self.backend in ("auto", "cpu") else self.on_card(device)


ON_HOST = Products("laplace")  # for a small index, which needs no kernel and no card


@functools.cache
def _best_backend(devices: tuple[torch.device, ...]) -> Callable[[str, torch.device], TorchProducts]:
    """Triton, or else KeOps, or else torch, with one warning that says why the better ones were passed over."""
    cards = [device for device in devices if device != HOST]
    try:
        for card in cards:
            require_triton(card)
        return TritonProducts
    except TritonError as error:
        why_not_triton = error
    try:
        for card in cards:
            load_keops(card)
    except KeopsError as why_not_keops:
        warn(f"Falling back on backend='torch'. {why_not_triton} {why_not_keops}")
        return TorchProducts
    warn(f"Falling back on backend='keops'. {why_not_triton}")
    return functools.partial(KeopsProducts, only_narrow=True)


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
        backend: "cpu" for fused SIMD loops, "triton" for fused GPU kernels, "keops" for lazy tensors, "torch" for
            tiles on any device, or "auto" to choose by device and shape.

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
    with own_threads(), naming_card_errors():
        out = products.matmul(x, z, v if v.ndim == 2 else v[:, None]).to(x.dtype)
    return out if v.ndim == 2 else out[:, 0]
