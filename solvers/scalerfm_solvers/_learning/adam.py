"""Adam (Kingma and Ba, 2015), with a learning rate that falls linearly towards the last step.

`torch.optim` would do, but its first use imports torch's compiler: seconds of start-up for every fit. A step here
also costs the same few operations however many parameters there are, and reads nothing back from a card.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Schedule(NamedTuple):
    steps: int
    batch: int
    pace: float = 1.0  # multiplies the learning rates

    @classmethod
    def of(cls, steps: int, visits: int, least_batch: int, n_rows: int) -> "Schedule":
        """About this many visits to rows, with rates that were chosen for the least batch and grow as its root.

        Few and large steps are best: a small one cannot be shared between cores, and on a card costs no less.
        """
        batch = max(visits // steps, least_batch)
        return cls(steps, min(batch, n_rows), math.sqrt(batch / least_batch))


class Adam:
    def __init__(self, starts: Sequence[tuple[Tensor, float]], steps: int) -> None:
        """Each parameter comes as its first value and its learning rate. `parameters` are the ones that change."""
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
        self.descend(torch.cat([each.flatten() for each in torch.autograd.grad(loss, self.parameters)]))

    def descend(self, gradient: Tensor) -> None:
        """``gradient`` is laid out as `values` is, and is overwritten."""
        schedule = min(1.0, 0.05 + 1.5 * (1 - self._taken / self._steps))
        self._taken += 1
        correction = (1 - 0.99**self._taken) ** 0.5 / (1 - 0.9**self._taken)
        self._first.lerp_(gradient, 0.1)
        self._second.lerp_(gradient.square_(), 0.01)
        self.values.addcdiv_(self._rates * self._first, self._second.sqrt().add_(1e-8), value=-schedule * correction)

    def require_finite(self) -> None:
        """Call this after some steps. A gradient that was not finite at any of them has stayed in the moments."""
        if not self._second.sum().isfinite():
            raise FloatingPointError("A training loss is not finite. Look for extreme targets or weights.")
