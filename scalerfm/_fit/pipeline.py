"""The method, a line for each stage: encode, learn the metric, fit the posterior, calibrate."""

from dataclasses import replace
from functools import partial

from scalerfm._calibration import Calibration
from scalerfm._encoding import Encoder, Split, Training, prepare
from scalerfm._fit.cross import fit_stretches, jackknifed, stretched, with_models
from scalerfm._fit.held_out import HeldOut
from scalerfm._fit.hiding import fit_unseen_values
from scalerfm._fit.known_noise import with_unexplained_noise
from scalerfm._fit.setup import Setup
from scalerfm._fit.splits import fit_and_hold_out
from scalerfm._fit.spread import Spread, fit_spread
from scalerfm._metric import Metric, fit_function, learn_metric
from scalerfm._model import Model, PointModel
from scalerfm._noise import GlobalNoise
from scalerfm._posteriors import FitNoise, fit_posterior
from scalerfm._runtime import Context, Workspace


def fit_model(setup: Setup, context: Context, workspace: Workspace) -> Model:
    model, held_out = fit_and_hold_out(_fit_split, setup, context)
    context = context.with_kernel(model.kernel)
    scored = held_out
    if setup.plan.folds:
        scored = [jackknifed(each, setup.posterior) for each in held_out]
        own, *of_folds = fit_stretches(model, scored)
        model = stretched(model, own)
        held_out, scored = (with_models(each, stretched, of_folds) for each in (held_out, scored))
    unseen = context.resume("unseen values", partial(fit_unseen_values, model, held_out, setup))
    model = replace(model, unseen=unseen, sketch=setup.survey.sketch)
    if setup.plan.calibrates:
        calibration = context.resume("calibration", partial(_calibration, scored, workspace))
        model = replace(model, calibration=calibration)
    if setup.has_latest_rows:
        everything = setup.every_row(model.schema.encoder, context)
        model = replace(
            model, posterior=model.posterior.refit(everything, setup.posterior, context)
        )
    return model


def _fit_split(setup: Setup, split: Split, context: Context) -> Model:
    """Every stage but the conformal step. None of them sees the split's calibration rows."""
    encoder, training = prepare(setup.table, setup.encoding(split, context), context)
    metric = learn_metric(training, setup.options.metric, context)
    encoder, training = with_unexplained_noise(encoder, training, metric, setup, context)
    return fit_in_metric(setup, encoder, training, metric, context)


def fit_in_metric(
    setup: Setup, encoder: Encoder, training: Training, metric: Metric, context: Context
) -> Model:
    posterior_stage = partial(
        fit_posterior,
        training,
        metric.embedding,
        setup.posterior,
        context,
        global_noise_of(setup),
        metric.rmse,
    )
    kernel, posterior = context.resume("posterior", posterior_stage)
    context = context.with_kernel(kernel)
    spread = Spread(
        *context.resume("spread", partial(fit_spread, training, posterior, setup, context))
    )
    schema = setup.schema(encoder, metric, training, context)
    return Model(schema, kernel, setup.posterior.name, posterior, **spread._asdict())


def global_noise_of(setup: Setup) -> FitNoise | None:
    stated = setup.table.roles.noise_variance is not None
    return GlobalNoise.fit if setup.options.spread.varying_noise and not stated else None


def fit_point_model(setup: Setup, context: Context) -> PointModel:
    encoder, training = prepare(setup.table, setup.encoding(setup.plan.split, context), context)
    metric = learn_metric(training, setup.options.metric, context)
    return fit_points_in_metric(setup, encoder, training, metric, context)


def fit_points_in_metric(
    setup: Setup, encoder: Encoder, training: Training, metric: Metric, context: Context
) -> PointModel:
    kernel, function = fit_function(training, metric.embedding, setup.options.metric, context)
    return PointModel(setup.schema(encoder, metric, training, context), kernel, function)


def _calibration(held_out: list[HeldOut[Model]], workspace: Workspace) -> Calibration:
    scores = (block for each in held_out for block in each.scores(each.scorer()))
    return Calibration.fit(scores, scratch_dir=workspace.own_folder)
