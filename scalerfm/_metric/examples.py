"""Rows with their neighbours: a local GP's errors on them, and the kernel that suits them."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from scalerfm._metric.class_errors import class_errors
from scalerfm._metric.embedding import Embedding
from scalerfm._metric.kernels import AnyErrors, Candidate, Errors, choose_kernel
from scalerfm._metric.options import RefinementOptions
from scalerfm._metric.parameters import Refined
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import RIDGES
from scalerfm_solvers._machine import Array
from scalerfm_solvers._neighbours import neighbour_noise, solve_local

# Arbitrary. A reach is the RMS distance from a row to its neighbours, in lengthscales.
_REACHES = (1e-2, 1e1)
_START = (0.4, 0.01)  # a smooth kernel's reach and ridge
_STOPPING = {"ftol": 1e-3, "gtol": 5e-3, "maxfun": 8}


class Examples(NamedTuple):
    """q rows to predict, each from k neighbours."""

    x: Tensor  # with the levels, of every row that takes part
    levels: Tensor
    members: Tensor  # (q, 1 + k) the places in x of each row, and then of its neighbours
    y: Tensor  # (q, 1 + k) likewise. A neighbour's y and weight are those of its merged repeats
    weight: Tensor
    priors: Tensor | None = None  # if y is a class

    def at(self, places: Tensor) -> "Examples":
        members, y, weight = (
            each.index_select(0, places) for each in (self.members, self.y, self.weight)
        )
        return self._replace(members=members, y=y, weight=weight)

    def first(self, count: int) -> "Examples":
        return self._replace(
            members=self.members[:count], y=self.y[:count], weight=self.weight[:count]
        )

    def offsets(self, embedding: Embedding) -> Tensor:
        return embedding.neighbour_offsets(self.x, self.levels, self.members)

    def errors(self, products: Products, offsets: Tensor, ridge: Tensor) -> AnyErrors:
        """Each row's output scale is the one that its neighbours suggest."""
        noise = neighbour_noise(ridge, self.weight[:, 1:])
        if self.priors is not None:
            return class_errors(products, offsets, noise, self.y, self.priors, self.weight[:, 0])
        local = solve_local(products, offsets, noise, self.y[:, 1:])
        scale = local.energy + (0.05 * local.energy.mean(0) + 1e-12)
        variance = local.variance.clamp_min(0) + ridge / self.weight[:, 0]
        squared = (self.y[:, 0] - local.mean).square()
        if squared.ndim == 1:
            return Errors(squared, variance * scale)
        return Errors(squared.flatten(), (variance[:, None] * scale).flatten())


def local_kernel(
    products: Products,
    start: Refined,
    examples: Examples,
    n_fitted: int,
    options: RefinementOptions,
) -> tuple[str, Refined]:
    """The kernel that predicts the examples best, with its own lengthscale and ridge.

    ``start`` was trained for the products' kernel. Each other's two numbers are fitted to the first
    ``n_fitted`` examples, by L-BFGS. The neighbours are the same for all, so nothing is searched.
    """
    offsets = examples.offsets(start.embedding)
    roughest = Candidate(
        products.kernel, np.log(_START), examples.errors(products, offsets, start.ridge)
    )
    present = examples.weight[:, 1:] > 0
    squared_reaches = (offsets.square().sum(2) * present).sum(1) / present.sum(1).clamp_min(1)
    reach = math.sqrt(squared_reaches.median()) or 1.0
    offsets = offsets / reach

    def on_device(values: Array) -> Tensor:
        """Filled in there, which spares a card an upload."""
        return torch.stack([torch.full_like(start.ridge, value) for value in values.tolist()])

    def errors(kernel: str, logarithms: Tensor, count: int) -> AnyErrors:
        size, ridge = logarithms.exp().unbind()
        return examples.first(count).errors(
            replace(products, kernel=kernel), offsets[:count] * size, ridge
        )

    def fit(kernel: str, last: Candidate[Array]) -> Candidate[Array]:
        def objective(values: Array) -> tuple[float, Array]:
            with torch.enable_grad():
                logarithms = on_device(values).requires_grad_()
                loss = errors(kernel, logarithms, n_fitted).losses().mean()
                (gradient,) = torch.autograd.grad(loss, logarithms)
            value, *slopes = torch.cat([loss.detach()[None], gradient]).tolist()
            return value, np.array(slopes)

        bounds = np.log([_REACHES, RIDGES])
        found = minimize(
            objective, last.fitted, jac=True, method="L-BFGS-B", bounds=bounds, options=_STOPPING
        ).x
        return Candidate(kernel, found, errors(kernel, on_device(found), len(offsets)))

    if options.settled_kernel is None:
        best = choose_kernel(roughest, fit, options.leans_smooth)
    else:
        best = fit(options.settled_kernel, roughest)
    if best is roughest:
        return best.kernel, start
    size, ridge = np.exp(best.fitted).tolist()
    return best.kernel, Refined(
        start.embedding.scaled(size / reach), torch.full_like(start.ridge, ridge)
    )
