"""The rows nearest to a query in the learned metric, and their weights in the GP's mean."""

from typing import NamedTuple

import torch
from torch import Tensor

from scalerfm._posteriors.base import Searched
from scalerfm._posteriors.cholesky import Cholesky
from scalerfm._posteriors.classes import ClassPosterior
from scalerfm._posteriors.exact import ExactPosterior
from scalerfm._posteriors.handover import HandoverPosterior
from scalerfm._posteriors.iterative import Iterative
from scalerfm._posteriors.joint import Conditioning
from scalerfm._posteriors.vecchia import VecchiaPosterior
from scalerfm_solvers._kernels import Products, distances
from scalerfm_solvers._shards import Rows


class Nearest(NamedTuple):
    """Each is (queries, k), nearest first."""

    rows: Rows
    weights: Tensor
    distances: Tensor  # in lengthscales


def check_nearest(posterior: Searched, k: int) -> None:
    holder = _holder(posterior)
    if not isinstance(holder, Cholesky) and k > holder.n_neighbours:
        raise ValueError(
            f"k={k} is too many: this model weighs {holder.n_neighbours} neighbours. "
            "Ask for fewer, or fit with a larger n_neighbours."
        )


def nearest_rows(posterior: Searched, products: Products, rows: Rows, k: int) -> Nearest:
    """A factorised GP gives its exact weights, and any other those of the local GP."""
    holder = _holder(posterior)
    z = holder.embedding(rows).x
    if isinstance(holder, Cholesky):
        held = holder.on(rows.device).rows
        ordered, places = distances(z.double(), held.x.double()).sort(dim=1, stable=True)
        weights = holder.weights(products, z).gather(1, places[:, :k])
        return Nearest(held[places[:, :k]], weights, ordered[:, :k].clone())

    if isinstance(holder, VecchiaPosterior | HandoverPosterior):
        _, near, _, weights, _ = holder.conditioning(products, rows)
    else:
        support = holder.support
        near = support.neighbours.query(products, z, holder.n_neighbours)
        weights = Conditioning.of(products, z, near, support.ridge).weights
    offsets = near.x - z[:, None]
    places = torch.arange(near.y.numel(), device=rows.device).view_as(near.y)[:, :k]
    return Nearest(near.flatten()[places], weights[:, :k], offsets[:, :k].double().norm(dim=2))


def _holder(
    posterior: Searched,
) -> VecchiaPosterior | HandoverPosterior | ClassPosterior | Cholesky | Iterative:
    if isinstance(posterior, ExactPosterior):
        return posterior.engine
    if isinstance(posterior, VecchiaPosterior | HandoverPosterior | ClassPosterior):
        return posterior
    raise ValueError(
        "A model with posterior='nystrom' holds no training rows but its centres, so it has no "
        "neighbours to show. Fit with 'auto', 'vecchia' or 'exact'."
    )
