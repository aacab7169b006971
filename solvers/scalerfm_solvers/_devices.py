"""Devices. The host keeps the rows and the model; a device gets one block of work at a time."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

T = TypeVar("T")

HOST = torch.device("cpu")


def device_names(device: Any) -> tuple[str, ...]:
    """From "auto", a device, or a list of them. Whether they exist is checked in the process that uses them."""
    given = list(device) if isinstance(device, Sequence) and not isinstance(device, str) else [device]
    try:
        if given:
            return ("auto",) if given == ["auto"] else tuple(str(_named(each)) for each in given)
    except (RuntimeError, TypeError):
        pass
    raise ValueError(
        f"device={device!r} is not valid. It must be 'auto', a device such as 'cuda:0', or a list of them."
    )


def _named(device: Any) -> torch.device:
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


@functools.cache
def find_devices(names: tuple[str, ...]) -> tuple[torch.device, ...]:
    if names == ("auto",):
        return (torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else HOST,)
    for name in names:
        try:
            float(torch.ones(1, dtype=torch.float64, device=name).sum())
        except (RuntimeError, TypeError, AssertionError, ImportError) as error:
            raise ValueError(
                f"device={name!r} cannot be used: it must exist and compute in float64. Use device='cpu' or 'auto'. "
                f"torch says: {str(error).splitlines()[0]}"
            ) from error
    return tuple(HOST if name.startswith("cpu") else torch.device(name) for name in names)


def spare_bytes(device: torch.device) -> int:
    """What a block of work may take. A card that gives no figure is taken to have 1 GB."""
    if device.type != "cuda":
        return 1 << 30
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + unused)


def moved(value: T, device: torch.device) -> T:
    """A tensor, or a tuple or a dataclass of them, on a device. Gradients flow back through the copy."""
    if isinstance(value, Tensor):
        return cast(T, value.to(device))
    if isinstance(value, tuple):
        items = [moved(item, device) for item in value]
        return cast(T, type(value)(*items) if hasattr(value, "_fields") else tuple(items))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: moved(getattr(value, field.name), device) for field in dataclasses.fields(value)}
        return cast(T, type(value)(**fields))
    return value


@contextmanager
def plain_torch() -> Iterator[None]:
    """Set aside whatever a notebook has left on: inference mode, autocast, TF32, another default dtype or device."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device() != HOST:
            stack.enter_context(HOST)
        if (dtype := torch.get_default_dtype()) != torch.float32:
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        _restore_precision(stack)
        yield


def _restore_precision(stack: ExitStack) -> None:
    """torch 2.9 replaced one switch by one for each back end, and refuses to read the old after a use of the new."""
    if not hasattr(torch.backends, "fp32_precision"):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        return
    backends: Any = torch.backends
    if all(each.matmul.fp32_precision in ("none", "ieee") for each in (backends.cuda, backends.mkldnn)):
        return
    before = [(each.matmul, each.matmul.fp32_precision) for each in (backends.cuda, backends.mkldnn)]
    for switch, precision in before:
        stack.callback(setattr, switch, "fp32_precision", precision)
        switch.fp32_precision = "ieee"
    # Both interfaces must agree, or a CUDA product raises.
    stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
