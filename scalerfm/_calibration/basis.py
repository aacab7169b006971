"""A small kernel model of anything that varies from row to row, trained by gradient steps.

    out(h) = B h + Σⱼ Wⱼ exp(-|h P - cⱼ|² / 2) + b

The metric P and the centres c are learned along with the weights. The weights start at zero, so the model
starts as no correction at all, and stays so unless the tuning rows find a later step better.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from scalerfm._adam import Adam, finite
from scalerfm_solvers._devices import HOST, moved
from scalerfm_solvers._transient import Transient

_DIRECTIONS, _CENTRES = 16, 96
_BATCH, _MOST_STEPS, _LEAST_STEPS, _EPOCHS = 1_024, 800, 100, 20
_PRIOR_PRECISION = 20.0  # of the weights about zero, and of the metric about its start
_CHECKS = 16
_BITS = 0.5 / math.log(2)  # exp(-s / 2) = 2^(-_BITS s), and exp2 is the faster function

# A mean loss, from some rows' places and the model's outputs for them.
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class KernelBasis(Transient):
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
        own = self if inputs.dtype == self.metric.dtype else self._in_float64
        parts = [own._forward(own.standardise(part))[0].T for part in inputs.split(4_096)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    @cached_property
    def _in_float64(self) -> Self:
        return type(self)(*(getattr(self, field.name).double() for field in fields(self)))

    def _forward(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, u = h P and the bumps. The rows go last, which is the faster way round for thin products."""
        u = self.metric.T @ h.T
        bumps = torch.addmm(self.centres.square().sum(1, keepdim=True), self.centres, u, beta=-_BITS, alpha=2 * _BITS)
        bumps.sub_(u.square().sum(0), alpha=_BITS).clamp_min_(-40).exp2_()  # subnormal numbers would be slow
        return torch.addmm(self.bias[:, None], self.linear.T, h.T).addmm_(self.weights.T, bumps), u, bumps

    def gradients(self, h: Tensor, loss: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Of a loss of the (n, outputs) values, in each parameter. By hand, which is faster than autograd."""
        out, u, bumps = self._forward(h)
        with torch.enable_grad():
            (upstream,) = torch.autograd.grad(finite(loss(out.requires_grad_().T)), out)
        pull = (self.weights @ upstream).mul_(bumps)
        at_u = (self.centres.T @ pull).addcmul_(pull.sum(0), u, value=-1)
        at_centres = (u @ pull.T).T.addcmul(pull.sum(1, keepdim=True), self.centres, value=-1)
        return [(at_u @ h).T, at_centres, (upstream @ bumps.T).T, (upstream @ h).T, upstream.sum(1)]

    def _parameters(self) -> list[Tensor]:
        return [self.metric, self.centres, self.weights, self.linear, self.bias]

    def _with(self, parameters: list[Tensor]) -> Self:
        return type(self)(
            self.low, self.high, self.centre, self.spread, *(each.detach().clone() for each in parameters)
        )

    def fit(self, inputs: Tensor, n_tuning: int, loss: Loss, judge: Loss, generator: torch.Generator) -> Self:
        """Train on all but the first ``n_tuning`` rows, on their device, and keep the step that those judge best."""
        return moved(moved(self, inputs.device)._fit(inputs, n_tuning, loss, judge, generator), HOST)

    @torch.no_grad()
    def _fit(self, inputs: Tensor, n_tuning: int, loss: Loss, judge: Loss, generator: torch.Generator) -> Self:
        h, held, n = self.standardise(inputs), torch.arange(n_tuning, device=inputs.device), len(inputs) - n_tuning
        model, batch = self._with(self._parameters()), min(_BATCH, n)
        steps = max(_LEAST_STEPS, min(_MOST_STEPS, _EPOCHS * n // _BATCH))
        optimiser = Adam(list(zip(model._parameters(), [0.01, 0.02, 0.01, 0.01, 0.01], strict=True)), steps)
        best, lowest, stiffness = self, float(judge(held, self(inputs[:n_tuning]))), 2 * _PRIOR_PRECISION / n
        for step in range(1, steps + 1):
            rows = n_tuning + torch.randint(n, (batch,), generator=generator).to(h.device)
            metric, centres, weights, linear, bias = model.gradients(h.index_select(0, rows), partial(loss, rows))
            metric.add_(model.metric - self.metric, alpha=stiffness)
            weights.add_(model.weights, alpha=stiffness)
            linear.add_(model.linear, alpha=stiffness)
            optimiser.descend([metric, centres, weights, linear, bias])
            if step % (steps // _CHECKS) == 0 and (score := float(judge(held, model(inputs[:n_tuning])))) < lowest:
                best, lowest = model._with(model._parameters()), score
        return best
