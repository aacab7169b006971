"""Adam (Kingma and Ba, 2015), with a learning rate that falls linearly towards the last step.

`torch.optim` would do, but its first use imports torch's compiler: seconds of start-up for every fit.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class Adam:
    def __init__(self, parameters: Sequence[tuple[Tensor, float]], steps: int) -> None:
        """Each parameter comes with its learning rate."""
        self._parameters = [parameter.requires_grad_() for parameter, _ in parameters]
        # All the parameters' moments lie in one vector, since a step's cost is the number of its operations.
        self._rates = torch.cat([torch.full_like(parameter, rate).flatten() for parameter, rate in parameters])
        self._first, self._second = torch.zeros_like(self._rates), torch.zeros_like(self._rates)
        self._steps, self._taken = steps, 0

    def step(self, loss: Tensor) -> None:
        self.descend(torch.autograd.grad(finite(loss), self._parameters))

    def descend(self, gradients: Sequence[Tensor]) -> None:
        gradient = torch.cat([each.flatten() for each in gradients])
        schedule = min(1.0, 0.05 + 1.5 * (1 - self._taken / self._steps))
        self._taken += 1
        correction = (1 - 0.99**self._taken) ** 0.5 / (1 - 0.9**self._taken)
        self._first.lerp_(gradient, 0.1)
        self._second.lerp_(gradient.square_(), 0.01)
        changes = self._rates * self._first / self._second.sqrt().add_(1e-8)
        sizes = [each.numel() for each in self._parameters]
        for parameter, change in zip(self._parameters, changes.split(sizes), strict=True):
            parameter.detach().sub_(change.view_as(parameter), alpha=schedule * correction)


def finite(loss: Tensor) -> Tensor:
    if not math.isfinite(float(loss.detach())):
        raise FloatingPointError("A training loss is not finite. Look for extreme targets or weights.")
    return loss
