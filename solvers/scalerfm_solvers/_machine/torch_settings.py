"""Setting aside whatever state a notebook has left torch in, for the length of a call."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from scalerfm_solvers._machine.devices import HOST
from scalerfm_solvers._machine.shared_setting import SharedSetting


@contextmanager
def plain_torch() -> Iterator[None]:
    """No gradients, inference mode, autocast or TF32, and new tensors in float32 on the host.

    The default dtype and the precision of products are process-wide, so they return to the user's
    when the last of any overlapping calls ends. The rest belongs to the calling thread.
    """
    with _process_settings, ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.cuda.is_available():
            stack.enter_context(torch.autocast("cuda", enabled=False))
        if torch.get_default_device() != HOST:
            stack.enter_context(HOST)
        yield


@contextmanager
def _plain_process() -> Iterator[None]:
    with ExitStack() as undo:
        if (dtype := torch.get_default_dtype()) != torch.float32:
            undo.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        _use_full_precision(undo)
        yield


_process_settings = SharedSetting(_plain_process)


def _use_full_precision(undo: ExitStack) -> None:
    """Make float32 products exact, through both of torch's interfaces.

    torch 2.9 added a switch for each back end to the single old one. While the two disagree, it
    refuses to read the old one, and a CUDA product raises.
    """
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):
        switches = backends.cuda.matmul, backends.mkldnn.matmul
        if all(switch.fp32_precision in ("none", "ieee") for switch in switches):
            return
        for switch in switches:
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "ieee"
    if (precision := torch.get_float32_matmul_precision()) != "highest":
        undo.callback(torch.set_float32_matmul_precision, precision)
        torch.set_float32_matmul_precision("highest")
