"""Adam (Kingma and Ba, 2015), with a learning rate that falls linearly towards the last step.

    m ← β₁ m + (1 - β₁) g,    v ← β₂ v + (1 - β₂) g²,
    θ ← θ - rate · √(1 - β₂ᵗ) / (1 - β₁ᵗ) · m / (√v + ε)

`torch.optim` would do, but its first use imports torch's compiler: seconds of start-up for every
fit. A step here also costs the same few operations however many parameters there are, and reads
nothing back from a card.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_FIRST_WEIGHT = 0.1  # 1 - β₁, as in the paper
_SECOND_WEIGHT = 0.01  # 1 - β₂. Arbitrary: the paper's 0.001 would remember more than a whole run
_EPSILON = 1e-8  # as in the paper

# The rate is held for about a third of the steps, and then falls. Both values are arbitrary.
_DECAY_SLOPE = 1.5
_FINAL_SHARE = 0.05  # of the first rate


class Schedule(NamedTuple):
    steps: int
    batch: int  # rows
    pace: float = 1.0  # multiplies the learning rates

    @classmethod
    def of(cls, steps: int, visits: int, least_batch: int, n_rows: int) -> "Schedule":
        """About this many visits to rows. Rates are for the least batch, and grow as its root.

        Few and large steps are best: a small one cannot be shared between cores, and on a card
        costs no less.
        """
        batch = max(visits // steps, least_batch)
        return cls(steps, min(batch, n_rows), math.sqrt(batch / least_batch))


class Adam:
    """The parameters lie end to end in `values`. `parameters` are views that autograd tracks."""

    def __init__(self, starts: Sequence[tuple[Tensor, float]], steps: int) -> None:
        """Each parameter comes as its first value and its learning rate."""
        self.values = torch.cat([start.flatten() for start, _ in starts])
        self._shapes = [start.shape for start, _ in starts]
        self.parameters = [each.detach().requires_grad_() for each in self.unflatten(self.values)]
        self._rates = torch.cat([torch.full_like(start, rate).flatten() for start, rate in starts])
        self._first = torch.zeros_like(self.values)
        self._second = torch.zeros_like(self.values)
        self._steps = steps
        self._taken = 0

    def unflatten(self, values: Tensor) -> list[Tensor]:
        """Views of a vector that is laid out as `values` is."""
        parts = values.split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def step(self, loss: Tensor) -> None:
        """Descend a loss that was computed from `parameters`."""
        gradients = torch.autograd.grad(loss, self.parameters)
        self.descend(torch.cat([each.flatten() for each in gradients]))

    def descend(self, gradient: Tensor) -> None:
        """``gradient`` is laid out as `values` is, and is overwritten."""
        remaining = 1 - self._taken / self._steps
        decay = min(1.0, _FINAL_SHARE + _DECAY_SLOPE * remaining)
        self._taken += 1
        first_bias = 1 - (1 - _FIRST_WEIGHT) ** self._taken
        second_bias = 1 - (1 - _SECOND_WEIGHT) ** self._taken
        correction = second_bias**0.5 / first_bias

        self._first.lerp_(gradient, _FIRST_WEIGHT)
        self._second.lerp_(gradient.square_(), _SECOND_WEIGHT)
        root = self._second.sqrt().add_(_EPSILON)
        self.values.addcdiv_(self._rates * self._first, root, value=-decay * correction)

    def require_finite(self) -> None:
        """Call this after some steps. A gradient that was ever not finite has stayed in v."""
        if not self._second.sum().isfinite():
            raise FloatingPointError(
                "A training loss is not finite. Look for extreme targets or weights."
            )
