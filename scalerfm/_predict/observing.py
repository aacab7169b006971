"""What a model learns from the outcomes of its own predictions, before their rows join it."""

from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from scalerfm._calibration import Adaptation, Outcomes
from scalerfm._predict.coverage import WATCHED_COVERAGE, RunningCoverage
from scalerfm._predict.doubts import Overlap
from scalerfm._predict.model import Model
from scalerfm._predict.query import Query
from scalerfm._tables import Batch, Roles

_WATCHED_TAILS = np.array([1 - WATCHED_COVERAGE, 1 + WATCHED_COVERAGE]) / 2


def adapted(model: Model, query: Query, roles: Roles) -> Model:
    """With the calibration and the running coverage that follow from these rows. One pass."""
    calibration = model.calibration
    if calibration is None:
        raise ValueError(
            "observe adapts a calibration, and this model has none. "
            "Call calibrate() first, or update() only to add the rows."
        )
    adaptation = model.adaptation or Adaptation.of(calibration)
    products = query.products

    def judge(batch: Batch) -> tuple[Outcomes, int, Overlap]:
        batch = model.schema.target.check(batch).usable()
        forecast = model.forecast(model.schema.encoder.encode(batch), products)
        prediction = model.predict(batch, products, forecast)
        scored = model.score(batch, products, forecast)
        lower, upper = prediction.quantiles(_WATCHED_TAILS).T
        covered = int(((lower <= batch.y) & (batch.y <= upper)).sum())
        outcomes = adaptation.outcomes(scored, calibration, prediction.place)
        return outcomes, covered, Overlap.of(model, batch)

    blocks = query.map("Observing", model.columns, roles, judge)
    outcomes, covered, overlap = reduce(lambda a, b: tuple(map(add, a, b)), blocks)
    if not outcomes.rows:
        return model
    overlap.warn(model, "the intervals will become too narrow")
    adaptation = adaptation.after(outcomes)
    running = model.running_coverage or RunningCoverage()
    return replace(
        model,
        calibration=adaptation.applied_to(calibration),
        adaptation=adaptation,
        running_coverage=running.after(outcomes.rows, covered),
    )
