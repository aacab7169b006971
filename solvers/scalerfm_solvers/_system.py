"""The full kernel's linear system, (K + N) α = b with N diagonal, as products that never hold K."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from scalerfm_solvers._cg import Operator, conjugate_gradient, iterate
from scalerfm_solvers._products import Products
from scalerfm_solvers._runner import IN_MEMORY, Runner
from scalerfm_solvers._shards import Shards
from scalerfm_solvers._solution import Solution, require_finite

_PAIRS_PER_TASK = 1 << 28


@dataclass(frozen=True)
class KernelSystem:
    products: Products
    z: Tensor  # (n, d), in the dtype that the products are to have
    noise: Tensor  # (n,)
    runner: Runner = IN_MEMORY

    def __len__(self) -> int:
        return len(self.z)

    def double(self) -> Self:
        return replace(self, z=self.z.double())

    def multiply(self, v: Tensor) -> Tensor:
        """(n, t) -> (n, t), from n² kernel evaluations. Each task takes a block of rows against all of them."""
        products, z, step = self.products, self.z, math.ceil(_PAIRS_PER_TASK / len(self))
        sides = v.to(z.dtype)
        blocks = Shards.of((slice(start, start + step) for start in range(0, len(z), step)), self.runner)
        return torch.cat(list(blocks.map(lambda rows: products.matmul(z[rows], z, sides)))).addcmul_(
            self.noise[:, None], v
        )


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
        return conjugate_gradient(system.multiply, b, tolerance, steps, precondition, start)

    return in_enough_precision(attempt, system, max_steps, start)


def solve_errors(
    system: KernelSystem,
    precondition: Operator,
    cross: Tensor,
    weights: Tensor,
    bound: Tensor,
    tolerance: float,
    max_steps: int,
) -> tuple[Solution, Tensor]:
    """Improve (n, q) ``weights``, whose errors have variance ``bound``, towards A⁻¹k, where k is ``cross``.

    For *any* w, the variance of f(x) - w'y is 1 - 2 w'k + w'A w. That exceeds the posterior's by r'A⁻¹r, where
    r = k - A w, so a solve that stops early errs only upwards. It stops when r'P⁻¹r, which estimates the excess,
    is within ``tolerance`` of the variance. Returns the solution and r, which is computed in float64.
    """
    floor, residual = bound.clamp_min(0) + 1e-12, cross - _sparse_image(system, weights)

    def attempt(system: KernelSystem, steps: int, start: Tensor | None) -> Solution:
        nonlocal residual

        def excess(r: Tensor, energy: Tensor) -> Tensor:
            variance = 1 - torch.einsum("nq,nq->q", weights, cross + r)
            return energy / variance.clamp(max=floor).clamp_min(1e-12)

        history = iterate(system.multiply, precondition, weights, residual, excess, tolerance, steps)
        if history:
            residual = system.double().multiply(weights).neg_().add_(cross)
        error = require_finite(float(excess(residual, (residual * precondition(residual)).sum(0)).max()))
        status = "converged" if error <= 1.1 * tolerance else "max_steps" if len(history) == steps else "stalled"
        return Solution(weights, status, len(history), error, history)

    solution = in_enough_precision(attempt, system, max_steps, None)
    return solution, residual


def _sparse_image(system: KernelSystem, weights: Tensor) -> Tensor:
    """A w in float64, for columns that each rest on a few rows: far less work than a full product."""
    z, out = system.z.double(), system.noise[:, None] * weights
    product = partial(system.products.matmul, z)
    for column, own in enumerate(weights.T):
        rows = own.nonzero()[:, 0]
        out[:, column] += product(z[rows], own[rows, None])[:, 0]
    return out
