"""Kernel products: the choice of back end, and the sharing of rows between devices."""

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from scalerfm_solvers._kernels.backend import Backend
from scalerfm_solvers._kernels.checks import BackendError
from scalerfm_solvers._kernels.cpu.products import CpuProducts
from scalerfm_solvers._kernels.keops.loading import KeopsError, load_keops
from scalerfm_solvers._kernels.keops.products import KeopsProducts
from scalerfm_solvers._kernels.profiles import KERNELS
from scalerfm_solvers._kernels.torch_products import TorchProducts
from scalerfm_solvers._kernels.triton.launching import TritonError
from scalerfm_solvers._kernels.triton.products import TritonProducts, require_triton
from scalerfm_solvers._machine import (
    AUTO,
    HOST,
    find_devices,
    joined,
    or_on_cores,
    over_chunks,
    own_threads,
    warn,
)

BACKENDS = ("auto", "cpu", "torch", "keops", "triton")
_TORCH_ROWS = 1_024  # of one thread's task, when torch works on the host: arbitrary

_choosing = threading.Lock()  # so that threads do not each try, and warn
# Why a back end that started well on these devices is no longer used, by its kind of error.
_rejected: dict[tuple[tuple[torch.device, ...], type[BackendError]], str] = {}

A = TypeVar("A")
T = TypeVar("T")


@dataclass(frozen=True)
class Products:
    """A `Backend` over any number of devices.

    Rows that lie on a card are worked on there. Rows on the host are shared between the devices.
    This holds only names, so a worker resolves "auto" for itself.
    """

    kernel: str
    backend: str = "auto"
    device_names: tuple[str, ...] = ("cpu",)

    def __post_init__(self) -> None:
        if self.kernel not in KERNELS:
            raise ValueError(f"kernel={self.kernel!r} is not known. Use one of {KERNELS}.")
        if self.backend not in BACKENDS:
            raise ValueError(f"backend={self.backend!r} is not known. Use one of {BACKENDS}.")
        names_a_card = not all(name.startswith(("cpu", "auto")) for name in self.device_names)
        if self.backend == "cpu" and names_a_card:
            raise ValueError(
                f"backend='cpu' cannot run on {', '.join(self.device_names)}. "
                "Use device='cpu', or backend='auto', 'triton', 'keops' or 'torch'."
            )

    @property
    def used_names(self) -> tuple[str, ...]:
        """The devices' names. The SIMD back end cannot use a card, so for it "auto" is the host."""
        if self.backend == "cpu" and self.device_names == AUTO:
            return ("cpu",)
        return self.device_names

    @property
    def may_use_cores(self) -> bool:
        """Whether the work may leave a card: neither a device nor a card's own back end is named."""
        return self.used_names == AUTO and self.backend != "triton"

    def with_fallback(self, work: Callable[[A], T]) -> Callable[[A], T]:
        """The same work, which is done again on the cores if it may be, and the card fails."""
        return functools.partial(_with_fallback, work) if self.may_use_cores else work

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return find_devices(self.used_names)

    @property
    def device(self) -> torch.device:
        """The first device, which does the work that cannot be shared, such as a factorisation."""
        return self.devices[0]

    @property
    def on_host(self) -> bool:
        """Whether the host is the only device, so that the package's own threads share the work.

        A list of devices may start with the host, so this says more than ``device == HOST``.
        """
        return self.devices == (HOST,)

    def check(self) -> None:
        """Fail now if a device or the back end cannot be used."""
        for device in self.devices:
            self._backend(device)

    def matrix(self, x: Tensor, z: Tensor) -> Tensor:
        return joined(self.share_rows(lambda backend, x: backend.matrix(x, z), x))

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        return joined(self.share_rows(lambda backend, x: backend.matmul(x, z, v), x))

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        def share(backend: Backend, x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
            normal = backend.normal if v.ndim == 1 else backend.normal_of_several
            return normal(x, z, v, y, weight)

        return _summed(self.share_rows(share, x, y, weight))

    def gram(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        def share(backend: Backend, x: Tensor, weight: Tensor) -> Tensor:
            return backend.gram(x, z, weight)

        return _summed(self.share_rows(share, x, weight, whole=True))

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        return joined(self.share_rows(lambda backend, x: backend.gradient(x, z, v), x))

    def on_card(self, device: torch.device) -> TorchProducts:
        """The back end of a card, or of the host where the SIMD loops do not serve."""
        if self.backend == "triton":
            require_triton(device)
            return TritonProducts(self.kernel, device)
        if self.backend == "keops":
            load_keops(device)
            return KeopsProducts(self.kernel, device)
        if self.backend == "torch":
            return TorchProducts(self.kernel, device)
        if self.backend not in ("auto", "cpu"):
            raise NotImplementedError(f"backend={self.backend!r} has no case in Products.on_card.")
        if device == HOST:  # a list of cards may have the host among them
            return TorchProducts(self.kernel, device)
        with _choosing:
            return _best_backend(self.devices)(self.kernel, device)

    def stepping_down(self, work: Callable[[], T]) -> T:
        """Under "auto", work whose back end fails or is found wrong is done again by the next.

        ``work`` must get its back end from `on_card` each time.
        """
        while True:
            try:
                return work()
            except BackendError as error:
                if self.backend != "auto":
                    raise
                _reject(self.devices, error)

    def on_each_device(self, n: int, work: Callable[[torch.device, slice], T]) -> list[T]:
        """Give each device an equal share of ``range(n)``, and a thread, so all work at once."""
        devices = self.devices[: max(n, 1)]
        if len(devices) == 1:
            return [work(devices[0], slice(0, n))]
        grad_enabled = torch.is_grad_enabled()  # each thread has a setting of its own

        def share(place: int) -> T:
            start = place * n // len(devices)
            stop = (place + 1) * n // len(devices)
            with own_threads(1), torch.set_grad_enabled(grad_enabled):
                return work(devices[place], slice(start, stop))

        with ThreadPoolExecutor(len(devices)) as pool:
            # With the caller's context, a warning from a thread still finds its way off a worker.
            shares = [pool.submit(copy_context().run, share, each) for each in range(len(devices))]
            return [each.result() for each in shares]

    def share_rows(self, work: Callable[..., T], *by_row: Tensor, whole: bool = False) -> list[T]:
        """The results of ``work`` on consecutive shares of the rows.

        Args:
            work: Gets a back end, and its share of each tensor.
            by_row: Tensors of one length, on one device.
            whole: Give a device's rows to one call, because each call's result is large.
        """
        n = len(by_row[0])
        source = by_row[0].device

        def on(device: torch.device, tensors: Sequence[Tensor]) -> T:
            return self.stepping_down(lambda: work(self._backend(device), *tensors))

        if source != HOST:
            return [on(source, by_row)]

        def share(device: torch.device, rows: slice) -> T:
            return on(device, [each[rows] for each in by_row])

        needs_threads = self.backend == "torch" and self.on_host  # torch itself has one thread
        if needs_threads and n > 0 and not whole:
            return over_chunks(functools.partial(share, HOST), n, _TORCH_ROWS)
        return self.on_each_device(n, share)

    def _backend(self, device: torch.device) -> Backend:
        if device == HOST and self.backend in ("auto", "cpu"):
            return CpuProducts(self.kernel)
        return self.on_card(device)


ON_HOST = Products("laplace")  # for a small index, which needs no kernel and no card


@functools.cache
def _best_backend(
    devices: tuple[torch.device, ...],
) -> Callable[[str, torch.device], TorchProducts]:
    """Triton, or else KeOps, or else torch, with one warning that says why a better one failed."""
    cards = [device for device in devices if device != HOST]
    try:
        _require_trusted(devices, TritonError)
        for card in cards:
            require_triton(card)
        return TritonProducts
    except TritonError as error:
        why_not_triton = error
    try:
        _require_trusted(devices, KeopsError)
        for card in cards:
            load_keops(card)
    except KeopsError as why_not_keops:
        warn(f"Falling back on backend='torch'. {why_not_triton} {why_not_keops}")
        return TorchProducts
    warn(f"Falling back on backend='keops'. {why_not_triton}")
    return functools.partial(KeopsProducts, only_narrow=True)


def _reject(devices: tuple[torch.device, ...], error: BackendError) -> None:
    """Several threads may find one fault, and only the first has `_best_backend` choose again."""
    with _choosing:
        if (devices, type(error)) not in _rejected:
            _rejected[devices, type(error)] = str(error)
            _best_backend.cache_clear()


def _require_trusted(devices: tuple[torch.device, ...], kind: type[BackendError]) -> None:
    if (devices, kind) in _rejected:
        raise kind(_rejected[devices, kind])


def _with_fallback(work: Callable[[A], T], argument: A) -> T:
    return or_on_cores(functools.partial(work, argument))


def _summed(parts: list[Tensor]) -> Tensor:
    return functools.reduce(operator.add, parts)
