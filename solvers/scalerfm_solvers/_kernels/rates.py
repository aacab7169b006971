"""How fast a device is, which decides what "auto" can afford and how long a fit should take.

A card's rates come from its properties and not from a timing, so that one card always gives one
model.
"""

from dataclasses import dataclass
from typing import Any

import torch

from scalerfm_solvers._kernels.keops.products import KeopsProducts
from scalerfm_solvers._kernels.products import Products
from scalerfm_solvers._kernels.triton.products import TritonProducts

# A second's work for one multiprocessor, from prototypes on an H200, which has 132. A back end that
# is not listed gets torch's rate.
_ON_TENSOR_CORES = 1_200e9 / 132  # Laplace, 32 coordinates
_BY_DIFFERENCES = 160e9 / 132  # likewise, by KeOps. Triton's own loop is not measured
_DOUBTFUL_SHARE = 0.95  # of the tensor cores' panels on taxi rows, which are done again
_PAIRS = {
    TritonProducts: 1 / (1 / _ON_TENSOR_CORES + _DOUBTFUL_SHARE / _BY_DIFFERENCES),
    KeopsProducts: _BY_DIFFERENCES,
}
_TORCH_PAIRS = 25e9 / 132  # likewise
_SEARCHED_PAIRS: dict[type, float] = {TritonProducts: 430e9 / 132}  # a million rows, likewise
_TORCH_SEARCHED_PAIRS = 25e9 / 132  # not measured: taken to be the rate of its products

# Up to these rows, a fit or a prediction costs a card more in launches than it costs the cores in
# all: a prediction is some 700 launches of 10 µs, against 76 µs a row on one core.
SMALL_ROWS = 2_000

_DATA_CENTRE_FLOPS = 2e11  # nominal float64 operations, for capabilities x.0 up to 10.0
_CONSUMER_FLOPS = 6e9  # about 1/32 of that


@dataclass(frozen=True)
class Rates:
    """Each is for one second."""

    pairs: float  # kernel values in a lazy float32 product
    flops: float  # float64 operations in dense algebra
    searched_pairs: float | None = None  # in a dense search, or None where an index is searched
    card_bytes: float | None = None  # the first card's whole memory

    @property
    def is_card(self) -> bool:
        return self.card_bytes is not None

    def dense_rows(self, on_host: int) -> int:
        """The rows that can be factorised in the time that the host takes for ``on_host`` rows.

        Three n × n float64 matrices must also fit in half the card's memory.
        """
        by_time = on_host * (self.flops / HOST_RATES.flops) ** (1 / 3)
        room = (self.card_bytes or 0) / 2
        by_memory = (room / (3 * 8)) ** 0.5
        return max(on_host, int(min(by_time, by_memory)))

    def lazy_rows(self, on_host: int) -> int:
        """The rows that can each have a lazy solve, at a cost of n³ in all.

        They take as many seconds as ``on_host`` rows take minutes on the host.
        """
        speedup = self.pairs / HOST_RATES.pairs
        return max(on_host, int(on_host * (speedup / 60) ** (1 / 3)))


HOST_RATES = Rates(pairs=1.5e9, flops=6e10)  # of the two cores on which the thresholds were chosen


def device_rates(products: Products) -> Rates:
    """A device that does not say what it is gets the host's."""
    products.check()
    if products.device.type != "cuda":
        return HOST_RATES
    on_cuda = [device for device in products.devices if device.type == "cuda"]
    cards = [torch.cuda.get_device_properties(device) for device in on_cuda]
    return card_rates(type(products.on_card(products.device)), cards)


def card_rates(backend: type, cards: list[Any]) -> Rates:
    """Products and searches are shared between the cards, and dense algebra stays on the first."""
    first = cards[0]
    processors = sum(card.multi_processor_count for card in cards)
    data_centre = first.minor == 0 and first.major <= 10
    flops = _DATA_CENTRE_FLOPS if data_centre else _CONSUMER_FLOPS
    return Rates(
        pairs=processors * _PAIRS.get(backend, _TORCH_PAIRS),
        flops=first.multi_processor_count * flops,
        searched_pairs=processors * _SEARCHED_PAIRS.get(backend, _TORCH_SEARCHED_PAIRS),
        card_bytes=first.total_memory,
    )
