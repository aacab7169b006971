"""Stage 1: learn the kernel's metric M (GP-RFM, Algorithm 1).

Each round fits kernel ridge regression in the current metric, and replaces M by the average outer product
of that function's gradients, plus a ridge.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding import Training
from scalerfm._metric.embedding import Embedding
from scalerfm._metric.ridge import ON_CENTRES, KernelRidge, fit_ridge, ridge_solver
from scalerfm._metric.solves import Solve
from scalerfm._runtime import Settings
from scalerfm_solvers._learning import Hyperparameters, agop, fit_likelihood, rms_distance
from scalerfm_solvers._shards import Rows, Shards, capped, sample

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
    solves: tuple[Solve, ...] = ()


@dataclass(frozen=True)
class Round:
    metric: Metric
    alpha: Tensor  # where the next round's solve starts
    outer: Tensor  # the AGOP
    error: float  # on the tuning rows


def learn_metric(training: Training, settings: Settings) -> Metric:
    lesson, rounds = _RoundRows.of(training, settings), list[Round]()
    n_fits = 1 if settings.form == "fixed" else settings.n_rounds + 1
    solver = ridge_solver(settings, lesson.shards.reduce(len))
    # Gradients need a rougher fit than predictions do. The full kernel's solvers are held to the direct answer.
    rough = replace(settings, n_centres=(settings.n_centres + 1) // 2, tolerance=min(5 * settings.tolerance, 0.5))
    used = rough if solver in ON_CENTRES else settings
    shared = settings.max_round_rows is None or solver == "cg"

    with settings.progress.stage("Learning the metric", n_fits) as advance:
        for number in range(n_fits):
            work = partial(lesson.fit, f"round {number}", rounds[-1] if rounds else None)
            rounds.append(
                settings.resume(f"round {number}", partial(work, used) if shared else partial(used.on_a_worker, work))
            )
            advance(1)

    best = min(rounds, key=lambda each: each.error) if training.can_tune and settings.select_round else rounds[-1]
    return replace(best.metric, solves=tuple(solve for each in rounds for solve in each.metric.solves))


@dataclass(frozen=True)
class _RoundRows:
    """The rows that every round sees."""

    shards: Shards[Rows]  # for the solve
    probed: Shards[Rows]  # for the gradients
    probe: Rows  # for the lengthscale
    variances: Tensor  # of the probe's coordinates, on the host
    tuning: Rows
    mean_weight: float

    @classmethod
    def of(cls, training: Training, settings: Settings) -> "_RoundRows":
        shards = capped(training.shards, settings.max_round_rows, settings.seed("rounds"))
        probed = capped(shards, settings.max_round_rows and _GRADIENT_ROWS, settings.seed("gradients"))
        probe = sample(shards, _PROBE_ROWS, settings.seed("probe"))
        return cls(shards, probed, probe, probe.x.var(0, correction=0).cpu(), training.tuning, training.mean_weight)

    def fit(self, stage: str, last: Round | None, settings: Settings) -> Round:
        matrix = _first_matrix(settings, self.probe) if last is None else _next_matrix(last.outer, settings)
        embedding = _factor(matrix)
        if last is not None and settings.form == "full" and settings.lengthscale == "auto":
            embedding = embedding.principal(self.probe, slight=_SLIGHT)
        hyperparameters = _round_hyperparameters(embedding(self.probe), self.mean_weight, settings)
        function = fit_ridge(
            self.shards, embedding, hyperparameters, settings, stage, None if last is None else last.alpha
        )
        outer = _outer_product(function, self.probed, settings)
        metric = Metric(matrix, embedding, outer.diagonal() * self.variances, (function.solve,))
        return Round(metric, function.alpha, outer, _rmse(function, self.tuning, settings) if len(self.tuning) else 0.0)


def final_hyperparameters(training: Training, embedding: Embedding, settings: Settings) -> Hyperparameters:
    """For a function that is kept: by likelihood, unless the user fixed the lengthscale or the ridge."""
    probe = embedding(sample(training.everything, _LIKELIHOOD_ROWS, settings.seed("likelihood")))
    if settings.lengthscale == "auto" and settings.ridge == "auto":
        return settings.on_a_worker(lambda own: fit_likelihood(own.products, probe))
    return _round_hyperparameters(probe, training.mean_weight, settings)


def _round_hyperparameters(embedded: Rows, mean_weight: float, settings: Settings) -> Hyperparameters:
    """A rule of thumb serves: the gradients' directions hardly depend on these."""
    lengthscale = (
        _LENGTHSCALE * rms_distance(embedded.x) if settings.lengthscale == "auto" else float(settings.lengthscale)
    )
    ridge = _RIDGE if settings.ridge == "auto" else float(settings.ridge) / mean_weight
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
    inner = agop(settings.products, embedded, function.centres, function.alpha, settings.centre_gradients)
    return factor @ inner @ factor.T


def _next_matrix(outer: Tensor, settings: Settings) -> Tensor:
    identity = torch.eye(len(outer), dtype=outer.dtype)
    if outer.trace() < 1e-30:  # a flat function prefers no direction
        return identity
    matrix = outer * identity if settings.form == "diagonal" else (outer + outer.T) / 2
    if settings.lengthscale == "auto":
        matrix = matrix / matrix.diagonal().mean()
    return matrix + settings.metric_ridge * identity


def _rmse(function: KernelRidge, rows: Rows, settings: Settings) -> float:
    squared = (function.predict(settings.products, rows, rough=True) - rows.y).square()
    return float((squared @ rows.weight / rows.weight.sum()).sqrt())
