"""How fast a device is, which decides what "auto" can afford and how long a fit should take.

A card's rates come from its properties and not from a timing, so that one card always gives one model.
"""

from dataclasses import dataclass
from typing import Any

import torch

from scalerfm_solvers._kernels.keops.products import KeopsProducts
from scalerfm_solvers._kernels.products import Products
from scalerfm_solvers._kernels.triton.products import TritonProducts

# For each multiprocessor, from an H200 with its 132: Laplace pairs of 32 coordinates, and pairs in a dense search.
_PAIRS = {TritonProducts: 1_200e9 / 132, KeopsProducts: 160e9 / 132}
_TORCH_PAIRS = 25e9 / 132
_SEARCHED_PAIRS, _TORCH_SEARCHED_PAIRS = 430e9 / 132, 25e9 / 132
# Nominal float64 operations. Data-centre cards are those of capability x.0 up to 10.0, and the others have 1/32.
_FLOPS, _CONSUMER_FLOPS = 2e11, 6e9


@dataclass(frozen=True)
class Rates:
    """Each is for one second."""

    pairs: float  # kernel values in a lazy float32 product
    flops: float  # float64 operations in dense algebra
    searched_pairs: float | None = None  # query and row in a dense search. None where the cores search an index
    card_bytes: float | None = None  # the first card's whole memory

    @property
    def is_card(self) -> bool:
        return self.card_bytes is not None

    def dense_rows(self, on_host: int) -> int:
        """The rows that can be factorised in the time of ``on_host`` rows there, and in half the card's memory."""
        by_time = on_host * (self.flops / HOST_RATES.flops) ** (1 / 3)
        by_memory = ((self.card_bytes or 0) / 2 / (3 * 8)) ** 0.5
        return max(on_host, int(min(by_time, by_memory)))

    def lazy_rows(self, on_host: int) -> int:
        """The rows that can each have a lazy solve, at n³ in all: in seconds, where ``on_host`` rows take minutes."""
        return max(on_host, int(on_host * (self.pairs / HOST_RATES.pairs / 60) ** (1 / 3)))


HOST_RATES = Rates(pairs=1.5e9, flops=6e10)  # of the two cores on which the thresholds were chosen


def device_rates(products: Products) -> Rates:
    """A device that does not say what it is gets the host's."""
    products.check()
    if products.device.type != "cuda":
        return HOST_RATES
    cards = [torch.cuda.get_device_properties(device) for device in products.devices if device.type == "cuda"]
    return card_rates(type(products.on_card(products.device)), cards)


def card_rates(backend: type, cards: list[Any]) -> Rates:
    """Products and searches are shared between the cards, and dense algebra stays on the first."""
    first, processors = cards[0], sum(card.multi_processor_count for card in cards)
    flops = _FLOPS if first.minor == 0 and first.major <= 10 else _CONSUMER_FLOPS
    return Rates(
        pairs=processors * _PAIRS.get(backend, _TORCH_PAIRS),
        flops=first.multi_processor_count * flops,
        searched_pairs=processors * (_SEARCHED_PAIRS if backend is TritonProducts else _TORCH_SEARCHED_PAIRS),
        card_bytes=first.total_memory,
    )
