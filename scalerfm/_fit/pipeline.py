"""The method, a line for each stage: encode, learn the metric, fit the posterior, calibrate."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from scalerfm._calibration import Calibration
from scalerfm._encoding import Encoding, Split, Survey, TrainingTable, prepare
from scalerfm._fit.checkpoint import Checkpoint
from scalerfm._fit.footprint import Footprint
from scalerfm._fit.held_out import HeldOut
from scalerfm._fit.options import FitOptions
from scalerfm._fit.plan import Plan
from scalerfm._fit.spread import Spread, fit_spread
from scalerfm._fit.workload import Workload
from scalerfm._metric import fit_function, learn_metric
from scalerfm._noise import GlobalNoise
from scalerfm._posteriors import PosteriorOptions, fit_posterior
from scalerfm._predict import Model, PointModel, Schema
from scalerfm._runtime import Context, Workspace
from scalerfm_solvers._machine import map_together
from scalerfm_solvers._shards import placed


def fit_model(table: TrainingTable, options: FitOptions, context: Context, workspace: Workspace) -> Model:
    fit, context = _Fit.begin(table, options, context, workspace)
    model, *fold_models = _fit_each_split(fit, context)
    if fit.plan.calibrates:
        model = _calibrated(model, fold_models, fit, context, workspace)
    if fit.plan.calibrates and table.roles.order_by:
        model = _with_latest_rows(model, fit, context)
    workspace.kept = model.index_file
    return model


def _fit_split(fit: "_Fit", split: Split, context: Context) -> Model:
    """Every stage but the conformal step. None of them sees the split's calibration rows."""
    table = fit.table
    options = fit.options
    fit_noise = GlobalNoise.fit if options.spread.varying_noise else None

    encoder, training = prepare(table, fit.encoding(split, context), context)
    metric = learn_metric(training, options.metric, context)
    posterior_stage = partial(fit_posterior, training, metric.embedding, fit.posterior, context, fit_noise)
    posterior = context.resume("posterior", posterior_stage)
    spread_stage = partial(fit_spread, training, posterior, fit.posterior.name, options.spread, context)
    spread = Spread(*context.resume("spread", spread_stage))

    schema = Schema.of(table, encoder, fit.survey.target, metric)
    return Model(schema, context.products.kernel, fit.posterior.name, posterior, **spread._asdict())


def fit_point_model(table: TrainingTable, options: FitOptions, context: Context, workspace: Workspace) -> PointModel:
    fit, context = _Fit.begin(table, options, context, workspace)

    encoder, training = prepare(fit.table, fit.encoding(fit.plan.split, context), context)
    metric = learn_metric(training, options.metric, context)
    function = fit_function(training, metric.embedding, options.metric, context)

    schema = Schema.of(fit.table, encoder, fit.survey.target, metric)
    return PointModel(schema, context.products.kernel, function)


@dataclass(frozen=True)
class _Fit:
    """What is settled before the first stage, and shared by every split."""

    table: TrainingTable
    options: FitOptions
    plan: Plan
    survey: Survey

    @classmethod
    def begin(
        cls, table: TrainingTable, options: FitOptions, context: Context, workspace: Workspace
    ) -> tuple[Self, Context]:
        """Survey the table. The context gains the checkpoint, and a place for the encoded rows."""
        plan = Plan.of(table, options)
        workload = Workload(table.n_rows, len(table.features), options.metric, plan.posterior, context.rates)
        Footprint.of(workload, workspace)  # a refusal need not wait for the survey
        if options.checkpoint is not None:
            checkpoint = Checkpoint.open(options.checkpoint, table, workspace.budget, context)
            context = replace(context, resume=checkpoint)

        survey = Survey(*context.resume("survey", partial(Survey.of, table, plan.split, context)))

        workload = replace(workload, width=len(survey.encoder.outputs))
        runner = Footprint.of(workload, workspace).reserve(workspace)
        return cls(table.on(runner), options, plan, survey), replace(context, runner=runner)

    @property
    def posterior(self) -> PosteriorOptions:
        assert self.plan.posterior is not None
        return self.plan.posterior

    def encoding(self, split: Split, context: Context) -> Encoding:
        return Encoding.of(self.table, split, self.survey.encoder, self.survey.target, context)


def _fit_each_split(fit: _Fit, context: Context) -> list[Model]:
    """The model to keep and then, for cross-fitting, one without each fold.

    Fits that small cannot keep several threads busy, so each thread takes a whole one.
    """
    plan = fit.plan
    if not plan.folds:
        return [_fit_split(fit, plan.split, context)]

    def fit_quietly(split: Split) -> Model:
        return _fit_split(fit, split, context.silent() if split is plan.split else context.aside())

    on_own_cores = not context.runner.remote and context.products.on_host
    at_once = context.runner.blocks_at_once if on_own_cores else 1
    models = []
    with context.progress.stage("Cross-fitting", 1 + len(plan.folds)) as advance:
        for model in map_together(fit_quietly, [plan.split, *plan.folds], at_once):
            models.append(model)
            advance(1)
    return models


def _calibrated(model: Model, fold_models: list[Model], fit: _Fit, context: Context, workspace: Workspace) -> Model:
    """Each calibration row is scored by a model that has not seen it."""
    if fold_models:
        pairs = zip(fit.plan.folds, fold_models, strict=True)
        held_out = [HeldOut.of(fit.table, fold, own, context.aside()) for fold, own in pairs]
    else:
        held_out = [HeldOut.of(fit.table, fit.plan.split, model, context)]
    scores = (block for each in held_out for block in each.scores())
    calibrate = partial(Calibration.fit, scores, scratch_dir=workspace.scratch_dir)
    return replace(model, calibration=context.resume("calibration", calibrate))


def _with_latest_rows(model: Model, fit: _Fit, context: Context) -> Model:
    """The latest rows matter most, so they join the model once they have calibrated it."""
    encoding = replace(fit.encoding(fit.plan.split, context), encoder=model.schema.encoder)
    everything = fit.table.batches.map(encoding.target.plausible).map(encoding).cache()
    everything = placed(everything, context.products.used_names)
    return replace(model, posterior=model.posterior.refit(everything, fit.posterior, context))
