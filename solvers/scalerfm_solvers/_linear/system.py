"""The full kernel's linear system, (K + N) α = b with N diagonal, as products that never hold K."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from scalerfm_solvers._kernels import HOST_RATES, Products, Rates
from scalerfm_solvers._linear.cg import Operator, conjugate_gradient, steps_between_checks
from scalerfm_solvers._linear.solution import Solution
from scalerfm_solvers._machine import HOST, Transient
from scalerfm_solvers._shards import IN_MEMORY, Runner, Shards

_PAIRS_PER_TASK = 1 << 28  # at the host's rate. Arbitrary, but far more work than sending a task


@dataclass(frozen=True)
class KernelSystem(Transient):
    """A = K + N. Its vectors and its preconditioner lie on the device of z."""

    products: Products
    z: Tensor  # (n, d), in the dtype that the products are to have
    noise: Tensor  # (n,) the diagonal of N
    runner: Runner = IN_MEMORY
    rates: Rates = HOST_RATES

    def __len__(self) -> int:
        return len(self.z)

    def double(self) -> Self:
        """The same system, with float64 products."""
        return replace(self, z=self.z.double())

    @property
    def check_every(self) -> int:
        """The steps between two reads of a solve's residual."""
        return 1 if self.runner.remote else steps_between_checks(self.z.device, len(self) ** 2)

    def multiply(self, v: Tensor) -> Tensor:
        """A v, for v of shape (n, t), from n² kernel evaluations."""
        on_cards = self.z.device != HOST and not self.runner.remote
        kernel_times = self._by_cards if on_cards else self._by_tasks
        parts = kernel_times(v.to(self.z.dtype))
        return torch.cat([part.to(v.device) for part in parts]).addcmul_(self.noise[:, None], v)

    def _by_tasks(self, v: Tensor) -> list[Tensor]:
        """Each task takes a block of rows against all of them."""
        # Local names keep `self`, with its runner, out of the task.
        products = self.products
        z = self.z
        step = math.ceil(_PAIRS_PER_TASK * self.rates.pairs / HOST_RATES.pairs / len(self))
        slices = (slice(start, start + step) for start in range(0, len(z), step))
        return list(Shards.of(slices, self.runner).map(lambda rows: products.matmul(z[rows], z, v)))

    def _by_cards(self, v: Tensor) -> list[Tensor]:
        """Each card keeps z, and takes its share of the rows."""
        devices = self.products.devices
        # v is sent before any card starts, since a copy between two cards waits for both.
        copies = [(self.on(device).z, v.to(device)) for device in devices]
        parts = []
        for place, (own_z, own_v) in enumerate(copies):
            share = own_z.tensor_split(len(devices))[place]
            parts.append(self.products.matmul(share, own_z, own_v))
        return parts


# (system, max_steps, start) -> solution
Attempt = Callable[[KernelSystem, int, Tensor | None], Solution]


def in_enough_precision(
    attempt: Attempt,
    system: KernelSystem,
    max_steps: int,
    start: Tensor | None,
) -> Solution:
    """Where float32 products stall short of the tolerance, go on from there in float64."""
    first = attempt(system, max_steps, start)
    if first.status != "stalled" or system.z.dtype == torch.float64:
        return first
    rest = attempt(system.double(), max_steps - first.steps, first.value)
    return replace(rest, steps=first.steps + rest.steps, history=first.history + rest.history)


def solve_cg(
    system: KernelSystem,
    precondition: Operator,
    b: Tensor,
    tolerance: float,
    max_steps: int,
    start: Tensor | None,
) -> Solution:
    """A⁻¹b, for b of shape (n, t), by conjugate gradients at n² kernel evaluations a step."""

    def attempt(system: KernelSystem, steps: int, start: Tensor | None) -> Solution:
        return conjugate_gradient(
            system.multiply, b, tolerance, steps, precondition, start, system.check_every
        )

    return in_enough_precision(attempt, system, max_steps, start)
