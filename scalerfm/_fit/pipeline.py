"""The method, a line for each stage. It is the same for every kind of target, whose head does the rest."""

from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from scalerfm._encoding import Split, prepare
from scalerfm._fit.cross import cross_fitted, fit_and_hold_out
from scalerfm._fit.outputs import Outputs, each_output, held_out_for
from scalerfm._fit.trials import TotalsOf, Trial, calibrations_of, report_on
from scalerfm._heads import Head, HeldOut
from scalerfm._models import Model
from scalerfm._runtime import Context, Workspace
from scalerfm._setup import Setup

H = TypeVar("H", bound=Head)


def fit_model(
    kind: type[H], setup: Setup, context: Context, workspace: Workspace, totals_of: TotalsOf | None
) -> Model[H]:
    """A model whose heads are of this kind. Only a plan with a posterior calibrates or holds rows."""
    model: Model[Any]
    model, held_out = fit_and_hold_out(partial(_fit_split, kind), setup, context)
    if setup.plan.posterior is None:
        return model
    context = context.with_kernel(model.kernel)
    scored: list[HeldOut[Any]] = held_out
    if setup.plan.folds:
        model, held_out, scored = cross_fitted(model, held_out, setup, context)
    model = _with_doubts(model, held_out, setup, context)
    if setup.plan.calibrates:
        model = _calibrated(model, list(map(Trial, scored)), totals_of, setup, context, workspace)
    if setup.has_latest_rows:
        model = model.refit(setup.every_row(model.encoder, context), setup.posterior, context)
    return replace(model, sketch=setup.survey.sketch) if model.holds_rows else model.without_rows()


def _fit_split(kind: type[H], setup: Setup, split: Split, context: Context) -> Model[H]:
    """Every stage before the conformal step. None of them sees the split's calibration rows."""
    encoder, training = prepare(setup.table, setup.encoding(split, context), context)
    outputs = Outputs.of(kind, setup, encoder, training, context)
    shared, heads = outputs.fit_together(context)
    sharing = tuple(heads)

    def fit_alone(place: int, own: Context) -> H:
        def fit() -> H:
            return kind.fit(outputs.with_metric(place, own), own)

        return context.resume(f"output {place}", fit) if setup.names else fit()

    alone = [place for place in setup.places if place not in sharing]
    fitted = each_output("Fitting each output", fit_alone, alone, setup, context)
    heads |= zip(alone, fitted, strict=True)
    return Model(tuple(heads[place] for place in setup.places), setup.names, shared, sharing)


def _with_doubts(
    model: Model[H], held_out: list[HeldOut[Model[H]]], setup: Setup, context: Context
) -> Model[H]:
    def learn(place: int, own: Context) -> H:
        trials = [held_out_for(each, place) for each in held_out]
        return model.heads[place].with_doubts(trials, setup.having(place), own)

    return model.with_heads(each_output("Hiding columns", learn, setup.places, setup, context))


def _calibrated(
    model: Model[Any],
    trials: list[Trial],
    totals_of: TotalsOf | None,
    setup: Setup,
    context: Context,
    workspace: Workspace,
) -> Model[Any]:
    """With its report too, in which a short table's rows are each predicted by their fold's model."""
    calibrations = context.resume("calibration", partial(calibrations_of, trials, workspace))
    model = model.calibrated(calibrations)
    if totals_of is None:
        return model
    tried = [model]
    if setup.plan.folds:
        tried = [trial.held_out.model.calibrated(calibrations) for trial in trials]
    report = context.resume("report", partial(report_on, trials, tried, totals_of, setup))
    return replace(model, report=report)
