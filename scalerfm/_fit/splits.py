"""What every kind of fit does before and around its stages: setting up, and cross-fitting."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from scalerfm._encoding import Split, TrainingTable
from scalerfm._fit.checkpoint import Checkpoint
from scalerfm._fit.footprint import Footprint
from scalerfm._fit.held_out import HeldOut, M
from scalerfm._fit.options import FitOptions
from scalerfm._fit.plan import Plan
from scalerfm._fit.setup import Setup
from scalerfm._fit.workload import Workload
from scalerfm._runtime import Context, Workspace
from scalerfm._trees import check_lightgbm
from scalerfm_solvers._machine import map_together

A = TypeVar("A")
T = TypeVar("T")


def begin(
    table: TrainingTable, options: FitOptions, context: Context, workspace: Workspace
) -> tuple[Setup, Context]:
    """The context gains the checkpoint, and a place for the encoded rows."""
    posterior = Plan.of(table, options).posterior
    if posterior is not None and posterior.trees is not None:
        context.runner.call(check_lightgbm)  # where the trees will train
    workload = Workload(table.n_rows, len(table.features), options.metric, posterior, context.rates)
    Footprint.of(workload, workspace)  # a refusal need not wait for the survey
    if options.checkpoint is not None:
        checkpoint = Checkpoint.open(options.checkpoint, table, workspace, context)
        context = replace(context, resume=checkpoint)
    setup = Setup.of(table, options, context)
    runner = Footprint.of(setup.workload(context), workspace).reserve(workspace)
    return replace(setup, table=setup.table.on(runner)), replace(context, runner=runner)


def fit_and_hold_out(
    fit_split: Callable[[Setup, Split, Context], M], setup: Setup, context: Context
) -> tuple[M, list[HeldOut[M]]]:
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

    def fit_quietly(split: Split) -> M:
        return fit_split(setup, split, context.silent() if split is plan.split else context.aside())

    model, *others = small_fits("Cross-fitting", fit_quietly, [plan.split, *plan.folds], context)
    pairs = zip(plan.folds, others, strict=True)
    return model, [HeldOut.of(table, fold, own, context.aside()) for fold, own in pairs]


def small_fits(
    stage: str,
    fit: Callable[[A], T],
    tasks: Sequence[A],
    context: Context,
    side_by_side: bool = True,
) -> list[T]:
    """Fits that cannot keep several threads busy, so each thread takes a whole one."""
    on_own_cores = not context.runner.remote and context.products.on_host
    at_once = context.runner.blocks_at_once if on_own_cores and side_by_side else 1
    results: list[T] = []
    if not tasks:
        return results
    with context.progress.stage(stage, len(tasks)) as advance:
        for result in map_together(fit, tasks, at_once):
            results.append(result)
            advance(1)
    return results
