"""The method, a line for each stage: encode, learn the metric, fit the posterior, calibrate."""

from dataclasses import replace
from functools import partial

from scalerfm._calibration import Calibration
from scalerfm._encoding import Split, TrainingTable, prepare
from scalerfm._fit.checkpoint import Checkpoint
from scalerfm._fit.footprint import Footprint
from scalerfm._fit.held_out import HeldOut
from scalerfm._fit.hiding import fit_unseen_values
from scalerfm._fit.options import FitOptions
from scalerfm._fit.plan import Plan
from scalerfm._fit.setup import Setup
from scalerfm._fit.spread import Spread, fit_spread
from scalerfm._fit.workload import Workload
from scalerfm._metric import fit_function, learn_metric
from scalerfm._noise import GlobalNoise
from scalerfm._posteriors import fit_posterior
from scalerfm._predict import Model, PointModel, Schema
from scalerfm._runtime import Context, Workspace
from scalerfm_solvers._machine import map_together
from scalerfm_solvers._shards import placed


def fit_model(
    table: TrainingTable, options: FitOptions, context: Context, workspace: Workspace
) -> Model:
    setup, context = _begin(table, options, context, workspace)
    model, *fold_models = _fit_each_split(setup, context)
    context = context.with_kernel(model.kernel)
    held_out = _held_out(model, fold_models, setup, context)
    unseen = context.resume("unseen values", partial(fit_unseen_values, model, held_out, setup))
    model = replace(model, unseen=unseen, sketch=setup.survey.sketch)
    if setup.plan.calibrates:
        calibration = context.resume("calibration", partial(_calibration, held_out, workspace))
        model = replace(model, calibration=calibration)
    if setup.plan.calibrates and table.roles.order_by:
        model = _with_latest_rows(model, setup, context)
    workspace.kept = model.index_file
    return model


def _fit_split(setup: Setup, split: Split, context: Context) -> Model:
    """Every stage but the conformal step. None of them sees the split's calibration rows."""
    table = setup.table
    options = setup.options
    fit_noise = GlobalNoise.fit if options.spread.varying_noise else None

    encoder, training = prepare(table, setup.encoding(split, context), context)
    metric = learn_metric(training, options.metric, context)
    posterior_stage = partial(
        fit_posterior, training, metric.embedding, setup.posterior, context, fit_noise
    )
    kernel, posterior = context.resume("posterior", posterior_stage)
    context = context.with_kernel(kernel)
    spread_stage = partial(
        fit_spread, training, posterior, setup.posterior.name, setup.target, options.spread, context
    )
    spread = Spread(*context.resume("spread", spread_stage))

    schema = Schema.of(table, encoder, setup.target, metric, training, context.seed("sample"))
    return Model(schema, kernel, setup.posterior.name, posterior, **spread._asdict())


def fit_point_model(
    table: TrainingTable, options: FitOptions, context: Context, workspace: Workspace
) -> PointModel:
    setup, context = _begin(table, options, context, workspace)

    encoder, training = prepare(setup.table, setup.encoding(setup.plan.split, context), context)
    metric = learn_metric(training, options.metric, context)
    kernel, function = fit_function(training, metric.embedding, options.metric, context)

    schema = Schema.of(setup.table, encoder, setup.target, metric, training, context.seed("sample"))
    return PointModel(schema, kernel, function)


def _begin(
    table: TrainingTable, options: FitOptions, context: Context, workspace: Workspace
) -> tuple[Setup, Context]:
    """The context gains the checkpoint, and a place for the encoded rows."""
    posterior = Plan.of(table, options).posterior
    workload = Workload(table.n_rows, len(table.features), options.metric, posterior, context.rates)
    Footprint.of(workload, workspace)  # a refusal need not wait for the survey
    if options.checkpoint is not None:
        checkpoint = Checkpoint.open(options.checkpoint, table, workspace, context)
        context = replace(context, resume=checkpoint)
    setup = Setup.of(table, options, context)
    footprint = Footprint.of(setup.workload(context), workspace)
    if not workspace.stores_here:
        footprint = replace(footprint, disk_bytes=0)
    runner = footprint.reserve(workspace)
    return replace(setup, table=setup.table.on(runner)), replace(context, runner=runner)


def _fit_each_split(setup: Setup, context: Context) -> list[Model]:
    """The model to keep and then, for cross-fitting, one without each fold.

    Fits that small cannot keep several threads busy, so each thread takes a whole one.
    """
    plan = setup.plan
    if not plan.folds:
        return [_fit_split(setup, plan.split, context)]

    def fit_quietly(split: Split) -> Model:
        return _fit_split(
            setup, split, context.silent() if split is plan.split else context.aside()
        )

    on_own_cores = not context.runner.remote and context.products.on_host
    at_once = context.runner.blocks_at_once if on_own_cores else 1
    models = []
    with context.progress.stage("Cross-fitting", 1 + len(plan.folds)) as advance:
        for model in map_together(fit_quietly, [plan.split, *plan.folds], at_once):
            models.append(model)
            advance(1)
    return models


def _held_out(
    model: Model, fold_models: list[Model], setup: Setup, context: Context
) -> list[HeldOut]:
    """Each calibration row goes to a model that has not seen it."""
    table = setup.table
    if fold_models:
        pairs = zip(setup.plan.folds, fold_models, strict=True)
        return [HeldOut.of(table, fold, own, context.aside()) for fold, own in pairs]
    if setup.plan.calibrates:
        return [HeldOut.of(table, setup.plan.split, model, context)]
    # With none held out, the training rows still show how far hiding a column moves the mean.
    return [HeldOut(table, setup.plan.split, model, table.batches, table.n_rows, context)]


def _calibration(held_out: list[HeldOut], workspace: Workspace) -> Calibration:
    scores = (block for each in held_out for block in each.scores())
    return Calibration.fit(scores, scratch_dir=workspace.own_folder)


def _with_latest_rows(model: Model, setup: Setup, context: Context) -> Model:
    """The latest rows matter most, so they join the model once they have calibrated it."""
    encoding = replace(setup.encoding(setup.plan.split, context), encoder=model.schema.encoder)
    everything = setup.table.batches.map(encoding.target.plausible).map(encoding).cache()
    everything = placed(everything, context.products.used_names)
    return replace(model, posterior=model.posterior.refit(everything, setup.posterior, context))
