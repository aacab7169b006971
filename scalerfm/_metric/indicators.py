"""A classification as a regression on the classes' indicators, for the stages that fit a function."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from scalerfm._encoding import Training, class_of
from scalerfm._metric.embedding import Embedding
from scalerfm._metric.options import MetricOptions, SolverOptions
from scalerfm._metric.prior import fit_prior
from scalerfm._metric.ridge import KernelRidge, fit_ridge
from scalerfm._metric.rounds import Metric, learn_metric
from scalerfm._runtime import Context
from scalerfm_solvers._shards import Rows, Shards, in_blocks, sample

# Arbitrary.
_MOST_CLASSES = 32  # the commonest, whose gradients make the AGOP
_LIKELIHOOD_ROWS = 1_000


def learn_class_metric(training: Training, options: MetricOptions, context: Context) -> Metric:
    assert training.strata is not None
    priors = training.strata.priors
    ranked = priors.argsort(descending=True, stable=True)
    classes = ranked[0] if len(priors) == 2 else ranked[:_MOST_CLASSES]
    indicators = partial(as_indicators, classes, priors)
    shards = _sampled(training, options.max_rows, context).map(indicators)
    regression = replace(training, shards=shards, tuning=indicators(training.tuning))
    metric = learn_metric(regression, options, context)
    return replace(metric, sensitivity=metric.sensitivity.view(-1, len(metric.matrix)).sum(0))


def fit_indicators(
    training: Training,
    embedding: Embedding,
    max_rows: int | None,
    solver: SolverOptions,
    context: Context,
) -> KernelRidge:
    """Of every class, less its prior. The tuning rows stay unseen."""
    assert training.strata is not None
    priors = training.strata.priors
    indicators = partial(as_indicators, torch.arange(len(priors)), priors)
    shards = _sampled(training, max_rows, context).map(indicators)

    def fit(own: Context) -> KernelRidge:
        rows = sample(shards, _LIKELIHOOD_ROWS, own.seed("likelihood"))
        rows = replace(rows, weight=rows.weight / rows.weight.mean())
        prior = fit_prior(own.products, rows, embedding, chooses_kernel=False)
        return fit_ridge(shards, embedding, prior.hyperparameters, solver, own, "global model")

    with context.progress.stage("Fitting the centres", 1):
        return fit(context) if max_rows is None else context.on_a_worker(fit)


def _sampled(training: Training, count: int | None, context: Context) -> Shards[Rows]:
    """As `capped`."""
    assert training.strata is not None
    if count is None:
        return training.shards
    rows = training.strata.sample(training.shards, count, context.seed("classes"))
    cards = training.shards.cards
    return in_blocks(rows).on_cards(cards and replace(cards, resident=True))


def as_indicators(classes: Tensor, priors: Tensor, rows: Rows) -> Rows:
    """Of one class, or (n, classes) of several. Repeats may then be merged whatever their class."""
    codes = class_of(rows.y).view(-1, *[1] * classes.ndim)
    y = (codes == classes.to(rows.device)).double() - priors[classes].to(rows.device)
    return replace(
        rows, y=y, baseline=y.new_zeros(()).expand_as(y), identity=rows.identity - codes.flatten()
    )
