"""Fitting the regressions of several outputs on one local GP."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from scalerfm._encoding import Training
from scalerfm._heads.base import Output
from scalerfm._heads.regression.spread import Spread, fit_spread, left_out_rows
from scalerfm._posteriors import (
    Posterior,
    SharedGP,
    VecchiaPosterior,
    fit_shared_gp,
    over_shared_queries,
    tuned,
)
from scalerfm._runtime import Context, small_fits
from scalerfm._trees import training_trees

H = TypeVar("H")


def fit_on_one_gp(
    head_of: Callable[[Output, Posterior, Spread, Context], H],
    outputs: Sequence[Output],
    training: Training,
    context: Context,
) -> tuple[SharedGP, list[H]]:
    """The GP is searched once for the leave-one-out errors of all the outputs. The heads lack its parts."""
    setup = outputs[0].setup
    embedding = outputs[0].metric.embedding
    shared_stage = partial(fit_shared_gp, training, embedding, setup.posterior, context)
    kernel, shared = context.resume("shared posterior", shared_stage)
    context = context.with_kernel(kernel)
    aside = context.aside()
    numbers = range(len(outputs))

    def tune(number: int) -> VecchiaPosterior:
        own = outputs[number].training
        with training_trees(own, setup.posterior.trees, aside) as trees:
            return tuned(shared.output(number), own, trees, setup.posterior.scales, aside)

    def fit_each() -> list[H]:
        posteriors = small_fits("Tuning", tune, numbers, context, setup.is_short)
        rows = left_out_rows(training, setup, context)
        left_out = partial(shared.leave_one_out, posteriors)
        each = over_shared_queries(shared, rows, training.horizon, left_out, context)

        def finish(number: int) -> H:
            output, posterior = outputs[number], posteriors[number]
            known = (~rows.y[:, number].isnan()).nonzero()[:, 0]
            predicted = rows.having(number), each.moments[number][known]
            spread = fit_spread(output.training, posterior, output.setup, aside, predicted)
            return head_of(output, shared.detached(posterior), spread, context)

        return small_fits("Learning the spread", finish, numbers, context, setup.is_short)

    return shared, context.resume("shared outputs", fit_each)
