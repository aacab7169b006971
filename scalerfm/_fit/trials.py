"""Trying fitted models on their held-out rows: first to calibrate, and then to report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Any, TypeAlias

from scalerfm._conformal import WATCHED_COVERAGE, Calibration, Scored
from scalerfm._fit.outputs import held_out_for
from scalerfm._heads import Evidence, GPHead, HeldOut
from scalerfm._models import Model
from scalerfm._runtime import Workspace
from scalerfm._setup import Setup
from scalerfm._tables import Batch

# From a model, a coverage, a batch and its prediction, to totals that add up and have a `report`.
TotalsOf: TypeAlias = Callable[[Model[Any], float, Batch, Any], Any]


@dataclass(frozen=True)
class Trial:
    held_out: HeldOut[Model[GPHead]]

    def scores(self) -> Iterator[list[Scored]]:
        model, products, pasts = self.held_out.model, self.held_out.context.products, self._pasts
        kernels = [self.held_out.context.with_kernel(head.kernel).products for head in model.parts]

        def score(batch: Batch) -> list[Scored]:
            if not pasts:
                return model.score(batch, products)
            scored = []
            for place, (head, past) in enumerate(zip(model.heads, pasts, strict=True)):
                known = batch.having(place)
                scored.append(head.score(known, kernels[place], past(known)))
            return model.with_joint_scores(batch, scored)

        return self.held_out.scores(score)

    def totals(self, calibrated: Model[GPHead], totals_of: TotalsOf, share: float) -> Iterator[Any]:
        """Of a share of the rows, as predicted by the held-out model once it is calibrated."""
        products, pasts = self.held_out.context.products, self._pasts

        def totals(batch: Batch) -> Any:
            evidence = [past(batch.output(place)) for place, past in enumerate(pasts)]
            prediction = calibrated.predict(batch, products, evidence)
            return totals_of(calibrated, WATCHED_COVERAGE, batch, prediction)

        return self.held_out.sampled(share).scores(totals, "Reporting")

    @cached_property
    def _pasts(self) -> list[Callable[[Batch], Evidence | None]]:
        """With a stated horizon, each output is predicted from its own past. That takes an index."""
        if self.held_out.table.splitter.options.horizon is None:
            return []
        heads = enumerate(self.held_out.model.heads)
        return [head.rolling_evidence(held_out_for(self.held_out, place)) for place, head in heads]


def calibrations_of(trials: list[Trial], workspace: Workspace) -> list[Calibration | None]:
    scores = (block for trial in trials for block in trial.scores())
    return Calibration.fit_each(scores, scratch_dir=workspace.own_folder)


def report_on(
    trials: list[Trial], calibrated: list[Model[GPHead]], totals_of: TotalsOf, setup: Setup
) -> Any:
    """The report on at most about `max_report_rows` of the calibration rows, or None if there are none."""
    n_rows = sum(trial.held_out.n_rows for trial in trials)
    share = setup.options.max_report_rows / max(n_rows, 1)
    pairs = zip(trials, calibrated, strict=True)
    blocks = (block for trial, model in pairs for block in trial.totals(model, totals_of, share))
    if (first := next(blocks, None)) is None:
        return None
    report = reduce(add, blocks, first).report(WATCHED_COVERAGE)
    return report.of_calibration_rows(cross_fitted=bool(setup.plan.folds))
