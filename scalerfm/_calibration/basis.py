"""A small kernel model of anything that varies from row to row, trained by gradient steps.

    out(h) = B h + Σⱼ Wⱼ exp(-|h P - cⱼ|² / 2) + b

The metric P and the centres c are learned along with the weights. The weights start at zero, so the model
starts as no correction at all, and stays so unless the tuning rows find a later step better.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from scalerfm._adam import Adam
from scalerfm_solvers._devices import HOST, moved

_DIRECTIONS, _CENTRES = 16, 96
_BATCH, _MOST_STEPS, _LEAST_STEPS, _EPOCHS = 1_024, 800, 100, 20
_PRIOR_PRECISION = 20.0  # of the weights about zero, and of the metric about its start
_CHECKS = 16

# A mean loss, from the model's outputs for some rows and those rows' places.
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class KernelBasis:
    low: Tensor  # the range of each input in training, beyond which the model is flat
    high: Tensor
    centre: Tensor
    spread: Tensor
    metric: Tensor
    centres: Tensor
    weights: Tensor
    linear: Tensor
    bias: Tensor

    @classmethod
    def start(cls, inputs: Tensor, outputs: int, generator: torch.Generator) -> Self:
        low, high = inputs.aminmax(dim=0)
        # A rare indicator has a tiny standard deviation, and must not be blown up by it.
        centre, spread = inputs.mean(0), torch.maximum(inputs.std(0, correction=0), (high - low) / 12) + 1e-6
        d = inputs.shape[1]
        metric = torch.randn(d, _DIRECTIONS, generator=generator) * math.sqrt(3 / (d * _DIRECTIONS))
        chosen = inputs[torch.randint(len(inputs), (_CENTRES,), generator=generator)]
        zeros = torch.zeros(_CENTRES, outputs), torch.zeros(d, outputs), torch.zeros(outputs)
        return cls(low, high, centre, spread, metric, (chosen - centre) / spread @ metric, *zeros)

    def with_outputs(self, outputs: int) -> Self:
        """The same basis, with fresh weights."""
        weights, linear = torch.zeros(len(self.centres), outputs), torch.zeros(len(self.metric), outputs)
        return replace(self, weights=weights, linear=linear, bias=torch.zeros(outputs))

    def standardise(self, inputs: Tensor) -> Tensor:
        return (inputs.clamp(self.low, self.high) - self.centre) / self.spread

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.cat([self._forward(self.standardise(part)) for part in inputs.split(4_096)])

    def _forward(self, h: Tensor) -> Tensor:
        metric, centres, weights, linear, bias = (each.to(h.dtype) for each in self._parameters())
        u, pad = h @ metric, torch.nn.functional.pad
        # One product gives the whole exponent. The rows go last, which is the faster way round for thin products.
        rows = pad(torch.cat([u, u.square().sum(1, keepdim=True) / -2], 1), (0, 1), value=1.0)
        sides = torch.cat([pad(centres, (0, 1), value=1.0), centres.square().sum(1, keepdim=True) / -2], 1)
        exponent = sides / math.log(2) @ rows.T
        exponent.detach().clamp_min_(-40)  # subnormal numbers are slow
        return torch.addmm(weights.T @ exponent.exp2_(), linear.T, h.T).T + bias

    def _parameters(self) -> list[Tensor]:
        return [self.metric, self.centres, self.weights, self.linear, self.bias]

    def _with(self, parameters: list[Tensor]) -> Self:
        return type(self)(
            self.low, self.high, self.centre, self.spread, *(each.detach().clone() for each in parameters)
        )

    def fit(self, inputs: Tensor, n_tuning: int, loss: Loss, judge: Loss, generator: torch.Generator) -> Self:
        """Train on all but the first ``n_tuning`` rows, on their device, and keep the step that those judge best."""
        return moved(moved(self, inputs.device)._fit(inputs, n_tuning, loss, judge, generator), HOST)

    def _fit(self, inputs: Tensor, n_tuning: int, loss: Loss, judge: Loss, generator: torch.Generator) -> Self:
        h, held, n = self.standardise(inputs), torch.arange(n_tuning, device=inputs.device), len(inputs) - n_tuning
        model, batch = self._with(self._parameters()), min(_BATCH, n)
        steps = max(_LEAST_STEPS, min(_MOST_STEPS, _EPOCHS * n // _BATCH))
        optimiser = Adam(list(zip(model._parameters(), [0.01, 0.02, 0.01, 0.01, 0.01], strict=True)), steps)
        best, lowest = self, float(judge(self._forward(h[:n_tuning]), held))
        for step in range(1, steps + 1):
            rows = n_tuning + torch.randint(n, (batch,), generator=generator).to(h.device)
            with torch.enable_grad():
                drift = sum(each.square().sum() for each in (model.weights, model.linear, model.metric - self.metric))
                optimiser.step(loss(model._forward(h.index_select(0, rows)), rows) + _PRIOR_PRECISION / n * drift)
            if step % (steps // _CHECKS) == 0:
                candidate = model._with(model._parameters())
                if (score := float(judge(candidate._forward(h[:n_tuning]), held))) < lowest:
                    best, lowest = candidate, score
        return best
