"""The method, stage by stage: encode, learn the metric, fit the posterior, calibrate."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from scalerfm._calibration import Calibration, Scored, Shape, Sharp, SharpGP, Symmetric
from scalerfm._encoding import Encoder, Split, Target, Training, TrainingTable
from scalerfm._fit.checkpoint import Checkpoint
from scalerfm._fit.costs import Estimate, check_room, working_bytes
from scalerfm._fit.plan import Plan
from scalerfm._metric import final_hyperparameters, fit_ridge, learn_metric
from scalerfm._noise import GlobalNoise, LeaveOneOut, NoiseModel
from scalerfm._posteriors import QUERY_ROWS, Posterior, VecchiaPosterior, fit_posterior
from scalerfm._predict import Model, PointModel, Schema, scored
from scalerfm._runtime import Settings, afresh
from scalerfm._tables import Batch
from scalerfm_solvers._machine import map_together, moved
from scalerfm_solvers._shards import placed, uniform

# The global posteriors' variance costs more a row.
_REHEARSAL_ROWS = {"vecchia": 65_536, "nystrom": 30_000, "exact": 30_000}


def fit_point_model(job: TrainingTable) -> PointModel:
    plan = Plan.of_point_model(job)
    job, encoder, target = _begin(job, plan)
    settings, (encoder, training) = job.settings, job.prepare(plan.split, encoder, target)
    metric = learn_metric(training, settings)
    with settings.progress.stage("Fitting every row", 1):
        hyperparameters = final_hyperparameters(training, metric.embedding, settings)
        function = fit_ridge(training.everything, metric.embedding, hyperparameters, settings, "function")
    return PointModel(Schema.of(job, encoder, target, metric), settings.kernel, function)


def fit_model(job: TrainingTable) -> Model:
    plan = Plan.of(job)
    job, encoder, target = _begin(job.using(posterior=plan.posterior), plan)
    if plan.folds:
        model, scores = _cross_fit(job, plan, encoder, target)
    else:
        model = _fit_uncalibrated(job, plan.split, encoder, target)
        scores = _held_out_scores(job, plan.split, model)
    if plan.calibrates:
        calibrate = partial(Calibration.fit, scores, scratch_dir=job.settings.scratch_dir)
        model = replace(model, calibration=job.settings.resume("calibration", calibrate))
    if plan.calibrates and job.roles.order_by:
        # The latest rows matter most, so they join the model once they have calibrated it.
        everything = job.trusted(target).map(job.encoding(model.schema.encoder, target, plan.split)).cache()
        everything = placed(everything, job.settings.products.used_names)
        model = replace(model, posterior=model.posterior.refit(everything, job.settings))
    job.workspace.kept = model.index_file
    return model


def _begin(job: TrainingTable, plan: Plan) -> tuple[TrainingTable, Encoder, Target]:
    """Survey the table, and settle where its rows will be kept."""
    working_bytes(job, plan, len(job.features))  # a refusal need not wait for the survey
    if job.settings.checkpoint_dir is not None:
        job = job.using(resume=Checkpoint.open(job, "RFMRegressor" if plan.posterior is None else "RFMGPRegressor"))
    target, encoder = job.settings.resume("survey", lambda: (job.fit_target(plan.split), job.fit_encoder(plan.split)))
    check_room(job, estimate := Estimate.of(job, plan, len(encoder.outputs)))
    runner = job.workspace.sized(estimate.on_disk, working_bytes(job, plan, len(encoder.outputs)))
    return job.using(runner=runner), encoder, target


def _fit_uncalibrated(job: TrainingTable, split: Split, encoder: Encoder, target: Target) -> Model:
    settings, (encoder, training) = job.settings, job.prepare(split, encoder, target)
    metric = learn_metric(training, settings)
    posterior = settings.resume(
        "posterior", lambda: fit_posterior(training, metric.embedding, settings, GlobalNoise.fit)
    )
    novelty_threshold, noise, shape = settings.resume("spread", lambda: _fit_spread(training, posterior, settings))
    schema = Schema.of(job, encoder, target, metric)
    return Model(
        schema,
        settings.kernel,
        settings.posterior,
        posterior,
        novelty_threshold,
        noise,
        shape,
        not settings.blind_spread,
    )


def _fit_spread(training: Training, posterior: Posterior, settings: Settings) -> tuple[float, NoiseModel | None, Shape]:
    """Learn how the error varies from row to row: its size, and then its quantiles."""
    learns = settings.noise == "varying" or settings.calibration in ("sharp", "sharp-gp")
    n_rows, can_tune = _REHEARSAL_ROWS[settings.posterior] if learns else QUERY_ROWS, training.can_tune
    with settings.progress.stage("Learning the spread", 2) as advance:
        rehearsal = LeaveOneOut.run(posterior, training, n_rows, settings)
        advance(1)
        if not (learns and can_tune):
            return rehearsal.novelty_threshold, None, Symmetric(scaled=settings.calibration != "residual")
        return rehearsal.novelty_threshold, *settings.on_a_worker(partial(_fit_noise_and_shape, rehearsal, posterior))


def _fit_noise_and_shape(
    rehearsal: LeaveOneOut, posterior: Posterior, settings: Settings
) -> tuple[NoiseModel | None, Shape]:
    generator, products, noise = settings.generator("spread"), settings.products, None
    rehearsal = moved(rehearsal, products.device)
    if settings.noise == "varying":
        noise = NoiseModel.fit(rehearsal, generator)
        rehearsal = replace(rehearsal, forecast=noise(rehearsal.forecast))
    if settings.calibration == "sharp":
        return noise, Sharp.fit(rehearsal, None if noise is None else noise.basis, generator)
    if settings.calibration == "sharp-gp":
        return noise, SharpGP.fit(rehearsal, posterior, products, generator)
    return noise, Symmetric(scaled=settings.calibration != "residual")


def _held_out_scores(job: TrainingTable, split: Split, model: Model) -> Iterator[Scored]:
    settings, products, seed = job.settings, job.settings.products, job.settings.seed("window")
    n_rows, encode = job.census.calibration_rows(split), job.encoding(model.schema.encoder, model.schema.target, split)
    share = (settings.max_calibration_rows or n_rows) / n_rows if job.roles.order_by else 1.0

    # With a horizon, a row of the last window is predicted from all that was known a horizon before it.
    rolling, horizon = None, job.horizon
    if horizon is not None and settings.horizon is not None and isinstance(model.posterior, VecchiaPosterior):
        rolling = model.posterior.reindex(job.trusted(model.schema.target).map(encode), settings)

    def score(batch: Batch) -> Scored | None:
        if not len(batch := batch.where(split.calibrates(batch) & (uniform(batch.position, seed) < share))):
            return None
        if rolling is None or horizon is None:
            return scored(model.predict(batch, products), batch)
        prediction = model.predict(
            batch, products, lambda rows: rolling.leave_one_out(products, rows, horizon.cutoffs(rows)), encode(batch)
        )
        return scored(prediction, batch)

    with settings.progress.over("Calibrating", job.batches) as batches:
        # A large table's calibration rows are too few of each block to keep the threads busy.
        sparse = n_rows < job.census.rows / 12 and settings.posterior == "vecchia" and products.on_host
        yield from filter(None, batches.map_on_threads(score) if sparse else batches.map(score))


def _cross_fit(job: TrainingTable, plan: Plan, encoder: Encoder, target: Target) -> tuple[Model, Iterator[Scored]]:
    """The model, and each fold's scores from another that was fitted, all stages afresh, without that fold.

    Fits this small cannot keep several threads busy, so each thread takes a whole one.
    """
    settings, quiet = job.settings, job.using(verbose=0, resume=afresh)
    here = not settings.runner.remote and settings.products.on_host

    def fit(split: Split) -> Model | list[Scored]:
        if split is plan.split:
            return _fit_uncalibrated(job.using(verbose=0), split, encoder, target)
        return list(_held_out_scores(quiet, split, _fit_uncalibrated(quiet, split, encoder, target)))

    with settings.progress.stage("Cross-fitting", 1 + len(plan.folds)) as advance:
        results: list[Any] = []
        for result in map_together(fit, [plan.split, *plan.folds], settings.runner.blocks_at_once if here else 1):
            results.append(result)
            advance(1)
    return results[0], itertools.chain(*results[1:])
