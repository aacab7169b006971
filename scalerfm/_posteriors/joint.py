"""The covariance between the errors of local GPs."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Component, Products
from scalerfm_solvers._neighbours import neighbour_noise, solve_local
from scalerfm_solvers._shards import Rows


class Conditioning(NamedTuple):
    """What the errors of q local GPs depend on, at unit output scale."""

    z: Tensor  # (q, r) the queries
    near: Rows  # (q, k) their neighbours. A place without weight is empty
    noise: Tensor  # (q, k) the variance of each neighbour's y around the function
    weights: Tensor  # (q, k)
    variance: Tensor  # (q,) of each error

    @classmethod
    def of(cls, products: Products, z: Tensor, near: Rows, ridge: float) -> "Conditioning":
        """Under the products' kernel alone."""
        noise = neighbour_noise(ridge, near.weight)
        local = solve_local(products, near.x - z[:, None], noise, near.y)
        return cls(z, near, noise, local.weights, local.variance)


def local_covariance(
    products: Products, conditioning: Conditioning, components: tuple[Component, ...] = ()
) -> Tensor:
    """(q, q), of eᵢ = f(zᵢ) - wᵢ'y under the prior at unit scale. The wᵢ are query i's weights.

    As the covariance of real random variables it is positive semi-definite, which separate local
    GPs would not be. It is the exact posterior's when every row is a neighbour. It costs q² k²
    kernel values at most, for each of the ``components``. Without any, the kernel is the products'.
    """
    z, near, noise, weights, _ = conditioning
    q = len(z)
    noise = noise * (near.weight > 0)  # an empty place may name a row that another query uses

    # The queries, and then each neighbour once. Each eᵢ is a signed sum over 1 + k of these points.
    distinct, places = near.identity.unique(return_inverse=True)
    points = z.new_empty(q + len(distinct), z.shape[1], dtype=torch.float64)
    points[:q] = z.double()
    points[q + places] = near.x.double()
    places = torch.cat([torch.arange(q, device=z.device)[:, None], q + places], 1)
    signed = torch.cat([torch.ones_like(weights[:, :1]), -weights], 1)
    terms = [
        (replace(products, kernel=each.kernel), each(points), float(each.share))
        for each in components
    ] or [(products, points, 1.0)]

    covariance = points.new_empty(q, q)
    for row, own, coefficients, variances in zip(covariance, places, signed, noise, strict=True):
        image = points.new_zeros(len(points))
        for kernel, scaled, share in terms:
            image.add_(kernel.matmul(scaled, scaled[own], coefficients[:, None])[:, 0], alpha=share)
        image.index_add_(0, own[1:], variances * coefficients[1:])
        row.copy_((image[places] * signed).sum(1))
    return covariance


def with_diagonal(covariance: Tensor, variance: Tensor) -> Tensor:
    """The same correlations with these variances, in place."""
    factor = (variance / covariance.diagonal().clamp_min(1e-300)).sqrt()
    return covariance.mul_(factor).mul_(factor[:, None])
