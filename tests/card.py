"""A stand-in for a GPU: tensors that claim torch's meta device, but hold real numbers.

As on a card, mixing them with CPU tensors is an error, and so is handing them to NumPy. Plain meta tensors
would stop at the first branch on a value; these let a whole fit run, and be compared with the CPU's.
"""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

NAME = "meta"
aten = torch.ops.aten


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=NAME, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {}, Counter())


def run(operation, args, kwargs, seen):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    target, involved = kwargs.get("device"), any(isinstance(each, OnCard) for each in tensors)
    if not involved and target != torch.device(NAME):
        return operation(*args, **kwargs)
    stray = [each for each in tensors if not isinstance(each, OnCard) and each.ndim]
    if involved and stray and operation is not aten.copy_.default:
        raise RuntimeError(f"{operation} mixes the card with a CPU tensor of shape {tuple(stray[0].shape)}")

    seen[operation.overloadpacket.__name__] += 1
    plain_args, plain_kwargs = tree_map(lambda each: each.held if isinstance(each, OnCard) else each, (args, kwargs))
    out = operation(*plain_args, **plain_kwargs | ({"device": torch.device("cpu")} if target else {}))
    if target == torch.device("cpu") or (operation is aten.copy_.default and not isinstance(args[0], OnCard)):
        return out
    if operation._schema.is_mutable and isinstance(out, torch.Tensor) and out is plain_args[0]:
        return args[0]
    out = tree_map(lambda each: OnCard(each) if isinstance(each, torch.Tensor) else each, out)
    return return_and_correct_aliasing(operation, args, kwargs, out) if operation.is_view else out


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {}, self.seen)


class Shortcuts(TorchFunctionMode):
    """For the few calls in which torch treats the meta device specially."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        on_card = bool(args) and isinstance(args[0], OnCard)
        if on_card and function is torch.Tensor.new_tensor:
            return args[0].held.new_tensor(*args[1:], **kwargs or {}).to(NAME)
        if on_card and function is torch.Tensor.tolist:
            return args[0].held.tolist()
        return function(*args, **kwargs or {})


@contextmanager
def emulated():
    """Yields the count of each operation that ran on the card."""
    with Shortcuts(), Operations() as mode:
        yield mode.seen
