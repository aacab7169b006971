"""Learning the kernel's metric M from the average gradient outer product (GP-RFM, Algorithm 1).

Each round fits kernel ridge regression f in the current metric, and sets

    M ← mean(∇f ∇f') + λ I        (d, d)

A round costs one solve, and one product with the kernel's gradient. Several outputs share the
solve, and their AGOPs are summed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeVar

import torch
from torch import Tensor

from scalerfm._encoding import LEAST_TUNING_ROWS, Training
from scalerfm._metric.effort import EFFORTS
from scalerfm._metric.embedding import Embedding
from scalerfm._metric.options import MetricOptions, SolverOptions
from scalerfm._metric.prior import fit_prior
from scalerfm._metric.ridge import ON_CENTRES, KernelRidge, fit_ridge, ridge_solver
from scalerfm._metric.solves import Solve
from scalerfm._runtime import Context
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import Hyperparameters, agop, rms_distance
from scalerfm_solvers._shards import Rows, Shards, capped, sample

# Arbitrary sample sizes. A d × d average, a mean distance and four numbers each need few rows.
_GRADIENT_ROWS = 8_192  # for the AGOP
_PROBE_ROWS = 4_096  # for the lengthscale
_LIKELIHOOD_ROWS = 1_000  # for the kept function's hyperparameters
# Rules of thumb, since the gradients' directions hardly depend on them.
_LENGTHSCALE = 3.0  # in RMS distances between rows
_RIDGE = 0.005  # for a target of unit variance
_SLIGHT = (
    0.02  # arbitrary: a wide table's last directions, with this share of variance, are dropped
)

T = TypeVar("T")


@dataclass(frozen=True)
class Metric:
    matrix: Tensor  # M, (d, d)
    embedding: Embedding  # a factor of M
    # (d,) or (t, d): the mean squared derivative in each coordinate, times its variance
    sensitivity: Tensor
    solves: tuple[Solve, ...] = ()
    own_errors: tuple[float, ...] = ()  # of each output in its own metric, over that in this one
    rmse: float = 0.0  # of its round's function, on the tuning rows


@dataclass(frozen=True)
class Round:
    metric: Metric
    alpha: Tensor  # where the next round's solve starts
    outer: Tensor  # the AGOP, of each output if there are several
    errors: tuple[float, ...]  # of each, on the tuning rows

    @property
    def error(self) -> float:
        return math.hypot(*self.errors)


def learn_metric(training: Training, options: MetricOptions, context: Context) -> Metric:
    """The metric of the round with the least error on the tuning rows, or else of the last."""
    rows = _RoundRows.of(training, options.max_rows, context)
    solver = ridge_solver(options.solver, rows.shards.reduce(len), context.rates)
    if solver in ON_CENTRES:  # the full kernel's solvers are held to the direct answer
        options = replace(options, solver=_rougher(options.solver))
    on_all_workers = options.max_rows is None or solver == "cg"

    def run(stage: str, work: Callable[[Context], T]) -> T:
        return context.resume(
            stage, partial(work, context) if on_all_workers else partial(context.on_a_worker, work)
        )

    rounds: list[Round] = []
    selects = options.select_round and len(rows.tuning) >= LEAST_TUNING_ROWS
    may_stop = selects and options.stops_early and len(rows.tuning) >= options.least_judges
    n_fits = 1 if options.form == "fixed" else options.n_rounds + 1
    with context.progress.stage("Learning the metric", n_fits) as advance:
        for number in range(n_fits):
            stage = f"round {number}"
            fit = partial(_fit_round, stage, rows, rounds[-1] if rounds else None, options)
            rounds.append(run(stage, fit))
            advance(1)
            if may_stop and _has_settled(rounds, options.least_gain):
                advance(n_fits - len(rounds))
                break

    kept = min(rounds, key=lambda each: each.error) if selects else rounds[-1]
    solves = tuple(solve for each in rounds for solve in each.metric.solves)
    metric = replace(kept.metric, solves=solves, rmse=kept.error)
    learns = options.form != "fixed" and options.n_rounds and len(rows.tuning) >= LEAST_TUNING_ROWS
    if training.strata is None and rows.tuning.several and learns:
        metric = replace(
            metric, own_errors=run("own metrics", partial(_own_errors, rows, kept, options))
        )
    return metric


def _has_settled(rounds: list[Round], least_gain: float) -> bool:
    """The first update is never the last, since a weak signal may take two to show."""
    *earlier, last = (each.error for each in rounds)
    return len(earlier) > 1 and last > (1 - least_gain) * min(earlier)


def _own_errors(
    rows: "_RoundRows", shared: Round, options: MetricOptions, context: Context
) -> tuple[float, ...]:
    """From one more round for each output, in the metric of its own gradients."""
    ratios = []
    for place, error in enumerate(shared.errors):
        last = replace(shared, alpha=shared.alpha[:, place], outer=shared.outer[place])
        own = _fit_round("own metric", rows.output(place), last, options, context)
        ratios.append(own.errors[0] / (error or 1))
    return tuple(ratios)


def fit_function(
    training: Training, embedding: Embedding, options: MetricOptions, context: Context
) -> tuple[str, KernelRidge]:
    """The kernel's name, and kernel ridge regression on every row.

    A lengthscale or a ridge that is given holds for one kernel only, so none is then chosen.
    """
    with context.progress.stage("Fitting every row", 1):
        n_rows = round(EFFORTS[options.effort].likelihood_share * _LIKELIHOOD_ROWS)
        rows = sample(training.everything, n_rows, context.seed("likelihood"))
        if options.lengthscale is None and options.ridge is None:
            chooses = options.kernel is None and training.horizon is None
            prior = context.on_a_worker(
                lambda own: fit_prior(own.products, rows, embedding, chooses)
            )
            hyperparameters = prior.hyperparameters
            context = context.with_kernel(prior.kernel)
        else:
            hyperparameters = _by_rule_of_thumb(embedding(rows), training.mean_weight, options)
        function = fit_ridge(
            training.everything, embedding, hyperparameters, options.solver, context, "function"
        )
    return context.products.kernel, function


@dataclass(frozen=True)
class _RoundRows:
    """The rows that every round sees."""

    shards: Shards[Rows]  # for the solve
    for_gradients: Shards[Rows]
    probe: Rows  # for the lengthscale
    variances: Tensor  # of the probe's coordinates, on the host
    tuning: Rows
    mean_weight: float

    @classmethod
    def of(cls, training: Training, max_rows: int | None, context: Context) -> Self:
        shards = capped(training.shards, max_rows, context.seed("rounds"))
        gradient_rows = None if max_rows is None else _GRADIENT_ROWS
        for_gradients = capped(shards, gradient_rows, context.seed("gradients"))
        probe = sample(shards, _PROBE_ROWS, context.seed("probe"))
        variances = probe.x.var(0, correction=0).cpu()
        tuning = _unrepeated(training.tuning, shards) if len(training.tuning) else training.tuning
        return cls(shards, for_gradients, probe, variances, tuning, training.mean_weight)

    def output(self, place: int) -> Self:
        own = partial(Rows.output, place=place)
        return replace(
            self, shards=self.shards.map(own), probe=own(self.probe), tuning=own(self.tuning)
        )


def _unrepeated(tuning: Rows, fitted: Shards[Rows]) -> Rows:
    """Any metric predicts a row that repeats a fitted one. If most do, only the others can judge."""

    def repeated_in(rows: Rows) -> Tensor:
        return torch.isin(tuning.identity.to(rows.device), rows.identity)

    repeated = fitted.reduce(repeated_in, torch.logical_or)
    return tuning[~repeated] if repeated.sum() > len(tuning) / 2 else tuning


def _fit_round(
    stage: str, rows: _RoundRows, last: Round | None, options: MetricOptions, context: Context
) -> Round:
    if last is None:
        matrix = _first_matrix(options, width=rows.probe.x.shape[1])
    else:
        matrix = _next_matrix(last.outer.sum(0) if rows.probe.several else last.outer, options)
    embedding = _factor(matrix)
    if last is not None and options.form == "full" and options.lengthscale is None:
        embedding = embedding.principal(rows.probe, slight=_SLIGHT)

    hyperparameters = _by_rule_of_thumb(embedding(rows.probe), rows.mean_weight, options)
    start = None if last is None else last.alpha
    function = fit_ridge(
        rows.shards, embedding, hyperparameters, options.solver, context, stage, start
    )

    outer = _outer_product(context.products, function, rows.for_gradients, options.centre_gradients)
    sensitivity = outer.diagonal(dim1=-2, dim2=-1) * rows.variances
    metric = Metric(matrix, embedding, sensitivity, (function.solve,))
    errors = _rmse(context.products, function, rows.tuning) if len(rows.tuning) else (0.0,)
    return Round(metric, function.alpha, outer, errors)


def _rougher(solver: SolverOptions) -> SolverOptions:
    """Gradients need a rougher fit than predictions do."""
    n_centres = (solver.n_centres + 1) // 2
    return replace(solver, n_centres=n_centres, tolerance=min(5 * solver.tolerance, 0.5))


def _by_rule_of_thumb(
    embedded: Rows, mean_weight: float, options: MetricOptions
) -> Hyperparameters:
    lengthscale = options.lengthscale or _LENGTHSCALE * rms_distance(embedded.x)
    ridge = _RIDGE if options.ridge is None else options.ridge / mean_weight
    return Hyperparameters(mean=0.0, scale=1.0, lengthscale=lengthscale, ridge=ridge)


def _first_matrix(options: MetricOptions, width: int) -> Tensor:
    if options.matrix is None:
        return torch.eye(width, dtype=torch.float64)
    if (given := len(options.matrix)) != width:
        raise ValueError(
            f"feature_matrix is {given} × {given}, but this data encodes to {width} coordinates. "
            "Use a matrix learned on the same columns and levels (see encoded_feature_names_), "
            "or feature_matrix='full'."
        )
    return torch.tensor(options.matrix)


def _next_matrix(outer: Tensor, options: MetricOptions) -> Tensor:
    identity = torch.eye(len(outer), dtype=outer.dtype)
    if outer.trace() < 1e-30:  # a flat function prefers no direction
        return identity
    matrix = outer * identity if options.form == "diagonal" else (outer + outer.T) / 2
    if options.lengthscale is None:
        matrix = matrix / matrix.diagonal().mean()
    return matrix + options.metric_ridge * identity


def _factor(matrix: Tensor) -> Embedding:
    """A with M = A A', whose widest direction comes first."""
    values, vectors = torch.linalg.eigh(matrix)
    kept = values > 1e-9 * values[-1]
    return Embedding((vectors[:, kept] * values[kept].sqrt()).flip(1))


def _outer_product(
    products: Products, function: KernelRidge, shards: Shards[Rows], centred: bool
) -> Tensor:
    """The AGOP in the encoded coordinates, by the chain rule from the kernel's own."""
    embedded = shards.map(function.embedding)
    inner = agop(products, embedded, function.centres, function.alpha, centred)
    factor = function.embedding.factor
    return factor @ inner @ factor.T


def _rmse(products: Products, function: KernelRidge, rows: Rows) -> tuple[float, ...]:
    squared = (function.predict(products, rows, rough=True) - rows.y).square()
    return tuple((rows.weight @ squared / rows.weight.sum()).sqrt().view(-1).tolist())
