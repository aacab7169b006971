"""Importing and launching the Triton kernels.

Triton comes with CUDA builds of torch, and nothing else needs it, so it is imported on first use.
"""

import importlib
import importlib.util
import threading
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from scalerfm_solvers._kernels.checks import BackendError
from scalerfm_solvers._machine import is_card_error

# The interpreter has one state for all threads, and a real launch returns at once.
_launching = threading.Lock()


class TritonError(BackendError):
    """Triton is missing, cannot compile or run here, or has given a wrong number."""

    library = "Triton"


def triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def kernels() -> Any:
    return importlib.import_module("scalerfm_solvers._kernels.triton.kernels")


def interpreted() -> bool:
    """Whether ``TRITON_INTERPRET=1`` has made the kernels slow NumPy code that runs anywhere."""
    return not isinstance(kernels().matmul, importlib.import_module("triton").JITFunction)


def has_tensor_cores(device: torch.device) -> bool:
    """Triton makes no code for those of a card below capability 8.0."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def launch(name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run the kernel of this name, on the first argument's device."""
    first = arguments[0]
    on_device = torch.cuda.device(first.device) if first.is_cuda else nullcontext()
    kernel = getattr(kernels(), name)[grid]
    try:
        # The kernels let a distance overflow, which the interpreter would warn of.
        with _launching, on_device, np.errstate(over="ignore"):
            kernel(*arguments, **constants, enable_fp_fusion=True)
    except Exception as error:  # its compiler, the C compiler and the driver each have their own
        if is_card_error(error):
            raise
        raise TritonError.of(first.device, f"its {name} {raised(error)}") from error


def raised(error: BaseException) -> str:
    """A compiler's message is long, and ends with the reason."""
    last_line = (str(error).strip() or "no reason given").splitlines()[-1].rstrip(".")
    return f"raised {type(error).__name__} ({last_line})"
