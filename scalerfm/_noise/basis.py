"""A small kernel model of anything that varies from row to row: a radial basis function network.

    out(h) = h B + Σⱼ Wⱼ exp(-|h P - cⱼ|² / 2) + b

h is a row's d standardised inputs. The metric P and the m centres c, which lie in r directions, are
learned by Adam along with the weights. The weights start at zero, so the model starts as no
correction at all, and stays so unless the tuning rows find a later step better.

With t outputs, a row costs O((d + m) (r + t)). Training visits a bounded number of rows.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding import microaggregated
from scalerfm._noise import basis_cpu
from scalerfm._noise.options import BasisOptions
from scalerfm_solvers._learning import Adam, Schedule
from scalerfm_solvers._machine import Array, Transient, as_array, map_rows, over_chunks
from scalerfm_solvers._neighbours import cluster_means, equal_clusters

# Rows in a thread's task. The second fixes the order of a sum, and so the model.
_PREDICTION_TASK_ROWS = 4_096
_STEP_TASK_ROWS = 256  # the least batch makes four tasks

_BITS = 0.5 / math.log(2)  # exp(-s / 2) = 2^(-_BITS s), and exp2 is the faster function
_LEAST_EXPONENT = -40  # negligible in float32, and clear of subnormal numbers, which are slow


class Objective(Protocol):
    """A loss for each training row. ``out`` and its gradient are (outputs, rows)."""

    def gradient(self, rows: Tensor, out: Tensor) -> Tensor:
        """Of each of these rows' losses, in its outputs."""

    def gradient_on_host(self, rows: Array, out: Array) -> Array:
        """The same, compiled so that it runs without the GIL."""

    def tuning_loss(self, out: Tensor) -> Tensor:
        """The first rows' mean loss at the best overall size, which calibration will set anyway."""


@dataclass(frozen=True)
class KernelBasis(Transient):
    low: Tensor  # (d,) the range of each input in training, beyond which the model is flat
    high: Tensor
    centre: Tensor  # (d,) h = (input - centre) / spread
    spread: Tensor
    metric: Tensor  # (d, r) P
    centres: Tensor  # (m, r) c
    weights: Tensor  # (m, t) W
    linear: Tensor  # (d, t) B
    bias: Tensor  # (t,) b

    @classmethod
    def start(
        cls, inputs: Tensor, outputs: int, options: BasisOptions, generator: torch.Generator
    ) -> Self:
        """A random metric, centres at random rows of the (n, d) inputs, and outputs of zero."""
        n, d = inputs.shape
        low, high = inputs.aminmax(dim=0)
        centre = inputs.mean(0)
        # A rare indicator has a tiny standard deviation, and must not be blown up by it.
        spread = torch.maximum(inputs.std(0, correction=0), (high - low) / 12) + 1e-6

        size = math.sqrt(3 / (d * options.directions))  # |h P|² is then about 3, whatever the width
        metric = torch.randn(d, options.directions, generator=generator).to(inputs) * size
        chosen = torch.randint(n, (options.centres,), generator=generator).to(inputs.device)
        centres = (inputs[chosen] - centre) / spread @ metric
        return cls(
            low, high, centre, spread, metric, centres, *_zero_weights(metric, centres, outputs)
        )

    @classmethod
    def start_on_averages(
        cls,
        inputs: Tensor,
        outputs: int,
        least_rows: int,
        options: BasisOptions,
        generator: torch.Generator,
    ) -> Self:
        """As `start`, with the means of ``least_rows`` or more in place of extremes and of rows."""
        low, high = microaggregated(inputs, least_rows).aminmax(dim=0)
        clamped = inputs.clamp(low, high)
        start = cls.start(clamped, outputs, options, generator)
        u = (start.standardise(clamped[: least_rows * options.centres]) @ start.metric).cpu()
        means, _ = cluster_means(u, equal_clusters(u, max(len(u) // least_rows, 1)))
        return replace(start, centres=means[torch.arange(options.centres) % len(means)].to(inputs))

    def with_outputs(self, outputs: int) -> Self:
        """The same metric and centres, with fresh weights."""
        return self._with(
            [self.metric, self.centres, *_zero_weights(self.metric, self.centres, outputs)]
        )

    def standardise(self, inputs: Tensor) -> Tensor:
        return (inputs.clamp(self.low, self.high) - self.centre) / self.spread

    def __call__(self, inputs: Tensor) -> Tensor:
        """(n, d) inputs -> (n, t) outputs, in the inputs' precision and on their device."""
        own = self.on(inputs.device)
        if inputs.dtype != own.metric.dtype:
            own = own._in_float64

        def outputs(rows: slice) -> Tensor:
            out, _, _ = own._forward(own.standardise(inputs[rows]))
            return out.T

        row_bytes = 32 * (inputs.shape[1] + len(self.centres))
        return map_rows(outputs, len(inputs), inputs.device, row_bytes, _PREDICTION_TASK_ROWS)

    @torch.no_grad()
    def fit(
        self,
        inputs: Tensor,
        n_tuning: int,
        objective: Objective,
        options: BasisOptions,
        generator: torch.Generator,
    ) -> "KernelBasis":
        """Train on all but the first ``n_tuning`` rows, and keep the step that is best on those."""
        h = self.standardise(inputs)
        n = len(inputs) - n_tuning
        steps, batch, pace = _schedule(n, options, on_host=h.is_cpu)
        rates = [pace * rate for rate in options.rates]
        optimiser = Adam(list(zip(self._parameters, rates, strict=True)), steps)
        model = self._with(optimiser.unflatten(optimiser.values))  # views, which the steps change
        gradient_of = model.gradient_on_host if h.is_cpu else model.gradient

        # The prior holds the metric near its start, and the weights and the linear part near zero.
        start = optimiser.values.clone()
        decay = torch.zeros_like(start)
        metric, _, weights, linear, _ = optimiser.unflatten(decay)
        for penalised in metric, weights, linear:
            penalised.fill_(2 * options.prior_precision / n)

        snapshots = [start]
        batches = n_tuning + torch.randint(
            n, (steps, batch), generator=generator, dtype=torch.int32
        )
        for step, rows in enumerate(batches.to(h.device), 1):
            gradient = gradient_of(h, rows, objective).div_(batch)
            optimiser.descend(gradient.addcmul_(decay, optimiser.values - start))
            if step % (steps // options.checks) == 0:
                snapshots.append(optimiser.values.clone())
        optimiser.require_finite()

        candidates = [self._with(optimiser.unflatten(each)) for each in snapshots]
        return _best(candidates, h[:n_tuning], objective)

    def gradient(self, h: Tensor, rows: Tensor, objective: Objective) -> Tensor:
        """Of the sum of these rows' losses, in all the parameters end to end.

        Written by hand, which takes a third of autograd's operations. ``d_x`` is the gradient in x.
        """
        h = h.index_select(0, rows)
        out, u, activations = self._forward(h)
        d_out = objective.gradient(rows, out)
        h, u, d_out_by_row = h.T, u.T, d_out.T  # once each, since a card pays for a view too
        # The exponent is -|u - c|² / 2. Its gradient is c - u in u, and u - c in c.
        d_exponent = torch.mm(self.weights, d_out).mul_(activations)
        d_exponent_by_row = d_exponent.T
        d_u = torch.mm(d_exponent_by_row, self.centres)
        d_u.addcmul_(d_exponent_by_row.sum(1, keepdim=True), u, value=-1)
        d_centres = torch.mm(d_exponent, u)
        d_centres.addcmul_(d_exponent.sum(1, keepdim=True), self.centres, value=-1)

        d_metric = h @ d_u
        d_weights = activations @ d_out_by_row
        d_linear = h @ d_out_by_row
        d_bias = d_out.sum(1)
        parts = d_metric, d_centres, d_weights, d_linear, d_bias
        return torch.cat([part.flatten() for part in parts])

    def gradient_on_host(self, h: Tensor, rows: Tensor, objective: Objective) -> Tensor:
        """The same on every core. Chunks are fixed, so the sum does not depend on the threads."""
        inputs = as_array(h)
        places = as_array(rows)
        parameters = self._arrays
        _, centres, weights, _, _ = parameters

        def chunk(part: slice) -> Array:
            out, batch, u, activations = basis_cpu.forward(inputs, places[part], *parameters)
            d_out = objective.gradient_on_host(places[part], out)
            return basis_cpu.backward(d_out, batch, u, activations, centres, weights)

        return torch.from_numpy(np.sum(over_chunks(chunk, len(places), _STEP_TASK_ROWS), 0))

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
        """(t, n) outputs, (r, n) u = h P and (m, n) activations: thin products favour rows last."""
        u = self.metric.T @ h.T

        # -_BITS |u - c|², as -_BITS (|c|² - 2 c·u + |u|²)
        centre_norms = self.centres.square().sum(1, keepdim=True)
        exponent = torch.addmm(centre_norms, self.centres, u, beta=-_BITS, alpha=2 * _BITS)
        exponent.sub_(u.square().sum(0), alpha=_BITS)
        activations = exponent.clamp_min_(_LEAST_EXPONENT).exp2_()

        out = torch.addmm(self.bias[:, None], self.linear.T, h.T)
        out.addmm_(self.weights.T, activations)
        return out, u, activations


def _zero_weights(metric: Tensor, centres: Tensor, outputs: int) -> list[Tensor]:
    """W, B and b."""
    shapes = (len(centres), outputs), (len(metric), outputs), (outputs,)
    return [metric.new_zeros(shape) for shape in shapes]


def _schedule(n_rows: int, options: BasisOptions, on_host: bool) -> Schedule:
    most_batch = options.most_batch if on_host else options.most_batch_on_a_card
    visits = min(options.epochs * n_rows, options.most_visits)
    steps = max(options.least_steps, visits // most_batch)
    return Schedule.of(steps, visits, options.least_batch, n_rows)


def _best(candidates: list[KernelBasis], h: Tensor, objective: Objective) -> KernelBasis:
    """The first of those with the least loss on these rows."""

    def loss(place: slice) -> Tensor:
        out = candidates[place.start]._forward(h)[0]
        return objective.tuning_loss(out)

    losses = over_chunks(loss, len(candidates), 1, len(candidates) if h.is_cpu else 1)
    return candidates[int(torch.stack(losses).argmin())]
