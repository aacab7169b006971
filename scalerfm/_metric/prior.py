"""A GP's prior from a sample: values by marginal likelihood, and choices by leave-one-out error."""

from dataclasses import replace
from typing import NamedTuple

import torch

from scalerfm._metric.embedding import Embedding
from scalerfm._metric.kernels import Candidate, Errors, Gain, choose_kernel
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import (
    Hyperparameters,
    Profiled,
    fit_known_noise,
    fit_likelihood,
    fit_relevance,
    left_out_errors,
    profiled,
)
from scalerfm_solvers._linear import noisy_kernel
from scalerfm_solvers._machine import moved
from scalerfm_solvers._shards import Rows

_LEAST_ROWS = 10  # arbitrary: fewer cannot choose between models
_NOISELESS_RIDGE = 1e-5  # arbitrary
_NONE = 1e-30  # a variance whose logarithm is finite


class Prior(NamedTuple):
    kernel: str
    embedding: Embedding
    hyperparameters: Hyperparameters


def fit_prior(products: Products, rows: Rows, embedding: Embedding, chooses_kernel: bool) -> Prior:
    """With the products' kernel, or else with a smoother one that is clearly better."""
    embedded = embedding(rows)

    def fit(kernel: str) -> Prior:
        return Prior(kernel, embedding, fit_likelihood(replace(products, kernel=kernel), embedded))

    def candidate(kernel: str, _last: object = None) -> Candidate[Prior]:
        prior = fit(kernel)
        return Candidate(kernel, prior, _errors(products, rows, prior))

    if not chooses_kernel or len(rows) < _LEAST_ROWS:
        return fit(products.kernel)
    return choose_kernel(candidate(products.kernel), candidate).fitted


def or_by_column(products: Products, rows: Rows, learned: Prior, kernel: str | None) -> Prior:
    """The learned metric, unless a plain lengthscale for each column is clearly better on these rows.

    The AGOP needs good gradients, which a few dozen rows do not give. With no ``kernel``, it is the
    Matérn 5/2 that is usual for simulators, or the RBF where that one finds next to no noise.
    """
    if len(rows) < _LEAST_ROWS:
        return learned
    best = learned
    best_errors = _errors(products, rows, learned)
    for name in ("matern52", "rbf") if kernel is None else (kernel,):
        lengthscales, hyperparameters = fit_relevance(name, rows)
        by_column = Prior(name, Embedding(torch.diag(1 / lengthscales)), hyperparameters)
        errors = _errors(products, rows, by_column)
        if Gain.of(errors, over=best_errors).is_clear:
            best = by_column
            best_errors = errors
        if hyperparameters.ridge > _NOISELESS_RIDGE:
            break
    return best


def with_known_noise(products: Products, rows: Rows, prior: Prior, unit: float) -> Prior:
    """The lengthscale and the scale fitted again, with the noise held at unit / weight."""
    products = replace(products, kernel=prior.kernel)
    rows = prior.embedding(rows)
    stated = unit / rows.weight
    fitted, _ = fit_known_noise(products, rows, stated, (_NONE, _NONE), prior.hyperparameters)
    return prior._replace(hyperparameters=replace(fitted, ridge=unit / fitted.scale))


def output_scales(products: Products, rows: Rows, prior: Prior) -> tuple[float, ...]:
    """Of each of several outputs, under their shared prior."""
    return tuple(_profiled(products, rows, prior)[1].scale.tolist())


def _errors(products: Products, rows: Rows, prior: Prior) -> Errors:
    rows, fit = _profiled(products, rows, prior)
    residual, variance = left_out_errors(fit.precision, fit.alpha, rows)
    return Errors(residual.square(), fit.scale * variance)


def _profiled(products: Products, rows: Rows, prior: Prior) -> tuple[Rows, Profiled]:
    rows = moved(prior.embedding(rows), products.device)
    z = rows.x.double() / prior.hyperparameters.lengthscale
    noise = prior.hyperparameters.ridge / rows.weight
    return rows, profiled(noisy_kernel(replace(products, kernel=prior.kernel), z, noise), rows.y)
