"""The covariance between the errors of local GPs."""

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._neighbours import neighbour_noise, solve_local
from scalerfm_solvers._shards import Rows


def local_covariance(products: Products, z: Tensor, near: Rows, ridge: float) -> Tensor:
    """(q, q), of eᵢ = f(zᵢ) - wᵢ'y under the prior at unit scale. The wᵢ are query i's weights.

    As the covariance of real random variables it is positive semi-definite, which separate local
    GPs would not be. It is the exact posterior's when every row is a neighbour. It costs q² k²
    kernel values at most.
    """
    q = len(z)
    noise = neighbour_noise(ridge, near.weight)
    weights = solve_local(products, near.x - z[:, None], noise, near.y).weights

    # The queries, and then each neighbour once. Each eᵢ is a signed sum over 1 + k of these points.
    distinct, places = near.identity.unique(return_inverse=True)
    points = z.new_empty(q + len(distinct), z.shape[1], dtype=torch.float64)
    points[:q] = z.double()
    points[q + places] = near.x.double()
    places = torch.cat([torch.arange(q, device=z.device)[:, None], q + places], 1)
    signed = torch.cat([torch.ones_like(weights[:, :1]), -weights], 1)

    covariance = points.new_empty(q, q)
    for row, own, coefficients, variances in zip(covariance, places, signed, noise, strict=True):
        image = products.matmul(points, points[own], coefficients[:, None])[:, 0]
        image.index_add_(0, own[1:], variances * coefficients[1:])
        row.copy_((image[places] * signed).sum(1))
    return covariance
