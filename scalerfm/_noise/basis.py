"""A small kernel model of anything that varies from row to row, trained by gradient steps.

    out(h) = B h + Σⱼ Wⱼ exp(-|h P - cⱼ|² / 2) + b

The metric P and the centres c are learned along with the weights. The weights start at zero, so the model
starts as no correction at all, and stays so unless the tuning rows find a later step better.
"""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._noise import basis_cpu
from scalerfm_solvers._learning import Adam, Schedule
from scalerfm_solvers._machine import Array, Transient, as_array, map_rows, over_chunks

_DIRECTIONS, _CENTRES = 16, 96
_EPOCHS, _MOST_VISITS = 20, 819_200  # of each row, and of all rows together
_LEAST_BATCH, _MOST_BATCH, _LEAST_STEPS = 1_024, 4_096, 100
_RATES = 0.01, 0.02, 0.01, 0.01, 0.01  # of the metric, the centres, the weights, the linear part and the bias
_PRIOR_PRECISION = 20.0  # of the weights about zero, and of the metric about its start
_CHECKS = 16
_BITS = 0.5 / math.log(2)  # exp(-s / 2) = 2^(-_BITS s), and exp2 is the faster function
_THREAD_ROWS, _TASK_ROWS = 4_096, 256  # of a prediction, and of a step


class Objective(Protocol):
    """A loss for each row. The model's outputs for some rows are (outputs, rows), as are the slopes."""

    def slopes(self, rows: Tensor, out: Tensor) -> Tensor:
        """The gradient of each of these rows' losses, in its outputs."""

    def slopes_on_host(self, rows: Array, out: Array) -> Array:
        """The same, compiled so that it runs without the GIL."""

    def judge(self, out: Tensor) -> Tensor:
        """The mean loss of the first rows, at the best overall size, which calibration will set anyway."""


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
        metric = torch.randn(d, _DIRECTIONS, generator=generator).to(inputs) * math.sqrt(3 / (d * _DIRECTIONS))
        chosen = inputs[torch.randint(len(inputs), (_CENTRES,), generator=generator).to(inputs.device)]
        centres = (chosen - centre) / spread @ metric
        return cls(low, high, centre, spread, metric, centres, *_zero_weights(metric, outputs))

    def with_outputs(self, outputs: int) -> Self:
        """The same basis, with fresh weights."""
        return self._with([self.metric, self.centres, *_zero_weights(self.metric, outputs)])

    def standardise(self, inputs: Tensor) -> Tensor:
        return (inputs.clamp(self.low, self.high) - self.centre) / self.spread

    def __call__(self, inputs: Tensor) -> Tensor:
        own = self.on(inputs.device)
        own = own if inputs.dtype == own.metric.dtype else own._in_float64

        def outputs(rows: slice) -> Tensor:
            return own._forward(own.standardise(inputs[rows]))[0].T

        return map_rows(outputs, len(inputs), inputs.device, 32 * (inputs.shape[1] + _CENTRES), _THREAD_ROWS)

    @torch.no_grad()
    def fit(self, inputs: Tensor, n_tuning: int, objective: Objective, generator: torch.Generator) -> "KernelBasis":
        """Train on all but the first ``n_tuning`` rows, on their device, and keep the step that those judge best."""
        h, n = self.standardise(inputs), len(inputs) - n_tuning
        visits = min(_EPOCHS * n, _MOST_VISITS)
        steps, batch, pace = Schedule.of(max(_LEAST_STEPS, visits // _MOST_BATCH), visits, _LEAST_BATCH, n)
        optimiser = Adam([(each, pace * rate) for each, rate in zip(self._parameters, _RATES, strict=True)], steps)
        model = self._with(optimiser.unflatten(optimiser.values))
        gradient_of = model.gradient_on_host if h.is_cpu else model.gradient

        # The prior holds the metric near its start, and the weights and the linear part near zero.
        candidates = [start := optimiser.values.clone()]
        stiffness = torch.zeros_like(start)
        metric, _, weights, linear, _ = optimiser.unflatten(stiffness)
        for held in metric, weights, linear:
            held.fill_(2 * _PRIOR_PRECISION / n)

        batches = n_tuning + torch.randint(n, (steps, batch), generator=generator, dtype=torch.int32)
        for step, rows in enumerate(batches.to(h.device), 1):
            gradient = gradient_of(h, rows, objective).div_(batch)
            optimiser.descend(gradient.addcmul_(stiffness, optimiser.values - start))
            if step % (steps // _CHECKS) == 0:
                candidates.append(optimiser.values.clone())
        optimiser.require_finite()
        return _best([self._with(optimiser.unflatten(each)) for each in candidates], h[:n_tuning], objective)

    def gradient(self, h: Tensor, rows: Tensor, objective: Objective) -> Tensor:
        """Of the sum of these rows' losses, in all the parameters end to end. By hand, in a third of the operations."""
        h = h.index_select(0, rows)
        out, u, bumps = self._forward(h)
        upstream = objective.slopes(rows, out)
        pull = torch.mm(self.weights, upstream).mul_(bumps)
        at_u = torch.mm(pull.T, self.centres).addcmul_(pull.sum(0)[:, None], u.T, value=-1)
        at_centres = torch.mm(pull, u.T).addcmul_(pull.sum(1, keepdim=True), self.centres, value=-1)
        at_metric, at_weights, at_linear = h.T @ at_u, bumps @ upstream.T, h.T @ upstream.T
        return torch.cat([each.flatten() for each in (at_metric, at_centres, at_weights, at_linear, upstream.sum(1))])

    def gradient_on_host(self, h: Tensor, rows: Tensor, objective: Objective) -> Tensor:
        """The same on every core. The chunks are fixed, so the sum does not depend on the number of threads."""
        inputs, places, parameters = as_array(h), as_array(rows), self._arrays

        def chunk(part: slice) -> Array:
            out, *saved = basis_cpu.forward(inputs, places[part], *parameters)
            upstream = objective.slopes_on_host(places[part], out)
            return basis_cpu.backward(upstream, *saved, *parameters[1:3])

        return torch.from_numpy(np.sum(over_chunks(chunk, len(places), _TASK_ROWS), 0))

    @property
    def _parameters(self) -> list[Tensor]:
        return [self.metric, self.centres, self.weights, self.linear, self.bias]

    @cached_property
    def _arrays(self) -> list[Array]:
        """Views, which follow the parameters as they are trained."""
        return [each.numpy() for each in self._parameters]

    @cached_property
    def _in_float64(self) -> Self:
        return type(self)(*(getattr(self, field.name).double() for field in fields(self)))

    def _with(self, parameters: list[Tensor]) -> Self:
        return type(self)(self.low, self.high, self.centre, self.spread, *parameters)

    def _forward(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, u = h P and the bumps. The rows go last, which is the faster way round for thin products."""
        u = self.metric.T @ h.T
        bumps = torch.addmm(self.centres.square().sum(1, keepdim=True), self.centres, u, beta=-_BITS, alpha=2 * _BITS)
        bumps.sub_(u.square().sum(0), alpha=_BITS).clamp_min_(-40).exp2_()  # subnormal numbers would be slow
        return torch.addmm(self.bias[:, None], self.linear.T, h.T).addmm_(self.weights.T, bumps), u, bumps


def _zero_weights(metric: Tensor, outputs: int) -> list[Tensor]:
    return [metric.new_zeros(shape) for shape in ((_CENTRES, outputs), (len(metric), outputs), (outputs,))]


def _best(candidates: list[KernelBasis], h: Tensor, objective: Objective) -> KernelBasis:
    """The first of those with the least loss on these rows."""

    def score(place: slice) -> Tensor:
        return objective.judge(candidates[place.start]._forward(h)[0])

    return candidates[int(torch.stack(over_chunks(score, len(candidates), 1, alone=not h.is_cpu)).argmin())]
