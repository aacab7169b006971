"""Stage 1: learn the kernel's metric M (GP-RFM, Algorithm 1).

Each round fits kernel ridge regression in the current metric, and replaces M by the average outer product
of that function's gradients, plus a ridge.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from scalerfm._embedding import Embedding
from scalerfm._ridge import KernelRidge, fit_ridge
from scalerfm._settings import Settings
from scalerfm._training import Training
from scalerfm_solvers._agop import agop
from scalerfm_solvers._likelihood import Hyperparameters, fit_likelihood, rms_distance
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import Shards, capped, sample

_GRADIENT_ROWS = 8_192  # a d × d average needs few rows
_PROBE_ROWS = 4_096
_LIKELIHOOD_ROWS = 1_000
_LENGTHSCALE, _RIDGE = 3.0, 0.005  # the first in RMS distances between rows
_SLIGHT = 0.02  # a wide table's last directions, with this share of the variance, are not worth their time


@dataclass(frozen=True)
class Metric:
    matrix: Tensor  # M, (d, d)
    embedding: Embedding  # a factor of M
    sensitivity: Tensor  # (d,) the mean squared derivative in each coordinate, times its variance


def learn_metric(training: Training, settings: Settings) -> Metric:
    shards = capped(training.shards, settings.max_round_rows, settings.seed("rounds"))
    probe = sample(shards, _PROBE_ROWS, settings.seed("probe"))
    probed = capped(shards, settings.max_round_rows and _GRADIENT_ROWS, settings.seed("gradients"))
    candidates: list[Metric] = []
    matrix, errors = _first_matrix(settings, probe), []
    # Gradients need a rougher fit than predictions do.
    rough = replace(settings, n_centres=(settings.n_centres + 1) // 2, tolerance=min(5 * settings.tolerance, 0.5))
    n_fits = 1 if settings.form == "fixed" else settings.n_rounds + 1

    with settings.progress.stage("Learning the metric", n_fits) as advance:
        for _ in range(n_fits):
            embedding = _factor(matrix)
            if candidates and settings.form == "full" and settings.lengthscale == "auto":
                embedding = embedding.principal(probe, slight=_SLIGHT)
            fitted = _round_hyperparameters(embedding(probe), training, settings)
            function = fit_ridge(shards, embedding, fitted, rough)
            outer = _outer_product(function, probed, settings)
            candidates.append(Metric(matrix, embedding, outer.diagonal() * probe.x.var(0, correction=0)))
            if training.can_tune and settings.select_round:
                errors.append(_rmse(function, training.tuning, settings))
            matrix = _next_matrix(outer, settings)
            advance(1)

    return candidates[int(np.argmin(errors)) if errors else -1]


def final_hyperparameters(training: Training, embedding: Embedding, settings: Settings) -> Hyperparameters:
    """For a function that is kept: by likelihood, unless the user fixed the lengthscale or the ridge."""
    probe = embedding(sample(training.everything, _LIKELIHOOD_ROWS, settings.seed("likelihood")))
    if settings.lengthscale == "auto" and settings.ridge == "auto":
        return fit_likelihood(settings.products, probe)
    return _round_hyperparameters(probe, training, settings)


def _round_hyperparameters(embedded: Rows, training: Training, settings: Settings) -> Hyperparameters:
    """A rule of thumb serves: the gradients' directions hardly depend on these."""
    lengthscale = (
        _LENGTHSCALE * rms_distance(embedded.x) if settings.lengthscale == "auto" else float(settings.lengthscale)
    )
    ridge = _RIDGE if settings.ridge == "auto" else float(settings.ridge) / training.mean_weight
    return Hyperparameters(0.0, 1.0, lengthscale, ridge)


def _first_matrix(settings: Settings, probe: Rows) -> Tensor:
    d = probe.x.shape[1]
    if isinstance(settings.feature_matrix, str):
        return torch.eye(d, dtype=torch.float64)
    matrix = torch.tensor(np.asarray(settings.feature_matrix, np.float64))
    if len(matrix) != d:
        raise ValueError(
            f"feature_matrix is {len(matrix)} × {len(matrix)}, but this data encodes to {d} coordinates. Use a "
            "matrix learned on the same columns and levels (see encoded_feature_names_), or feature_matrix='full'."
        )
    return matrix


def _factor(matrix: Tensor) -> Embedding:
    values, vectors = torch.linalg.eigh(matrix)
    kept = values > 1e-9 * values[-1]
    return Embedding((vectors[:, kept] * values[kept].sqrt()).flip(1))


def _outer_product(function: KernelRidge, shards: Shards[Rows], settings: Settings) -> Tensor:
    """The AGOP in the encoded coordinates, by the chain rule from the kernel's own."""
    embedded, factor = shards.map(function.embedding), function.embedding.factor
    return (
        factor
        @ agop(settings.products, embedded, function.centres, function.alpha, settings.centre_gradients)
        @ factor.T
    )


def _next_matrix(outer: Tensor, settings: Settings) -> Tensor:
    identity = torch.eye(len(outer), dtype=outer.dtype)
    if outer.trace() < 1e-30:  # a flat function prefers no direction
        return identity
    matrix = outer * identity if settings.form == "diagonal" else (outer + outer.T) / 2
    if settings.lengthscale == "auto":
        matrix = matrix / matrix.diagonal().mean()
    return matrix + settings.metric_ridge * identity


def _rmse(function: KernelRidge, rows: Rows, settings: Settings) -> float:
    squared = (function.predict(settings.products, rows) - rows.y).square()
    return float((squared @ rows.weight / rows.weight.sum()).sqrt())
