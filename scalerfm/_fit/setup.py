"""What is settled before the first stage, and shared by every split."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from scalerfm._encoding import (
    AnyTarget,
    Encoder,
    Encoding,
    SeveralTargets,
    Split,
    Survey,
    Target,
    Training,
    TrainingTable,
    Vector,
    fit_target,
    without_copies,
    without_placeholders,
    without_tallies,
)
from scalerfm._fit.options import FitOptions
from scalerfm._fit.plan import Plan
from scalerfm._fit.workload import Workload
from scalerfm._metric import Metric
from scalerfm._model import Schema
from scalerfm._posteriors import PosteriorOptions
from scalerfm._runtime import Context
from scalerfm_solvers._shards import Rows, Shards, placed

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
        return self.plan.posterior

    def encoding(self, split: Split, context: Context) -> Encoding:
        return Encoding.of(self.table, split, self.survey.encoder, self.target, context)

    @property
    def one_target(self) -> Target:
        """Classes have no scale."""
        return self.target if isinstance(self.target, Target) else Target(None, (None, None))

    def having(self, place: int) -> Self:
        """For one of several outputs."""
        assert isinstance(self.target, SeveralTargets)
        return replace(self, table=self.table.having(place), target=self.target.outputs[place])

    def schema(
        self, encoder: Encoder, metric: Metric, training: Training, context: Context
    ) -> Schema:
        return Schema.of(
            self.table, encoder, self.one_target, metric, training, context.seed("sample")
        )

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
        outputs = len(self.target.names) if isinstance(self.target, SeveralTargets) else 1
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
            outputs,
            classes,
            listed,
        )


def _surveyed(
    table: TrainingTable, options: FitOptions, context: Context, stage: str
) -> tuple[Plan, Survey]:
    plan = Plan.of(table, options)
    return plan, Survey(*context.resume(stage, partial(Survey.of, table, plan.split, context)))
