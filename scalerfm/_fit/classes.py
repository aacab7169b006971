"""The method for classes. It has the stages of a regression, and probabilities in place of a spread."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from scalerfm._calibration import Calibration
from scalerfm._encoding import Split, prepare
from scalerfm._fit.held_out import HeldOut
from scalerfm._fit.hiding import familiar_nulls
from scalerfm._fit.setup import Setup
from scalerfm._fit.splits import fit_and_hold_out
from scalerfm._metric import learn_class_metric
from scalerfm._model import ClassModel, Schema
from scalerfm._posteriors import fit_class_posterior
from scalerfm._runtime import Context, Workspace
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array

_LEAST_IMPORTANCE = 0.02  # arbitrary: a row that lacks a lesser column is not flagged
_CONFIDENCES = 0.05, 1.3  # arbitrary. Folds without a single error would ask for any amount


def fit_classes(
    setup: Setup, log_class_weights: Array, context: Context, workspace: Workspace
) -> ClassModel:
    model, held_out = fit_and_hold_out(partial(_fit_split, log_class_weights), setup, context)
    context = context.with_kernel(model.kernel)
    model = replace(model, sketch=setup.survey.sketch)
    if setup.plan.folds:
        confidence = _confidence(held_out)
        model = replace(model, confidence=confidence)
        held_out = [
            replace(each, model=replace(each.model, confidence=confidence)) for each in held_out
        ]
    if setup.plan.calibrates:
        calibration = context.resume("calibration", partial(_calibration, held_out, workspace))
        model = replace(model, calibration=calibration)
    if setup.has_latest_rows:
        everything = setup.every_row(model.encoder, context)
        model = replace(
            model, posterior=model.posterior.refit(everything, setup.posterior, context)
        )
    return model


def _fit_split(
    log_class_weights: Array, setup: Setup, split: Split, context: Context
) -> ClassModel:
    classes = setup.table.roles.classes
    assert classes is not None
    encoder, training = prepare(setup.table, setup.encoding(split, context), context)
    metric = learn_class_metric(training, setup.options.metric, context)
    posterior_stage = partial(
        fit_class_posterior, training, metric.embedding, setup.posterior, context
    )
    kernel, posterior = context.resume("posterior", posterior_stage)
    schema = setup.schema(encoder, metric, training, context)
    return ClassModel(
        schema, classes, kernel, posterior, log_class_weights, _watched(schema, setup)
    )


def _watched(schema: Schema, setup: Setup) -> tuple[str, ...]:
    """The columns in which a null or a new level makes a row doubtful: they matter, and seldom had one."""
    matters = (schema.importances >= _LEAST_IMPORTANCE) & ~familiar_nulls(setup)
    return tuple(np.array(schema.encoder.inputs, object)[matters])


def _confidence(folds: list[HeldOut[ClassModel]]) -> float:
    """Temperature scaling (Guo et al., 2017), towards the priors.

    A short table has too few tuning rows to show how far its metric has overfitted. The folds do.
    """

    def evidence(fold: HeldOut[ClassModel], batch: Batch) -> tuple[Array, ...]:
        unweighted = replace(fold.model, log_class_weights=np.zeros(len(fold.model.classes)))
        log_p = unweighted.predict(batch, fold.context.products).log_probabilities
        log_priors = np.broadcast_to(fold.model.posterior.priors.log(), log_p.shape)
        return log_priors, log_p - log_priors, batch.y.astype(np.int64), batch.weight

    blocks = [block for fold in folds for block in fold.scores(partial(evidence, fold))]
    log_priors, departure, classes, weight = map(np.concatenate, zip(*blocks, strict=True))

    def log_loss(confidence: float) -> float:
        log_p = log_softmax(log_priors + confidence * departure, 1)
        return float(-weight @ log_p[np.arange(len(classes)), classes])

    return float(minimize_scalar(log_loss, bounds=_CONFIDENCES).x)


def _calibration(held_out: list[HeldOut[ClassModel]], workspace: Workspace) -> Calibration:
    scores = (
        block
        for each in held_out
        for block in each.scores(partial(each.model.score, products=each.context.products))
    )
    return Calibration.fit(scores, scratch_dir=workspace.own_folder, least_rows=1)
