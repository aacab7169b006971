"""Adam (Kingma and Ba, 2015), with a learning rate that falls linearly towards the last step.

`torch.optim` would do, but its first use imports torch's compiler: seconds of start-up for every fit.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


class Adam:
    def __init__(self, parameters: Sequence[tuple[Tensor, float]], steps: int) -> None:
        """Each parameter comes with its learning rate."""
        self._parameters = [parameter.requires_grad_() for parameter, _ in parameters]
        self._rates = [rate for _, rate in parameters]
        self._moments = [(torch.zeros_like(each), torch.zeros_like(each)) for each in self._parameters]
        self._steps, self._taken = steps, 0

    def step(self, loss: Tensor) -> None:
        if not loss.isfinite():
            raise FloatingPointError("A training loss is not finite. Look for extreme targets or weights.")
        gradients = torch.autograd.grad(loss, self._parameters)
        schedule = min(1.0, 0.05 + 1.5 * (1 - self._taken / self._steps))
        self._taken += 1
        correction = (1 - 0.99**self._taken) ** 0.5 / (1 - 0.9**self._taken)
        for parameter, rate, gradient, (first, second) in zip(
            self._parameters, self._rates, gradients, self._moments, strict=True
        ):
            first.lerp_(gradient, 0.1)
            second.lerp_(gradient.square(), 0.01)
            parameter.detach().addcdiv_(first, second.sqrt().add_(1e-8), value=-rate * schedule * correction)
