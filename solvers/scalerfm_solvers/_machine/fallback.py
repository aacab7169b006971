"""What `device="auto"` stands for: a card while it works, and the host's cores once it has failed.

Most errors of CUDA spoil the card for the rest of the process, so a failure is remembered until
`forget_failure`. A piece of work keeps the device that it began with, whatever other threads find.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch

from scalerfm_solvers._machine.card_memory import CardMemoryError
from scalerfm_solvers._machine.devices import HOST, UnusableDeviceError, named_devices
from scalerfm_solvers._machine.warnings import warn

AUTO = ("auto",)

_CARD_ERRORS = (
    CardMemoryError,
    torch.cuda.OutOfMemoryError,
    torch.cuda.CudaError,
    torch.cuda.DeferredCudaCallError,
    getattr(torch, "AcceleratorError", torch.cuda.CudaError),  # from torch 2.8 on
)
# The driver and its libraries raise a plain RuntimeError, which only its words tell from others.
_CARD_MESSAGES = re.compile(
    r"^(CUDA|HIP) [\w ]*(error|out of memory)"
    r"|^cusolver error|^NVML_|^\[KeOps\] Cuda error|^nvrtc: error"
    r"|from the 'CUDA' backend|_cuda\" not implemented"
)

_failed = threading.Event()
_chosen: ContextVar[torch.device | None] = ContextVar("the device of auto", default=None)

T = TypeVar("T")


def find_devices(names: tuple[str, ...]) -> tuple[torch.device, ...]:
    """The devices, each with its number, and ready for several threads to use."""
    return (_auto_device(),) if names == AUTO else named_devices(names)


def is_card_error(error: BaseException) -> bool:
    """Whether a card or its driver raised it, and not the data or the code on the host."""
    if isinstance(error, _CARD_ERRORS):
        return True
    return isinstance(error, RuntimeError) and _CARD_MESSAGES.search(str(error)) is not None


def or_on_cores(work: Callable[[], T], again: Callable[[], T] | None = None) -> T:
    """The result of work whose device is "auto". If the card fails, warn and do it on the cores.

    Args:
        work: Must have no effect before it ends, other than on caches.
        again: The same work, where it must itself tell workers to keep off their cards.
    """
    try:
        with _choosing(_auto_device()):
            return work()
    except Exception as error:
        if not is_card_error(error):
            raise
        _give_up(error)
    # The error has gone by now, and with it the frames that held the card's memory.
    with on_cores():
        return (again or work)()


@contextmanager
def on_cores() -> Iterator[None]:
    """Within this, "auto" is the host, and no card is started."""
    with _choosing(HOST):
        yield


def forget_failure() -> None:
    """Let "auto" try the card again, which may only have been short of memory."""
    _failed.clear()


def reported_card() -> str | None:
    """The name of the card that torch offers, which it may yet have no kernels for."""
    return "cuda" if torch.cuda.is_available() else None


def _auto_device() -> torch.device:
    if (chosen := _chosen.get()) is not None:
        return chosen
    if _failed.is_set() or (card := reported_card()) is None:
        return HOST
    try:
        return named_devices((card,))[0]
    except UnusableDeviceError as error:
        _give_up(error.__cause__ or error)
        return HOST


@contextmanager
def _choosing(device: torch.device) -> Iterator[None]:
    token = _chosen.set(device)
    try:
        yield
    finally:
        _chosen.reset(token)


def _give_up(error: BaseException) -> None:
    _failed.set()
    cause = error.__cause__ if isinstance(error, CardMemoryError) and error.__cause__ else error
    first_line = str(cause).strip().partition("\n")[0]
    warn(
        "The GPU failed, so the work is done on the CPU. Set device='cpu' to leave the GPU alone, "
        f"or device='cuda' to get the whole error. It was {type(cause).__name__}: {first_line}"
    )
