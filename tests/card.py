"""A stand-in for GPUs: tensors that claim torch's meta device, but hold real numbers.

As on a card, mixing them with CPU tensors or another card's is an error, and so is handing them to NumPy. Plain meta
tensors would stop at the first branch on a value; these let a whole fit run, and be compared with the CPU's. Triton's
kernels run on them in its interpreter.

The emulation counts what makes a real card slow: operations, views among them; waits, in which the host needs a
result and the card runs dry; and copies.
"""

import math
import os
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)

from scalerfm._runtime import Progress
from scalerfm_solvers._kernels import checks, products
from scalerfm_solvers._kernels.triton import products as triton_products
from scalerfm_solvers._kernels.triton.launching import triton_installed
from scalerfm_solvers._machine import card_memory, fallback

NAME = "meta"
PAIR = ["meta:0", "meta:1"]
NEEDS_CUDA = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]
FAILURE = "CUDA error: an illegal memory access was encountered"
HOST = torch.device("cpu")
aten = torch.ops.aten

# Scalar reads; results whose shape depends on the values; and routines that read their own error codes.
WAITING = {
    "_local_scalar_dense",
    "equal",
    "is_nonzero",
    "nonzero",
    "_unique2",
    "bincount",
    "masked_select",
}
WAITING |= {"_linalg_check_errors", "_linalg_eigh"}


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, card):
        layout = {
            "strides": held.stride(),
            "storage_offset": held.storage_offset(),
            "dtype": held.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, device=NAME, dispatch_device=card.index is not None, **layout
        )
        tensor.held = held
        tensor.card = card
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return Ledger().run(operation, args, kwargs or {})


class Ledger:
    """The counts of each stage of a fit, and the card's rules."""

    def __init__(self, largest=math.inf, fails_in=None):
        self.largest = largest  # bytes of one tensor, beyond which the card is out of memory
        self.fails_in = fails_in  # a stage, from whose first operation on the card stays broken
        self.broken = False
        self.stage = "Other"
        self.stages = defaultdict(Counter)
        self.operations = Counter()  # by name
        self.by_card = Counter()  # the bytes of the results on each

    @property
    def total(self):
        return sum(self.stages.values(), Counter())

    def count(self, name, **amounts):
        self.operations[name] += 1
        self.stages[self.stage].update(operations=1, **amounts)

    def run(self, operation, args, kwargs):
        if operation is torch.ops.prim.device.default:
            return args[0].card
        tensors = tensors_in([*args, *kwargs.values()])
        target = kwargs.get("device")
        cards = {each.card for each in tensors if isinstance(each, OnCard)}
        if not cards and (target is None or target.type != NAME):
            return operation(*args, **kwargs)
        self.broken |= self.stage == self.fails_in
        if self.broken:
            raise RuntimeError(FAILURE)
        if operation is aten.copy_.default:
            target = place_of(args[0])
        elif len(cards) > 1:
            raise RuntimeError(f"{operation} mixes two cards")
        elif cards and (
            stray := [each for each in tensors if not isinstance(each, OnCard) and each.ndim]
        ):
            raise RuntimeError(
                f"{operation} mixes the card with a CPU tensor of shape {tuple(stray[0].shape)}"
            )

        plain = {name: unwrapped(value) for name, value in kwargs.items()}
        out = operation(
            *unwrapped(args), **plain | ({"device": HOST} if "device" in kwargs else {})
        )
        target = target or cards.pop()
        self.count(operation.overloadpacket.__name__, **costs(operation, args, target, out))
        if (
            operation._schema.is_mutable
            and isinstance(out, torch.Tensor)
            and out is unwrapped(args[0])
        ):
            return args[0]
        if target == HOST:
            return out
        if operation.is_view:
            return return_and_correct_aliasing(operation, args, kwargs, wrapped(out, target))
        self.by_card[target] += (
            size := max((each.nbytes for each in tensors_in([out])), default=0)
        )
        if size > self.largest:
            self.operations["out of memory"] += 1
            raise torch.cuda.OutOfMemoryError(f"Tried to allocate {size:,} bytes")
        return wrapped(out, target)


def costs(operation, args, target, out):
    name = operation.overloadpacket.__name__
    if name in ("_to_copy", "copy_") and (source := place_of(args[name == "copy_"])) != target:
        if target == HOST:
            return {"waits": 1}
        return (
            {"uploads": 1, "uploaded bytes": out.nbytes}
            if source == HOST
            else {"crossed bytes": out.nbytes}
        )
    masked = name.startswith("index") and any(
        each.dtype == torch.bool for each in tensors_in(args[1:2])
    )
    return {"waits": 1} if masked or name in WAITING else {}


def place_of(tensor):
    return tensor.card if isinstance(tensor, OnCard) else HOST


def tensors_in(values):
    flat = (
        each for value in values for each in (value if isinstance(value, list | tuple) else [value])
    )
    return [each for each in flat if isinstance(each, torch.Tensor)]


def unwrapped(value):
    if isinstance(value, list | tuple):
        return [unwrapped(each) for each in value]
    return value.held if isinstance(value, OnCard) else value


def wrapped(value, card):
    if isinstance(value, list | tuple):
        return type(value)(wrapped(each, card) for each in value)
    return OnCard(value, card) if isinstance(value, torch.Tensor) else value


class Operations(TorchDispatchMode):
    def __init__(self, ledger):
        super().__init__()
        self.ledger = ledger

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first operation would import torch's compiler, which takes seconds

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return self.ledger.run(operation, args, kwargs or {})


class Shortcuts(TorchFunctionMode):
    """For the few calls in which torch treats the meta device specially."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        on_card = bool(args) and isinstance(args[0], OnCard)
        if on_card and function is torch.Tensor.new_tensor:
            return args[0].held.new_tensor(*args[1:], **kwargs or {}).to(args[0].card)
        if on_card and function is torch.Tensor.tolist:
            return args[0].cpu().tolist()
        return function(*args, **kwargs or {})


@contextmanager
def emulated(largest=math.inf, fails_in=None, as_auto=False, spare_bytes=1 << 30):
    """Yields the `Ledger`.

    Args:
        largest: The most bytes that a tensor on a card may have.
        fails_in: The stage in which the card breaks.
        as_auto: Whether it is the card that `device="auto"` finds.
        spare_bytes: The free memory that it reports, from which blocks of work are sized.
    """
    ledger = Ledger(largest, fails_in)
    submit = ThreadPoolExecutor.submit
    stage = Progress.stage

    def in_the_emulation(function, *arguments, **options):
        with Shortcuts(), Operations(ledger):
            return function(*arguments, **options)

    @contextmanager
    def named_stage(progress, name, *arguments, **options):
        with (
            patch.object(ledger, "stage", name),
            stage(progress, name, *arguments, **options) as advance,
        ):
            yield advance

    with ExitStack() as stack:
        # torch's modes belong to one thread.
        stack.enter_context(
            patch.object(
                ThreadPoolExecutor,
                "submit",
                lambda pool, *a, **k: submit(pool, in_the_emulation, *a, **k),
            )
        )
        stack.enter_context(patch.object(Progress, "stage", named_stage))
        stack.enter_context(patch.object(card_memory, "_UNKNOWN_BYTES", spare_bytes))
        if as_auto:
            stack.enter_context(reporting(NAME))
        stack.enter_context(interpreting(ledger))
        stack.enter_context(Shortcuts())
        stack.enter_context(Operations(ledger))
        yield ledger


@contextmanager
def reporting(name):
    """`device="auto"` finds this card, and what it learns of it is forgotten afterwards."""
    with (
        patch.object(fallback, "reported_card", lambda: name),
        patch.object(fallback, "_failed", threading.Event()),
    ):
        yield


@contextmanager
def untried():
    """What is known of the back ends is set aside, and what is learned of them is then forgotten."""
    caches = products._best_backend, triton_products._fault
    with (
        ExitStack() as stack,
        patch.object(checks, "_passed", set()),
        patch.object(products, "_rejected", {}),
    ):
        for cache in caches:
            cache.cache_clear()
            stack.callback(cache.cache_clear)
        yield


def emulated_for(devices):
    """A real card is left alone, and its ledger stays empty."""
    return emulated() if devices[0].startswith(NAME) else nullcontext(Ledger())


@contextmanager
def interpreting(ledger):
    """A Triton kernel gets the numbers that its arguments hold, and counts as one operation."""
    if not (triton_installed() and os.environ.get("TRITON_INTERPRET")):
        yield
        return
    from triton.runtime.interpreter import GridExecutor

    run = GridExecutor.__call__

    def launch(executor, *arguments, **constants):
        if len(places := set(map(place_of, tensors_in(arguments)))) > 1:
            raise RuntimeError(f"A Triton kernel mixes {places}")
        ledger.count(f"triton {executor.fn.__name__}")
        with _disable_current_modes():
            run(executor, *unwrapped(arguments), **constants)

    with patch.object(GridExecutor, "__call__", launch):
        yield
