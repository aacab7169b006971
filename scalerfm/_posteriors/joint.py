"""The covariance between the errors of local GPs."""

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._neighbours import neighbour_noise, solve_local
from scalerfm_solvers._shards import Rows


def local_covariance(products: Products, z: Tensor, near: Rows, ridge: float) -> Tensor:
    """Of eᵢ = f(zᵢ) - wᵢ'y under the prior at unit scale, where wᵢ are query i's weights on its own neighbours.

    As the covariance of real random variables it is positive semi-definite, which separate local GPs would not
    be. It is the exact posterior's when every row is a neighbour. Costs q² k² kernel evaluations at most.
    """
    noise, q = neighbour_noise(ridge, near.weight), len(z)
    weights = solve_local(products, near.x - z[:, None], noise, near.y).weights
    distinct, places = near.identity.unique(return_inverse=True)
    points = z.new_empty(q + len(distinct), z.shape[1], dtype=torch.float64)
    points[:q], points[q + places] = z.double(), near.x.double()
    places = torch.cat([torch.arange(q, device=z.device)[:, None], q + places], 1)
    signed = torch.cat([torch.ones_like(weights[:, :1]), -weights], 1)

    columns = []
    for own, coefficients, variances in zip(places, signed, noise, strict=True):
        image = products.matmul(points, points[own], coefficients[:, None])[:, 0]
        image.index_add_(0, own[1:], variances * coefficients[1:])
        columns.append((image[places] * signed).sum(1))
    return torch.stack(columns)
