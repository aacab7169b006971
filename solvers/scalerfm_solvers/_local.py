"""The local GP: each query is conditioned on its own k neighbours (Vecchia, 1988)."""

from typing import NamedTuple

import torch
from torch import Tensor

from scalerfm_solvers._kernels import distances, value


class Local(NamedTuple):
    """The answers for q queries, at unit output scale and zero prior mean, in float64.

    The inputs are ``offsets`` (q, k, d), the neighbours minus their query; ``noise`` (q, k); and ``y``
    (q, k). With A = K + diag(noise) = L L' among the neighbours, and k between them and the query:
    """

    mean: Tensor  # (q,) k'A⁻¹y
    variance: Tensor  # (q,) 1 - k'A⁻¹k
    energy: Tensor  # (q,) y'A⁻¹y, which is k times the output scale that the neighbours suggest
    weights: Tensor  # (q, k) A⁻¹k
    innovations: Tensor  # (q, k) L⁻¹y: each neighbour's z-score, given the ones before it
    # The first three are differentiable in the offsets and the noise.


def neighbour_noise(ridge: Tensor | float, weight: Tensor) -> Tensor:
    """A neighbour without weight is all noise. One that stands for a million rows still keeps A definite."""
    return (ridge / weight.clamp_min(1e-30)).clamp_min(1e-11)


def dense_local(kernel: str, offsets: Tensor, noise: Tensor, y: Tensor) -> Local:
    """Batched torch operations, on any device. Costs k²d + k³/3 a query."""
    offsets = offsets.double()
    factor = torch.linalg.cholesky(value(kernel, distances(offsets, offsets)) + noise.diag_embed())
    sides = torch.stack([value(kernel, offsets.norm(dim=2)), y], 2)
    whitened, innovations = torch.linalg.solve_triangular(factor, sides, upper=False).unbind(2)
    weights = torch.linalg.solve_triangular(factor.mT, whitened[..., None], upper=True)[..., 0]
    mean, variance = (whitened * innovations).sum(1), 1 - whitened.square().sum(1)
    return Local(mean, variance, innovations.square().sum(1), weights.detach(), innovations.detach())
