"""The four isotropic kernels, each a function of the squared distance s = r² at unit lengthscale.

    laplace   exp(-r)                       matern32  (1 + √3 r) exp(-√3 r)
    rbf       exp(-r²/2)                    matern52  (1 + √5 r + 5r²/3) exp(-√5 r)

The *slope* is k'(r) / r, so that ∇ₓ k(x, z) = slope · (x - z). The Laplace kernel has a cusp at r = 0,
where its slope is defined as zero: a row exerts no pull on itself or on its repeats.

Each formula stands twice, side by side: on tensors, and on the SIMD vectors of the compiled loops.
"""

import math

import torch
from torch import Tensor

from scalerfm_solvers._machine import Vector, decay, inlined, sqrt, where_positive

KERNELS = ("laplace", "matern32", "matern52", "rbf")
_LAPLACE, _MATERN32, _MATERN52, _RBF = range(4)
_ROOT3, _ROOT5 = math.sqrt(3), math.sqrt(5)


def value(kernel: str, r: Tensor) -> Tensor:
    if kernel == "laplace":
        return torch.exp(-r)
    if kernel == "matern32":
        return (1 + _ROOT3 * r) * torch.exp(-_ROOT3 * r)
    if kernel == "matern52":
        return (1 + _ROOT5 * r + 5 / 3 * r * r) * torch.exp(-_ROOT5 * r)
    return torch.exp(-0.5 * r * r)


@inlined
def vector_value(kernel: int, s: Vector) -> Vector:
    if kernel == _LAPLACE:
        return decay(sqrt(s))
    if kernel == _MATERN32:
        r = sqrt(3.0 * s)
        return _damped(1.0 + r, r)
    if kernel == _MATERN52:
        r = sqrt(5.0 * s)
        return _damped(1.0 + r + 5 / 3 * s, r)
    return decay(0.5 * s)


def slope(kernel: str, r: Tensor) -> Tensor:
    if kernel == "laplace":
        return torch.where(r > 0, -torch.exp(-r) / r, 0.0)
    if kernel == "matern32":
        return -3 * torch.exp(-_ROOT3 * r)
    if kernel == "matern52":
        return -5 / 3 * (1 + _ROOT5 * r) * torch.exp(-_ROOT5 * r)
    return -torch.exp(-0.5 * r * r)


@inlined
def vector_slope(kernel: int, s: Vector) -> Vector:
    if kernel == _LAPLACE:
        r = sqrt(s)
        return where_positive(s, -1.0 * decay(r) / r, 0.0)
    if kernel == _MATERN32:
        return -3.0 * decay(sqrt(3.0 * s))
    if kernel == _MATERN52:
        r = sqrt(5.0 * s)
        return -5 / 3 * _damped(1.0 + r, r)
    return -1.0 * decay(0.5 * s)


@inlined
def _damped(polynomial: Vector, r: Vector) -> Vector:
    """polynomial · exp(-r), which is zero and not NaN where a squared distance has overflowed."""
    return where_positive(1e4 - r, polynomial * decay(r), 0.0)


def distances(x: Tensor, z: Tensor) -> Tensor:
    """Euclidean distances from direct differences, so that repeated rows are exactly zero apart."""
    return torch.cdist(x, z, compute_mode="donot_use_mm_for_euclid_dist")


def distances_from_gram(points: Tensor) -> Tensor:
    """Among each of q sets of float64 points near the origin: (q, k, d) -> (q, k, k). Not differentiable."""
    gram = torch.bmm(points, points.mT)
    norms = gram.diagonal(dim1=1, dim2=2)
    norms = norms[:, :, None] + norms[:, None]
    return root_beyond_rounding(torch.sub(norms, gram, alpha=2), norms, points.shape[2])


def root_beyond_rounding(squared: Tensor, norms: Tensor, d: int) -> Tensor:
    """r from float64 |x|² - 2x'z + |z|² and |x|² + |z|², which are overwritten. What may be rounding becomes zero."""
    rounding = 2 * (d + 2) * torch.finfo(torch.float64).eps
    return squared.masked_fill_(squared <= norms.mul_(rounding), 0).sqrt_()
