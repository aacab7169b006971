"""Euclidean distances in torch operations, under which repeated rows are exactly zero apart."""

import torch
from torch import Tensor


def distances(x: Tensor, z: Tensor) -> Tensor:
    """From direct differences: (n, d), (m, d) -> (n, m)."""
    return torch.cdist(x, z, compute_mode="donot_use_mm_for_euclid_dist")


def distances_from_gram(points: Tensor) -> Tensor:
    """Within each of q sets of float64 points near the origin: (q, k, d) -> (q, k, k).

    Costs q k² d, in one batched product. Not differentiable.
    """
    gram = torch.bmm(points, points.mT)
    norms = gram.diagonal(dim1=1, dim2=2)
    norms = norms[:, :, None] + norms[:, None]
    return root_beyond_rounding(torch.sub(norms, gram, alpha=2), norms, points.shape[2])


def root_beyond_rounding(squared: Tensor, norms: Tensor, d: int) -> Tensor:
    """r from float64 |x|² - 2x'z + |z|² and |x|² + |z|², which are both overwritten.

    A sum of d products errs by up to about d ε of the norms, so what is that small becomes zero.
    """
    rounding = 2 * (d + 2) * torch.finfo(torch.float64).eps
    return squared.masked_fill_(squared <= norms.mul_(rounding), 0).sqrt_()
