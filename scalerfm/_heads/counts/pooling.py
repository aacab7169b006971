"""Pooling rows that are too noisy to teach a kernel one by one."""

from dataclasses import replace

import torch
from torch import Tensor

from scalerfm._metric import Embedding, Prior, fit_prior, with_known_noise
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._shards import Rows

_PROBE_ROWS = 256  # of a cell, which show its widest direction


def prior_of(
    products: Products,
    pools: Rows,
    embedding: Embedding,
    noise: float,
    most_variance: float,
    chooses_kernel: bool,
) -> Prior:
    """By the pools' marginal likelihood, within what is known of counts.

    Left free, it may take a few rare events for the peaks of a function without noise.

    Args:
        products: With the first kernel to try.
        pools: On the host.
        embedding: The metric.
        noise: The least variance of a pool of weight 1.
        most_variance: Of the function over the pools, under the prior.
        chooses_kernel: Whether a smoother kernel may take the first one's place.
    """
    prior = fit_prior(products, pools, embedding, chooses_kernel)
    if prior.hyperparameters.scale * prior.hyperparameters.ridge < noise:
        prior = with_known_noise(products, pools, prior, noise)
    fitted = prior.hyperparameters
    z = embedding(pools).x.double().to(products.device) / fitted.lengthscale
    variance = fitted.scale * (
        1 - float(replace(products, kernel=prior.kernel).matrix(z, z).mean())
    )
    too_much = max(variance / most_variance, 1)
    fitted = replace(fitted, scale=fitted.scale / too_much, ridge=fitted.ridge * too_much)
    return prior._replace(hyperparameters=fitted)


def pooled(rows: Rows, embedding: Embedding, count: int) -> Rows:
    """At most ``count`` rows, each the weighted mean of a cell of a k-d tree in the metric.

    A pool has its rows' total weight. A linear function is the same on pools as on rows, and a
    smooth one nearly so. For n rows on the host, in random order, it costs n log(count).
    """
    z = embedding(rows).x
    cells = [torch.arange(len(rows))]
    while 2 * len(cells) <= count:
        cells = [half for cell in cells for half in _halves(z, cell)]
        if all(len(cell) == 1 for cell in cells):
            break
    weight = torch.stack([rows.weight[cell].sum() for cell in cells])
    x = torch.stack([rows.weight[cell] @ rows.x[cell].double() for cell in cells])
    y = torch.stack([rows.weight[cell] @ rows.y[cell] for cell in cells])
    return Rows.of((x / weight[:, None]).float(), y / weight, weight)


def _halves(z: Tensor, cell: Tensor) -> list[Tensor]:
    """Each keeps the rows' order."""
    if len(cell) == 1:
        return [cell]
    widest = int(z[cell[:_PROBE_ROWS]].var(0).argmax())
    order = z[:, widest][cell].argsort(stable=True)
    return [cell[half.sort().values] for half in order.tensor_split(2)]
