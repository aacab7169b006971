"""The method, stage by stage: encode, learn the metric, fit the posterior, calibrate."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from scalerfm._calibration.conformal import Calibration, Scored
from scalerfm._calibration.curves import Shape, Symmetric
from scalerfm._calibration.forecast import Rehearsal
from scalerfm._calibration.noise import NoiseModel
from scalerfm._calibration.sharp import Sharp
from scalerfm._calibration.sharp_gp import SharpGP
from scalerfm._data.batches import Batch
from scalerfm._data.encoder import Encoder
from scalerfm._data.splits import Split
from scalerfm._data.target import Target
from scalerfm._job import Job
from scalerfm._metric import final_hyperparameters, learn_metric
from scalerfm._model import Model, PointModel, scored
from scalerfm._plan import Plan, check_matrices, check_rows
from scalerfm._posteriors.base import QUERY_ROWS, Posterior
from scalerfm._posteriors.choice import fit_posterior
from scalerfm._posteriors.vecchia import VecchiaPosterior
from scalerfm._ridge import fit_ridge
from scalerfm._schema import Schema
from scalerfm._settings import Settings
from scalerfm._training import Training
from scalerfm_solvers._rows import uniform
from scalerfm_solvers._shards import in_blocks

# The global posteriors' variance costs more a row.
_REHEARSAL_ROWS = {"vecchia": 100_000, "nystrom": 30_000, "exact": 30_000}


def fit_point_model(job: Job) -> PointModel:
    settings = job.settings
    check_matrices(settings, job.census.rows, posterior=None)
    split = job.hold_out(0, tune=settings.select_round and settings.form != "fixed")
    target, encoder = job.fit_target(split), job.fit_encoder(split)
    check_rows(settings, job.census.rows, len(encoder.outputs), posterior=None)
    encoder, training = job.prepare(split, encoder, target)
    metric = learn_metric(training, settings)
    with settings.progress.stage("Fitting every row", 1):
        fitted = final_hyperparameters(training, metric.embedding, settings)
        function = fit_ridge(training.everything, metric.embedding, fitted, settings)
    return PointModel(Schema.of(job, encoder, target, metric), settings.kernel, function)


def fit_model(job: Job) -> Model:
    plan = Plan.of(job)
    job = replace(job, settings=replace(job.settings, posterior=plan.posterior))
    target, encoder = job.fit_target(plan.split), job.fit_encoder(plan.split)
    check_rows(job.settings, job.census.rows, len(encoder.outputs), plan.posterior)
    model = _fit_uncalibrated(job, plan.split, encoder, target)
    if plan.folds:
        model = replace(model, calibration=Calibration.fit(_cross_scores(job, plan.folds, encoder, target)))
    elif plan.calibrates:
        model = replace(model, calibration=Calibration.fit(_held_out_scores(job, plan.split, model)))
        if job.notes.order_by:  # the latest rows matter most, so they join the model once they have calibrated it
            everything = job.encoded(model.schema.encoder, target, plan.split).cache()
            model = replace(model, posterior=model.posterior.refit(everything, job.settings))
    return model


def _fit_uncalibrated(job: Job, split: Split, encoder: Encoder, target: Target) -> Model:
    settings = job.settings
    encoder, training = job.prepare(split, encoder, target)
    metric = learn_metric(training, settings)
    posterior = fit_posterior(training, metric.embedding, settings)
    usual, noise, shape = _fit_spread(training, posterior, settings)
    schema = Schema.of(job, encoder, target, metric)
    return Model(schema, settings.kernel, settings.posterior, posterior, usual, noise, shape)


def _fit_spread(training: Training, posterior: Posterior, settings: Settings) -> tuple[float, NoiseModel | None, Shape]:
    """Learn how the error varies from row to row: its size, and then its quantiles."""
    varies = settings.noise == "varying" and training.can_tune
    learns = varies or settings.calibration in ("sharp", "sharp-gp")
    generator = settings.generator("spread")
    with settings.progress.stage("Learning the spread", 3) as advance:
        rehearsal = Rehearsal.run(
            posterior, training, _REHEARSAL_ROWS[settings.posterior] if learns else QUERY_ROWS, settings
        )
        advance(1)
        noise = NoiseModel.fit(rehearsal, generator) if varies else None
        advance(1)
        if noise is not None:
            rehearsal = replace(rehearsal, forecast=noise(rehearsal.forecast))
        shape: Shape = Symmetric(scaled=settings.calibration != "residual")
        if settings.calibration == "sharp" and training.can_tune:
            shape = Sharp.fit(rehearsal, None if noise is None else noise.basis, generator)
        elif settings.calibration == "sharp-gp" and training.can_tune:
            shape = SharpGP.fit(rehearsal, posterior, settings.products, generator)
    return rehearsal.usual, noise, shape


def _held_out_scores(job: Job, split: Split, model: Model) -> Iterator[Scored]:
    settings, products = job.settings, job.settings.products
    n_rows = job.census.calibration_rows(split)
    share = (settings.max_calibration_rows or n_rows) / n_rows if job.notes.order_by else 1.0

    def chosen(batch: Batch) -> Batch:
        return batch.where(split.calibrates(batch) & (uniform(batch.position, settings.seed("window")) < share))

    # With a horizon, a row of the last window is predicted from all that was known a horizon before it.
    rolling, horizon = None, job.horizon
    if horizon is not None and settings.horizon is not None and isinstance(model.posterior, VecchiaPosterior):
        rolling = model.posterior.reindex(job.encoded(model.schema.encoder, model.schema.target, split), settings)

    with settings.progress.stage("Calibrating", min(share, 1) * n_rows) as advance:
        for batch in filter(len, job.batches.map(chosen)):
            if rolling is None or horizon is None:
                prediction = model.predict(batch, products)
            else:
                blocks = in_blocks(job.encode(batch, model.schema.encoder, model.schema.target, split), QUERY_ROWS)
                parts = [(rows, rolling.rehearse(products, rows, horizon.cutoffs(rows))) for rows in blocks]
                prediction = model.complete(parts, np.full(len(batch), -1), products)
            yield scored(prediction, batch)
            advance(len(batch))


def _cross_scores(job: Job, folds: list[Split], encoder: Encoder, target: Target) -> Iterator[Scored]:
    """Each fold's scores, from a model that was fitted, all stages afresh, without that fold."""
    quiet = replace(job, settings=replace(job.settings, verbose=0))
    with job.settings.progress.stage("Cross-calibrating", len(folds)) as advance:
        for fold in folds:
            yield from _held_out_scores(quiet, fold, _fit_uncalibrated(quiet, fold, encoder, target))
            advance(1)
