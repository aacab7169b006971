"""The full kernel's linear system, (K + N) α = b with N diagonal, as products that never hold K."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from scalerfm_solvers._kernels import HOST_RATES, Products, Rates
from scalerfm_solvers._linear.cg import Operator, conjugate_gradient, iterate, leg_steps
from scalerfm_solvers._linear.solution import Solution, require_finite
from scalerfm_solvers._machine import HOST, Transient
from scalerfm_solvers._shards import IN_MEMORY, Runner, Shards

_PAIRS_PER_TASK = 1 << 28


@dataclass(frozen=True)
class KernelSystem(Transient):
    """Its vectors and its preconditioner lie on the device of z."""

    products: Products
    z: Tensor  # (n, d), in the dtype that the products are to have
    noise: Tensor  # (n,)
    runner: Runner = IN_MEMORY
    rates: Rates = HOST_RATES

    def __len__(self) -> int:
        return len(self.z)

    def double(self) -> Self:
        return replace(self, z=self.z.double())

    @property
    def leg(self) -> int:
        return 1 if self.runner.remote else leg_steps(self.z.device, len(self) ** 2)

    def multiply(self, v: Tensor) -> Tensor:
        """(n, t) -> (n, t), from n² kernel evaluations."""
        on_cards = self.z.device != HOST and not self.runner.remote
        parts = (self._by_cards if on_cards else self._by_tasks)(v.to(self.z.dtype))
        return torch.cat([part.to(v.device) for part in parts]).addcmul_(self.noise[:, None], v)

    def _by_tasks(self, v: Tensor) -> list[Tensor]:
        """Each takes a block of rows against all of them."""
        products, z = self.products, self.z
        step = math.ceil(_PAIRS_PER_TASK * self.rates.pairs / HOST_RATES.pairs / len(self))
        blocks = Shards.of((slice(start, start + step) for start in range(0, len(z), step)), self.runner)
        return list(blocks.map(lambda rows: products.matmul(z[rows], z, v)))

    def _by_cards(self, v: Tensor) -> list[Tensor]:
        """Each keeps z and takes its share of the rows. v is sent before any starts, since a copy waits for both."""
        devices = self.products.devices
        copies = [(self.on(device).z, v.to(device)) for device in devices]
        return [self.products.matmul(z.tensor_split(len(devices))[place], z, v) for place, (z, v) in enumerate(copies)]


# (system, max_steps, start) -> solution
Attempt = Callable[[KernelSystem, int, Tensor | None], Solution]


def in_enough_precision(attempt: Attempt, system: KernelSystem, max_steps: int, start: Tensor | None) -> Solution:
    """Where float32 products stall short of the tolerance, go on from there in float64."""
    first = attempt(system, max_steps, start)
    if first.status != "stalled" or system.z.dtype == torch.float64:
        return first
    rest = attempt(system.double(), max_steps - first.steps, first.value)
    return replace(rest, steps=first.steps + rest.steps, history=first.history + rest.history)


def solve_cg(
    system: KernelSystem, precondition: Operator, b: Tensor, tolerance: float, max_steps: int, start: Tensor | None
) -> Solution:
    def attempt(system: KernelSystem, steps: int, start: Tensor | None) -> Solution:
        return conjugate_gradient(system.multiply, b, tolerance, steps, precondition, start, system.leg)

    return in_enough_precision(attempt, system, max_steps, start)


def solve_errors(
    system: KernelSystem,
    precondition: Operator,
    cross: Tensor,
    support: Tensor,
    start: Tensor,
    bound: Tensor,
    tolerance: float,
    max_steps: int,
) -> tuple[Solution, Tensor]:
    """Improve weights w, whose errors have variance ``bound``, towards A⁻¹k, where k is the (n, q) ``cross``.

    Each query's weights ``start`` on the few rows of its ``support``. Both are (q, neighbours).

    For *any* w, the variance of f(x) - w'y is 1 - 2 w'k + w'A w. That exceeds the posterior's by r'A⁻¹r, where
    r = k - A w, so a solve that stops early errs only upwards. It stops when r'P⁻¹r, which estimates the excess,
    is within ``tolerance`` of the variance. Returns the solution and r, which is computed in float64.
    """
    weights = torch.zeros_like(cross).scatter_add_(0, support.T, start.T)
    residual = cross - system.noise[:, None] * weights
    z, floor = system.z.double(), bound.clamp_min(0) + 1e-12
    for column, rows, own in zip(residual.T, support, start, strict=True):  # far less work than a full product
        column -= system.products.matmul(z, z[rows], own[:, None])[:, 0]

    def attempt(system: KernelSystem, steps: int, start: Tensor | None) -> Solution:
        nonlocal residual

        def excess(r: Tensor, energy: Tensor) -> Tensor:
            variance = 1 - torch.einsum("nq,nq->q", weights, cross + r)
            return energy / variance.clamp(max=floor).clamp_min(1e-12)

        history = iterate(system.multiply, precondition, weights, residual, excess, tolerance, steps, system.leg)
        if history:
            residual = system.double().multiply(weights).neg_().add_(cross)
        error = require_finite(float(excess(residual, (residual * precondition(residual)).sum(0)).max()))
        status = "converged" if error <= 1.1 * tolerance else "max_steps" if len(history) == steps else "stalled"
        return Solution(weights, status, len(history), error, history)

    solution = in_enough_precision(attempt, system, max_steps, None)
    return solution, residual
