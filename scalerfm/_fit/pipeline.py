"""The method, a line for each stage. It is the same for every kind of target, whose head does the rest."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from scalerfm._conformal import Calibration, Scored
from scalerfm._encoding import Split, prepare
from scalerfm._fit.cross import cross_fitted, fit_and_hold_out
from scalerfm._fit.outputs import Outputs, each_output, held_out_for
from scalerfm._heads import GPHead, Head, HeldOut
from scalerfm._models import Model
from scalerfm._runtime import Context, Workspace
from scalerfm._setup import Setup
from scalerfm._tables import Batch

H = TypeVar("H", bound=Head)


def fit_model(kind: type[H], setup: Setup, context: Context, workspace: Workspace) -> Model[H]:
    """A model whose heads are of this kind. Only a plan with a posterior calibrates or holds rows."""
    model: Model[Any]
    model, held_out = fit_and_hold_out(partial(_fit_split, kind, setup), setup, context)
    if setup.plan.posterior is None:
        return model
    context = context.with_kernel(model.kernel)
    scored: list[HeldOut[Any]] = held_out
    if setup.plan.folds:
        model, held_out, scored = cross_fitted(model, held_out, setup)
    model = _with_doubts(model, held_out, setup, context)
    if setup.plan.calibrates:
        calibrations = context.resume("calibration", partial(_calibrations, scored, workspace))
        model = model.calibrated(calibrations)
    if setup.has_latest_rows:
        model = model.refit(setup.every_row(model.encoder, context), setup.posterior, context)
    return replace(model, sketch=setup.survey.sketch)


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


def _calibrations(
    held_out: list[HeldOut[Model[GPHead]]], workspace: Workspace
) -> list[Calibration | None]:
    scores = (block for each in held_out for block in each.scores(_scorer(each)))
    return Calibration.fit_each(scores, scratch_dir=workspace.own_folder)


def _scorer(held_out: HeldOut[Model[GPHead]]) -> Callable[[Batch], list[Scored]]:
    """With a stated horizon, each output is scored from its own past."""
    model = held_out.model
    if held_out.table.splitter.options.horizon is None:
        return partial(model.score, products=held_out.context.products)
    scorers = [
        head.rolling_scorer(held_out_for(held_out, place)) for place, head in enumerate(model.heads)
    ]

    def score(batch: Batch) -> list[Scored]:
        scored = [own(batch.having(place)) for place, own in enumerate(scorers)]
        return model.with_joint_scores(batch, scored)

    return score
