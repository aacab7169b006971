"""Holding rows out for the conformal step: one share of a long table, or each fold of a short one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from scalerfm._encoding import Split
from scalerfm._fit.outputs import held_out_for
from scalerfm._heads import Head, HeldOut
from scalerfm._models import Model
from scalerfm._runtime import Context, small_fits
from scalerfm._setup import Setup

H = TypeVar("H", bound=Head)


def fit_and_hold_out(
    fit_split: Callable[[Setup, Split, Context], Model[H]], setup: Setup, context: Context
) -> tuple[Model[H], list[HeldOut[Model[H]]]]:
    """The model to keep. Each calibration row goes to it or, in cross-fitting, to one without its fold."""
    plan = setup.plan
    table = setup.table
    if not plan.folds:
        model = fit_split(setup, plan.split, context)
        if plan.calibrates:
            return model, [HeldOut.of(table, plan.split, model, context)]
        # With none held out, the training rows still show how far hiding a column moves the mean.
        own = context.with_kernel(model.kernel)
        return model, [HeldOut(table, plan.split, model, table.batches, table.n_rows, own)]

    model = fit_split(setup, plan.split, context)
    settled = replace(setup, settled=tuple(head.settle(setup.posterior) for head in model.heads))

    def fit_fold(split: Split) -> Model[H]:
        return fit_split(settled, split, context.aside())

    others = small_fits("Cross-fitting", fit_fold, plan.folds, context)
    pairs = zip(plan.folds, others, strict=True)
    return model, [HeldOut.of(table, fold, own, context.aside()) for fold, own in pairs]


def cross_fitted(
    model: Model[H], folds: list[HeldOut[Model[H]]], setup: Setup, context: Context
) -> tuple[Model[H], list[HeldOut[Model[H]]], list[HeldOut[Model[H]]]]:
    """Make the scores of the folds' models stand for those of the model that predicts.

    Returns:
        The model, the folds, and the folds as they should score their own rows, all on one scale.
    """
    scorers = small_fits("", partial(_jackknifed, setup=setup), folds, context.silent())
    by_output = [
        head.fold_corrections([held_out_for(each, place) for each in scorers])
        for place, head in enumerate(model.heads)
    ]
    own, *of_folds = zip(*by_output, strict=True)

    def corrected(held_out: list[HeldOut[Model[H]]]) -> list[HeldOut[Model[H]]]:
        pairs = zip(held_out, of_folds, strict=True)
        return [replace(fold, model=_changed(fold.model, changes)) for fold, changes in pairs]

    return _changed(model, own), corrected(folds), corrected(scorers)


def _jackknifed(fold: HeldOut[Model[H]], setup: Setup) -> HeldOut[Model[H]]:
    """Outputs that share a local GP stay as they are."""
    model = fold.model
    heads = [
        head if place in model.sharing else head.jackknifed(held_out_for(fold, place), setup)
        for place, head in enumerate(model.heads)
    ]
    return replace(fold, model=model.with_heads(heads))


def _changed(model: Model[H], changes: tuple[dict[str, Any], ...]) -> Model[H]:
    pairs = zip(model.heads, changes, strict=True)
    return model.with_heads([replace(head, **own) for head, own in pairs])
