"""A GP's prior from a sample: values by marginal likelihood, and choices by leave-one-out error."""

from dataclasses import replace
from typing import NamedTuple

import torch

from scalerfm._metric.embedding import Embedding
from scalerfm._metric.kernels import Candidate, Errors, Gain, choose_kernel
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import (
    Hyperparameters,
    LengthAndRidge,
    Profiled,
    RelevancePrior,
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


def fit_prior(
    products: Products,
    rows: Rows,
    embedding: Embedding,
    chooses_kernel: bool,
    known: LengthAndRidge | None = None,
) -> Prior:
    """With the products' kernel, or else with a smoother one that is clearly better."""
    embedded = embedding(rows)

    def fit(kernel: str) -> Prior:
        own = replace(products, kernel=kernel)
        return Prior(kernel, embedding, fit_likelihood(own, embedded, known))

    def candidate(kernel: str, _last: object = None) -> Candidate[Prior]:
        prior = fit(kernel)
        return Candidate(kernel, prior, _errors(products, rows, prior))

    if not chooses_kernel or len(rows) < _LEAST_ROWS:
        return fit(products.kernel)
    return choose_kernel(candidate(products.kernel), candidate).fitted


def or_by_column(products: Products, rows: Rows, learned: Prior, kernel: str | None) -> Prior:
    """A plain lengthscale for each column, unless the learned metric earns its further numbers.

    The learned metric was fitted to the same rows, with no prior. From a few dozen, the AGOP finds
    directions that explain them by chance, and the GP is then sure of every point that differs only in
    the others. So its gain in log density is charged for two directions of d numbers, at
    1 / (n - d - 1) a row each, as in Akaike's criterion with its correction for few rows.
    """
    by_column = _by_column(products, rows, kernel)
    n, d = rows.x.shape
    if n < max(_LEAST_ROWS, d + 2):
        return by_column
    gain = _gain(products, rows, learned, over=by_column)
    return learned if gain.mean > 2 * d / (n - d - 1) else by_column


def _by_column(products: Products, rows: Rows, kernel: str | None) -> Prior:
    """With no ``kernel``, the Matérn 5/2 that is usual for simulators, or the RBF if there is no noise."""

    def fit(name: str) -> Prior:
        lengthscales, hyperparameters = fit_relevance(name, rows, RelevancePrior())
        return Prior(name, Embedding(torch.diag(1 / lengthscales)), hyperparameters)

    usual = fit(kernel or "matern52")
    if kernel is not None or usual.hyperparameters.ridge > _NOISELESS_RIDGE:
        return usual
    smoothest = fit("rbf")
    return smoothest if _gain(products, rows, smoothest, over=usual).is_clear else usual


def _gain(products: Products, rows: Rows, prior: Prior, over: Prior) -> Gain:
    return Gain.of(_errors(products, rows, prior), over=_errors(products, rows, over))


def with_known_noise(products: Products, rows: Rows, prior: Prior, unit: float) -> Prior:
    """The lengthscale and the scale fitted again, with the noise held at unit / weight."""
    products = replace(products, kernel=prior.kernel)
    rows = prior.embedding(rows)
    stated = unit / rows.weight
    fitted, _ = fit_known_noise(products, rows, stated, (_NONE, _NONE), prior.hyperparameters)
    return prior._replace(hyperparameters=replace(fitted, ridge=unit / fitted.scale))


def _errors(products: Products, rows: Rows, prior: Prior) -> Errors:
    rows, fit = _profiled(products, rows, prior)
    residual, variance = left_out_errors(fit.precision, fit.alpha, rows)
    return Errors(residual.square(), fit.scale * variance)


def _profiled(products: Products, rows: Rows, prior: Prior) -> tuple[Rows, Profiled]:
    rows = moved(prior.embedding(rows), products.device)
    z = rows.x.double() / prior.hyperparameters.lengthscale
    noise = prior.hyperparameters.ridge / rows.weight
    return rows, profiled(noisy_kernel(replace(products, kernel=prior.kernel), z, noise), rows.y)
