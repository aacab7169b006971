"""What a fit does before its first stage: checks, the checkpoint, the survey, and room for the rows."""

from dataclasses import replace

from scalerfm._encoding import TrainingTable
from scalerfm._fit.checkpoint import Checkpoint
from scalerfm._fit.footprint import Footprint
from scalerfm._runtime import Context, Workspace
from scalerfm._setup import FitOptions, Plan, Setup, Workload
from scalerfm._trees import check_lightgbm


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
