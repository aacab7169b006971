"""The local GP: each query is conditioned on its own k neighbours (Vecchia, 1988).

A back end gives two steps, `LocalSteps`. The gradient is written by hand around them, which takes a
fraction of the operations that autograd would spend on a Cholesky factorisation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Component, CpuProducts, KernelSum, Products, TorchProducts
from scalerfm_solvers._machine import moved
from scalerfm_solvers._neighbours.local_cpu import SimdSteps
from scalerfm_solvers._neighbours.local_torch import TorchSteps

_LEAST_WEIGHT = 1e-30  # stands for zero, and leaves the noise finite: arbitrary
_LEAST_NOISE = 1e-11  # well above the rounding of a float64 factorisation: arbitrary


class Local(NamedTuple):
    """The answers for q queries, at unit output scale and zero prior mean, in float64.

    With A = K + diag(noise) = L L' among the neighbours, and k between them and the query. The
    first three are differentiable in the offsets and the noise. With t outputs, whatever depends
    on y has a last axis of t.
    """

    mean: Tensor  # (q,) k'A⁻¹y
    variance: Tensor  # (q,) 1 - k'A⁻¹k
    energy: Tensor  # (q,) y'A⁻¹y, which is k times the output scale that the neighbours suggest
    weights: Tensor  # (q, k) A⁻¹k
    innovations: Tensor  # (q, k) L⁻¹y: each neighbour's z-score, given the ones before it

    def output(self, place: int) -> "Local":
        return self._replace(
            mean=self.mean[:, place],
            energy=self.energy[:, place],
            innovations=self.innovations[..., place],
        )


class LocalSteps(Protocol):
    """Made for one batch of offsets."""

    def solve(self, noise: Tensor, y: Tensor) -> Tensor:
        """(q, k, t) -> (q, k, 2 + 2t): L⁻¹k, L⁻¹y, w = A⁻¹k and α = A⁻¹y. NaN if A is not definite."""

    def pull(self, terms: Tensor) -> tuple[Tensor, Tensor | None]:
        """(q, k, 3 + 2t) -> (q, k, d), (c,): pull gradients in k and A to the offsets and shares.

        The terms are the gradient in k, and then u, p, w and α, where u w' + p α' is that in A.
        """


def neighbour_noise(ridge: Tensor | float, weight: Tensor) -> Tensor:
    """The noise variance of each neighbour, ridge / weight.

    One without weight is all noise. One that stands for a million rows still keeps A definite.
    """
    return (ridge / weight.clamp_min(_LEAST_WEIGHT)).clamp_min(_LEAST_NOISE)


def solve_local(
    products: Products,
    offsets: Tensor,
    noise: Tensor,
    y: Tensor,
    components: tuple[Component, ...] = (),
) -> Local:
    """Condition each of q queries on its k neighbours, at a cost of k²d + k³/3 each.

    Args:
        products: The kernel, the back end and the devices.
        offsets: (q, k, d) the neighbours minus their query, at unit lengthscale.
        noise: (q, k) the neighbours' noise variances.
        y: (q, k) their targets, less the prior mean, or (q, k, t). Each output adds k².
        components: A sum of kernels, in place of the products' own. Each adds k²d. The answers
            are differentiable in their scales, and in their shares so long as those sum to 1.
    """
    return _joined(products.share_rows(partial(_solve_share, components), offsets, noise, y))


def _solve_share(
    components: tuple[Component, ...],
    backend: CpuProducts | TorchProducts,
    offsets: Tensor,
    noise: Tensor,
    y: Tensor,
) -> Local:
    if isinstance(backend, CpuProducts):
        return _solved(SimdSteps, backend.kernel, components, offsets, noise, y)
    q, k, d = offsets.shape

    def solve(rows: slice) -> Local:
        inputs = [offsets, noise, y]
        if rows != slice(0, q):  # even a whole slice would add operations to the backward pass
            inputs = [each[rows] for each in inputs]
        terms, inputs = moved((components, inputs), backend.device)
        return moved(_solved(TorchSteps, backend.kernel, terms, *inputs), y.device)

    return _joined(list(backend.over_rows(solve, q, k * (k + d) * max(len(components), 1))))


def _solved(
    steps_of: Callable[[KernelSum, Tensor], LocalSteps],
    name: str,
    components: tuple[Component, ...],
    offsets: Tensor,
    noise: Tensor,
    y: Tensor,
) -> Local:
    kernel, offsets = KernelSum.of(name, components, offsets)
    steps = steps_of(kernel, offsets)
    if y.ndim == 2 and not torch.is_grad_enabled():  # so a record is spared autograd's overhead
        return _of_one_output(steps, noise, y)[0]
    shares = kernel.shares if kernel.is_sum else None
    solve = _Solve if y.ndim == 2 else _SolveSeveral
    return Local(*solve.apply(steps, offsets, shares, noise, y))  # type: ignore[no-untyped-call]


def _joined(parts: list[Local]) -> Local:
    return parts[0] if len(parts) == 1 else Local(*map(torch.cat, zip(*parts, strict=True)))


def _of_one_output(steps: LocalSteps, noise: Tensor, y: Tensor) -> tuple[Local, Tensor]:
    """With α = A⁻¹y, which the gradient needs."""
    whitened, innovations, weights, alpha = steps.solve(noise, y[..., None]).unbind(2)
    innovations = innovations.clone()
    mean = (whitened * innovations).sum(1)
    variance = 1 - whitened.square().sum(1)
    energy = innovations.square().sum(1)
    return Local(mean, variance, energy, weights.clone(), innovations), alpha


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        steps: LocalSteps,
        offsets: Tensor,
        shares: Tensor | None,
        noise: Tensor,
        y: Tensor,
    ) -> tuple[Tensor, ...]:
        """The steps hold the offsets and shares already. They are passed so that autograd tracks them."""
        local, alpha = _of_one_output(steps, noise, y)
        context.saved = steps, local.weights, alpha
        context.mark_non_differentiable(local.weights, local.innovations)
        return tuple(local)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        """Each ``at_x`` is the gradient in x. With w = A⁻¹k and α = A⁻¹y,

        d mean = α'dk - α'dA w,    d variance = -2 w'dk + w'dA w,    d energy = -α'dA α.
        """
        steps, w, alpha = context.saved
        at_mean, at_variance, at_energy = (each[:, None] for each in upstream[:3])
        along_w = at_variance * w
        u = along_w.addcmul(at_mean, alpha, value=-1)
        p = -at_energy * alpha
        at_k = -(u + along_w)
        at_offsets, at_shares = steps.pull(torch.stack([at_k, u, p, w, alpha], 2))
        at_noise = (u * w).addcmul_(p, alpha)
        return None, at_offsets, at_shares if context.needs_input_grad[2] else None, at_noise, None


class _SolveSeveral(torch.autograd.Function):
    """`_Solve`, summed over the outputs. That one stays apart, since it takes fewer operations."""

    @staticmethod
    def forward(
        context: Any,
        steps: LocalSteps,
        offsets: Tensor,
        shares: Tensor | None,
        noise: Tensor,
        y: Tensor,
    ) -> tuple[Tensor, ...]:
        whitened, innovations, w, alpha = steps.solve(noise, y).split([1, y.shape[2]] * 2, 2)
        context.saved = steps, w, alpha
        weights = w[..., 0].clone()
        innovations = innovations.clone()
        context.mark_non_differentiable(weights, innovations)
        mean = (whitened * innovations).sum(1)
        variance = 1 - whitened.square().sum((1, 2))
        return mean, variance, innovations.square().sum(1), weights, innovations

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        steps, w, alpha = context.saved
        at_mean, at_variance, at_energy = upstream[:3]
        along_w = at_variance[:, None, None] * w
        u = along_w - alpha @ at_mean[..., None]
        p = -at_energy[:, None] * alpha
        at_offsets, at_shares = steps.pull(torch.cat([-(u + along_w), u, p, w, alpha], 2))
        at_noise = (u * w)[..., 0] + (p * alpha).sum(2)
        return None, at_offsets, at_shares if context.needs_input_grad[2] else None, at_noise, None
