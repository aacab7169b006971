"""The cards that work on a table's blocks, and how blocks reach them."""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from scalerfm_solvers._machine import find_devices, map_tensors, moved

T = TypeVar("T")


@dataclass(frozen=True)
class Cards:
    """Block i is worked on by card i mod their number.

    One thread serves them all, since launches return at once. But a copy between two cards waits
    for both, so they work together only if what they need is sent before a pass, and their results
    are combined after it.
    """

    names: tuple[str, ...]  # and not devices, so that a worker finds its own
    resident: bool  # whether blocks stay there between passes, or stream through on each

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return find_devices(self.names)

    def receive(self, block: T, number: int) -> T:
        devices = self.devices
        return upload(block, devices[number % len(devices)])

    def fold(self, results: Iterable[T], combine: Callable[[T, T], T]) -> T:
        """Each card combines its own blocks' results, and the first combines the cards'."""
        devices = self.devices
        totals: dict[int, T] = {}
        for card, result in zip(itertools.cycle(range(len(devices))), results):
            totals[card] = combine(totals[card], result) if card in totals else result
        return functools.reduce(combine, moved(list(totals.values()), devices[0]))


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
            # Otherwise its memory could go to the next block while it is still being read.
            there.record_stream(working)
            return there

        if (uploaded := map_tensors(block, copy)) is block:
            return block
        # The host stays at most two blocks ahead, or waiting blocks would fill the card.
        if self._earlier_work is not None:
            self._earlier_work.synchronize()
        self._earlier_work = working.record_event()
        working.wait_stream(self._stream)
        return uploaded


_copy_stream = functools.cache(_CopyStream)
