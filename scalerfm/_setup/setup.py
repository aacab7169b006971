"""What is settled before the first stage, and shared by every split."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from scalerfm._encoding import (
    AnyTarget,
    CountTarget,
    Encoder,
    Encoding,
    SeveralTargets,
    Split,
    Survey,
    Target,
    TrainingTable,
    Vector,
    fit_target,
    without_copies,
    without_placeholders,
    without_tallies,
)
from scalerfm._posteriors import PosteriorOptions
from scalerfm._runtime import Context
from scalerfm._setup.options import FitOptions
from scalerfm._setup.plan import Plan
from scalerfm._setup.workload import Workload
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows, Shards, placed

_SHORT_ROWS = 50_000
_FAMILIAR_ROWS = 100  # that lack a value in training, or a twentieth of a short table's

# Each gives the table as it should be learned from, or None if it is that already.
_MENDS = {
    "of real targets": without_placeholders,
    "of distinct rows": without_copies,
    "of observations": without_tallies,
}


@dataclass(frozen=True)
class Setup:
    table: TrainingTable
    options: FitOptions
    plan: Plan
    survey: Survey
    target: AnyTarget
    settled: tuple[PosteriorOptions, ...] = ()  # for each output, in place of the plan's

    @classmethod
    def of(cls, table: TrainingTable, options: FitOptions, context: Context) -> Self:
        plan, survey = _surveyed(table, options, context, "survey")
        for name, mend in _MENDS.items():
            if (mended := mend(table, survey.encoder, survey.sketch, context)) is not None:
                table = mended
                plan, survey = _surveyed(table, options, context, f"survey {name}")
        target = context.resume(
            "target", partial(fit_target, table, plan.split, survey.encoder, context)
        )
        return cls(table, options, plan, survey, target)

    @property
    def posterior(self) -> PosteriorOptions:
        assert self.plan.posterior is not None
        if len(self.settled) == 1:
            return self.settled[0]
        return self.plan.posterior

    def encoding(self, split: Split, context: Context) -> Encoding:
        return Encoding.of(self.table, split, self.survey.encoder, self.target, context)

    @property
    def one_target(self) -> Target:
        """Classes have no scale, and counts are modelled in logs."""
        if isinstance(self.target, CountTarget):
            return Target("log", (None, None))
        return self.target if isinstance(self.target, Target) else Target(None, (None, None))

    def having(self, place: int) -> Self:
        """For one of the outputs."""
        if not isinstance(self.target, SeveralTargets):
            return self
        table, target = self.table.having(place), self.target.outputs[place]
        return replace(self, table=table, target=target, settled=self.settled[place : place + 1])

    @property
    def names(self) -> tuple[str, ...]:
        """Of the outputs, if there are several."""
        return self.target.names if isinstance(self.target, SeveralTargets) else ()

    @property
    def places(self) -> range:
        """Of the outputs, however many there are."""
        return range(len(self.names) or 1)

    @property
    def is_short(self) -> bool:
        """Whether one output's fit is too small to keep several threads busy."""
        return self.table.n_rows <= _SHORT_ROWS

    @property
    def familiar_nulls(self) -> Array:
        """For each column, whether training had many rows that lack it."""
        return np.asarray(self.survey.lacking >= min(_FAMILIAR_ROWS, self.table.n_rows / 20))

    @property
    def has_latest_rows(self) -> bool:
        """Those matter most, so they join the model once they have calibrated it."""
        return self.plan.calibrates and bool(self.table.roles.order_by)

    def every_row(self, encoder: Encoder, context: Context) -> Shards[Rows]:
        encoding = replace(self.encoding(self.plan.split, context), encoder=encoder)
        everything = self.table.batches.map(self.target.plausible).map(encoding).cache()
        return placed(everything, context.products.used_names)

    def workload(self, context: Context) -> Workload:
        width = len(self.survey.encoder.outputs)
        classes = len(self.table.roles.classes or ())
        listed = sum(
            len(each.centre) for each in self.survey.encoder.columns if isinstance(each, Vector)
        )
        return Workload(
            self.table.n_rows,
            width,
            self.options.metric,
            self.plan.posterior,
            context.rates,
            len(self.places),
            classes,
            listed,
        )


def _surveyed(
    table: TrainingTable, options: FitOptions, context: Context, stage: str
) -> tuple[Plan, Survey]:
    plan = Plan.of(table, options)
    return plan, Survey(*context.resume(stage, partial(Survey.of, table, plan.split, context)))
