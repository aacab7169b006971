"""The cards that work on a table's blocks, and how blocks reach them."""

import functools
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from scalerfm_solvers._devices import find_devices, map_tensors, moved

T = TypeVar("T")


@dataclass(frozen=True)
class Cards:
    """Block i is worked on by card i mod their number. This holds only names, so a worker finds its own cards.

    One thread serves them all: a pass reads nothing back, so its launches return at once and the cards work together.
    """

    names: tuple[str, ...]
    resident: bool  # whether blocks stay there between passes, or stream through on each

    @property
    def first(self) -> torch.device:
        """Where the blocks' results are combined."""
        return find_devices(self.names)[0]

    def receive(self, block: T, number: int) -> T:
        devices = find_devices(self.names)
        return upload(block, devices[number % len(devices)])


def upload(block: T, device: torch.device) -> T:
    """As `moved`. To a CUDA device, the copy runs beside the work on the block before."""
    return _copy_stream(device).upload(block) if device.type == "cuda" else moved(block, device)


class _CopyStream:
    """Copies from pinned memory, on a CUDA stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._earlier_work: Any = None

    def upload(self, block: T) -> T:
        working = torch.cuda.current_stream(self._device)

        def copy(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu:
                return tensor.to(self._device)
            with torch.cuda.stream(self._stream):
                there = tensor.contiguous().pin_memory().to(self._device, non_blocking=True)
            there.record_stream(working)  # or its memory could go to the next block while it is still being read
            return there

        if (uploaded := map_tensors(block, copy)) is block:
            return block
        # The host stays at most two blocks ahead, or it would fill the card with blocks that wait their turn.
        if self._earlier_work is not None:
            self._earlier_work.synchronize()
        self._earlier_work = working.record_event()
        working.wait_stream(self._stream)
        return uploaded


_copy_stream = functools.cache(_CopyStream)
