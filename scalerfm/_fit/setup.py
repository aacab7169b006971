"""What is settled before the first stage, and shared by every split."""

from dataclasses import dataclass
from functools import partial
from typing import Self

from scalerfm._encoding import (
    Encoding,
    Split,
    Survey,
    Target,
    TrainingTable,
    fit_target,
    without_copies,
)
from scalerfm._fit.options import FitOptions
from scalerfm._fit.plan import Plan
from scalerfm._fit.workload import Workload
from scalerfm._posteriors import PosteriorOptions
from scalerfm._runtime import Context


@dataclass(frozen=True)
class Setup:
    table: TrainingTable
    options: FitOptions
    plan: Plan
    survey: Survey
    target: Target

    @classmethod
    def of(cls, table: TrainingTable, options: FitOptions, context: Context) -> Self:
        plan, survey = _surveyed(table, options, context, "survey")
        distinct = without_copies(table, survey.encoder, survey.sketch, context)
        if distinct is not None:
            table = distinct
            plan, survey = _surveyed(table, options, context, "survey of distinct rows")
        target = context.resume(
            "target", partial(fit_target, table, plan.split, survey.encoder, context)
        )
        return cls(table, options, plan, survey, target)

    @property
    def posterior(self) -> PosteriorOptions:
        assert self.plan.posterior is not None
        return self.plan.posterior

    def encoding(self, split: Split, context: Context) -> Encoding:
        return Encoding.of(self.table, split, self.survey.encoder, self.target, context)

    def workload(self, context: Context) -> Workload:
        width = len(self.survey.encoder.outputs)
        return Workload(
            self.table.n_rows, width, self.options.metric, self.plan.posterior, context.rates
        )


def _surveyed(
    table: TrainingTable, options: FitOptions, context: Context, stage: str
) -> tuple[Plan, Survey]:
    plan = Plan.of(table, options)
    return plan, Survey(*context.resume(stage, partial(Survey.of, table, plan.split, context)))
