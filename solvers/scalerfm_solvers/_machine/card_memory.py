"""Blocks of work that fit a card: sized from its free memory, and halved if it still runs out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from scalerfm_solvers._machine.devices import HOST
from scalerfm_solvers._machine.threads import joined, over_chunks

_UNKNOWN_BYTES = 1 << 30  # arbitrary, for a card that gives no figure
_MOST_BYTES = 1 << 33  # of a block; arbitrary, but large enough to hide the cost of its launches
_REMEDY = "Free the card, use fewer centres, neighbours or rows, or use device='cpu'."

T = TypeVar("T")


class CardMemoryError(MemoryError):
    """Not even one row's work fits."""


def spare_bytes(device: torch.device) -> int:
    """What is free, including what torch holds but does not use."""
    if device.type != "cuda":
        return _UNKNOWN_BYTES
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + unused)


def over_blocks(
    work: Callable[[slice], T], n: int, device: torch.device, row_bytes: int, on_host: int
) -> Iterator[T]:
    """The results of ``work`` on consecutive slices of ``range(n)``, or on one empty slice.

    Args:
        work: May be tried again on fewer rows, so any effect must come after its last allocation.
        n: The rows.
        device: Where the work allocates.
        row_bytes: What the work takes for each row, temporaries included.
        on_host: The rows of a slice on the host: fixed, so that no result depends on the memory.
    """
    size = on_host if device == HOST else _rows_that_fit(device, row_bytes)
    start = 0
    while True:
        stop = min(start + max(size, 1), n)
        try:
            result = work(slice(start, stop))
        except (torch.cuda.OutOfMemoryError, CardMemoryError) as error:
            if stop - start <= 1:
                raise _nothing_fits(device, row_bytes, error) from error
            size = (stop - start) // 2
            continue
        yield result
        if stop == n:
            return
        start = stop


def _rows_that_fit(device: torch.device, row_bytes: int) -> int:
    return min(spare_bytes(device), _MOST_BYTES) // max(row_bytes, 1)


def map_rows(
    work: Callable[[slice], Tensor], n: int, device: torch.device, row_bytes: int, on_host: int
) -> Tensor:
    """As `over_blocks`, with the results joined, and the host's slices shared between threads."""
    if device == HOST:
        return joined(over_chunks(work, n or 1, on_host))
    return joined(list(over_blocks(work, n, device, row_bytes, on_host)))


@contextmanager
def naming_card_errors() -> Iterator[None]:
    """Add a remedy to torch's error, for work that has no blocks, such as a factorisation."""
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        message = f"The card has too little memory. {_REMEDY} torch says: {error}"
        raise CardMemoryError(message) from error


def _nothing_fits(device: torch.device, row_bytes: int, error: Exception) -> CardMemoryError:
    if isinstance(error, CardMemoryError):  # an inner block knows better what was needed
        return CardMemoryError(*error.args)
    return CardMemoryError(
        f"{device} ran out of memory on a block of one row, which needs about "
        f"{row_bytes / 1e6:,.2f} MB. {_REMEDY} torch says: {error}"
    )
