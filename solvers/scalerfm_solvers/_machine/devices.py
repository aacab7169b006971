"""Devices: finding them, and moving tensors and records between them."""

import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

K = TypeVar("K")
T = TypeVar("T")

HOST = torch.device("cpu")

_FAILED_STARTS = (
    RuntimeError,
    TypeError,
    AssertionError,
    ImportError,
    torch.cuda.DeferredCudaCallError,
)

_first_use = threading.Lock()


class UnusableDeviceError(ValueError):
    """It does not exist, or cannot do the smallest piece of work."""


def device_names(device: Any) -> tuple[str, ...]:
    """From "auto", a device, or a list of them. Whether they exist is checked on use."""
    several = isinstance(device, Sequence) and not isinstance(device, str)
    given = list(device) if several else [device]
    with suppress(RuntimeError, TypeError):
        if given == ["auto"]:
            return ("auto",)
        if given:
            return tuple(str(_named(each)) for each in given)
    raise ValueError(
        f"device={device!r} is not valid. It must be 'auto', a device such as 'cuda:0', or a list of them."
    )


def _named(device: Any) -> torch.device:
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def named_devices(names: tuple[str, ...]) -> tuple[torch.device, ...]:
    """The devices of these names, none of which is "auto". Each is started at its first use."""
    if "cuda" in names and torch.cuda.is_available():  # the current one, which can change
        with _starting("cuda"):
            current = f"cuda:{torch.cuda.current_device()}"
        names = tuple(current if name == "cuda" else name for name in names)
    with _first_use:
        return _found(names)


@functools.cache
def _found(names: tuple[str, ...]) -> tuple[torch.device, ...]:
    return tuple(HOST if name.startswith("cpu") else _started(name) for name in names)


def _started(name: str) -> torch.device:
    """torch loads CUDA's linear algebra at its first use, which must be on one thread."""
    with _starting(name):
        factor, _ = torch.linalg.cholesky_ex(torch.ones(1, 1, dtype=torch.float64, device=name))
        float(factor.sum())
    return torch.device(factor.device)


@contextmanager
def _starting(name: str) -> Iterator[None]:
    try:
        yield
    except _FAILED_STARTS as error:
        first_line = str(error).strip().partition("\n")[0]
        raise UnusableDeviceError(
            f"device={name!r} cannot be used: it must exist and compute in float64. "
            f"Use device='cpu' or 'auto'. torch says: {first_line}"
        ) from error


def moved(value: T, device: torch.device) -> T:
    """A tensor, or any record of them, on a device. Gradients flow back through the copy."""
    return map_tensors(value, lambda tensor: tensor.to(device))


def tensor_bytes(value: object) -> int:
    """Of a tensor, or of all those in a record."""
    sizes = []

    def count(tensor: Tensor) -> Tensor:
        sizes.append(tensor.nbytes)
        return tensor

    map_tensors(value, count)
    return sum(sizes)


def map_tensors(value: T, function: Callable[[Tensor], Tensor]) -> T:
    return map_instances(value, Tensor, function)


def map_instances(value: T, kind: type[K], function: Callable[[K], K]) -> T:
    """Apply a function to each instance of a class inside tuples, lists and dataclasses.

    One in which nothing changes is returned itself, with its caches.
    """
    if isinstance(value, kind):
        return cast(T, function(value))
    if isinstance(value, tuple | list):
        items = [map_instances(item, kind, function) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return cast(T, type(value)(*items) if hasattr(value, "_fields") else type(value)(items))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        before = [getattr(value, name) for name in names]
        after = map_instances(before, kind, function)
        if after is not before:  # by name, since a record may take only keywords
            return cast(T, type(value)(**dict(zip(names, after, strict=True))))
    return value
