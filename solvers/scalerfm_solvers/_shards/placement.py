"""Putting shards on cards: whether they stay there, in what blocks, and what a pass sends them."""

import itertools
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import torch

from scalerfm_solvers._machine import HOST, find_devices, moved, spare_bytes, tensor_bytes
from scalerfm_solvers._shards.cards import Cards
from scalerfm_solvers._shards.rows import Rows
from scalerfm_solvers._shards.shards import Shards, in_blocks

# Of the cards' free memory. A quarter each is left for the embedded rows, the search and the work.
_RESIDENT_SHARE = 0.25
_JOINED_BLOCKS = 32  # 2 million rows; arbitrary, but meant to be far more work than their launches

B = TypeVar("B")
T = TypeVar("T")


def placed(
    shards: Shards[B],
    device_names: tuple[str, ...],
    join: Callable[[list[B]], B] | None = None,
) -> Shards[B]:
    """The shards on these devices: uploaded once if they fit there, and otherwise on every pass.

    Blocks that stay are made larger with ``join``, since each costs every pass its own launches.
    They stay small where the host lacks the memory for a large one to come back.
    """
    streamed = shards.on_cards(Cards(device_names, resident=False))
    if shards.runner.remote:  # any worker may get any block, and has devices of its own
        return streamed
    devices = find_devices(device_names)
    if devices[0] == HOST:
        return shards
    room = _RESIDENT_SHARE * len(devices) * min(map(spare_bytes, devices))
    if shards.reduce(tensor_bytes) <= room:
        with suppress(torch.cuda.OutOfMemoryError):
            resident = shards.on_cards(Cards(device_names, resident=True))
            if join is None or not shards.runner.in_memory:
                return resident.cache()
            return _joined(resident, join)
    return streamed


def cached_for_passes(shards: Shards[Rows]) -> Shards[Rows]:
    """As `Shards.cache`. Blocks that stay on a card are joined, to save launches."""
    if shards.cards is None or not shards.cards.resident:
        return shards.cache()
    return _joined(shards, Rows.concatenate)


def _joined(shards: Shards[B], join: Callable[[list[B]], B]) -> Shards[B]:
    assert shards.cards is not None
    n_cards = len(shards.cards.devices)
    blocks = iter(shards)
    large: list[B] = []
    while group := list(itertools.islice(blocks, n_cards * _JOINED_BLOCKS)):
        for card in range(min(n_cards, len(group))):
            large.append(join(group[card::n_cards]))
    return replace(Shards.of(large, shards.runner), cards=shards.cards)


def in_host_blocks(shards: Shards[Rows]) -> Shards[Rows]:
    """As `Shards.on_host`. Blocks that `placed` joined are cut up again, for the host's threads."""
    if shards.cards is None or not shards.cards.resident or not shards.runner.in_memory:
        return shards.on_host()
    blocks = (block for large in shards.on_host() for block in in_blocks(large))
    return Shards.of(blocks, shards.runner)


def reduce_with(
    shards: Shards[Rows],
    shared: B,
    function: Callable[[Rows, B], T],
    combine: Callable[[T, T], T] = operator.add,
) -> T:
    """Reduce ``function(block, shared)``. Every card gets ``shared`` before any starts."""
    devices = () if shards.cards is None or shards.runner.remote else shards.cards.devices
    copies = {device: moved(shared, device) for device in devices}
    return shards.reduce(lambda rows: function(rows, copies.get(rows.device, shared)), combine)
