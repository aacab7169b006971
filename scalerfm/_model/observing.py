"""What a model learns from the outcomes of its own predictions, before their rows join it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce
from operator import add

import numpy as np

from scalerfm._calibration import WATCHED_COVERAGE, Adaptation, Offset, Outcomes, Recent
from scalerfm._encoding import Timestamp
from scalerfm._model.classes import ClassModel
from scalerfm._model.coverage import RunningCoverage
from scalerfm._model.doubts import Overlap
from scalerfm._model.model import Model
from scalerfm._model.schema import Schema
from scalerfm._model.traits import traits_of
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array

_WATCHED_TAILS = np.array([1 - WATCHED_COVERAGE, 1 + WATCHED_COVERAGE]) / 2
# All arbitrary.
_COMPARED_COORDINATES = 64  # the most important, in which added rows are compared with the fit's
_MOST_GAP = 0.25  # between their distribution functions, where half of the table would give 0.5,
_CHANCE_GAP = 0.6  # and this much more over the root of the rows

Judgement = tuple[
    Outcomes, Array, Overlap
]  # the array has the rows, their weight, and that covered


def recent_of(
    model: Model | ClassModel, batch: Batch, call: int, products: Products
) -> tuple[Recent, Array]:
    """How a calibrated model fares on these rows, and which of them lie far out."""
    assert model.calibration is not None
    n = len(batch)
    if model.calibration.by not in (None, *batch.columns.column_names):
        model = replace(model, calibration=replace(model.calibration, by=None))
    of_any = partial(Recent, call=np.full(n, call), group=batch.group, weight=batch.weight)
    if isinstance(model, ClassModel):
        classified = model.predict(batch, products)
        labels = batch.y.astype(np.int64)
        place = classified.place
        if model.within_classes and model.calibration is not None:
            place = model.calibration.place((list(model.classes.labels), labels))
        recent = of_any(
            score=classified.scores[np.arange(n), labels],
            place=place,
            residual=np.zeros(n),
            sd=np.ones(n),
            absurd=np.full(n, np.nan),
            x=np.empty((n, 0)),
            errors=None,
        )
        return recent, classified.far_out

    rows = model.encoder.encode(batch)
    forecast = model.forecast_of(batch, products, rows)
    prediction = model.predict(batch, products, forecast)
    scored = model.score(batch, products, forecast)
    errors = scored.errors
    assert errors is not None and model.calibration is not None
    # A row that lacks a value was predicted with a wider spread than its score allows for.
    widening = prediction.std / (errors.std * model.calibration.std_scale(prediction.place))
    errors = replace(errors, z=errors.z / widening, std=errors.std * widening)
    if (held_out := model.calibration.errors) is not None:
        names = {*held_out.traits.numbers, *held_out.traits.labels}
        errors = replace(errors, traits=traits_of(model.schema, batch, names))
    recent = of_any(
        score=scored.score / widening,
        place=prediction.place,
        residual=model.target.standardise(batch.y) - forecast.mean + model.offset_value,
        sd=forecast.sd * widening,
        absurd=np.where(model.target.absurd(batch.y), batch.y, np.nan),
        x=rows.x.numpy()[:, _compared(model.schema)],
        errors=errors,
    )
    return recent, prediction.far_out


def followed(model: Model, recent: Recent, is_stream: bool) -> tuple[Model, float]:
    """With the offset that the last call of ``recent`` leads to, and how far that has jumped.

    The rows of a stream are those that will be asked about. Others must be spread over the table, or
    what they show may be true of their own part alone.
    """
    before = model.offset or Offset()
    offset, has_jumped = before.after(
        recent, lambda rows: is_stream or _are_spread(rows, model.schema)
    )
    model = replace(model, offset=offset)
    if not has_jumped:
        return model, 0.0

    jump = offset.value - before.value
    target = model.target
    if target.fences is not None:
        low, high = target.fences
        distance = target.spread * jump
        target = replace(target, fences=(low + min(distance, 0), high + max(distance, 0)))
    return replace(model, schema=replace(model.schema, target=target)), jump


def judge(
    before: Model,
    after: Model,
    is_stranger: Callable[[Batch], Array],
    products: Products,
    batch: Batch,
) -> Judgement:
    """The rows were predicted ``before`` any jump that they show. Their scores are for ``after`` it.

    A stranger's level is about to get a place of its own, so its error says nothing of later rows.
    """
    assert before.calibration is not None
    forecast = before.forecast_of(batch, products)
    prediction = before.predict(batch, products, forecast)
    lower, upper = prediction.quantiles(_WATCHED_TAILS).T
    covered = batch.weight @ ((lower <= batch.y) & (batch.y <= upper))

    telling = ~is_stranger(batch)
    own = batch.where(telling)
    adaptation = before.adaptation or Adaptation.of(before.calibration)
    outcomes_of = partial(
        adaptation.outcomes, calibration=before.calibration, place=prediction.place[telling]
    )
    outcomes = outcomes_of(before.score(own, products, forecast.at(telling)))
    if after is not before:
        outcomes = replace(outcomes_of(after.score(own, products)), misses=outcomes.misses)
    return outcomes, np.array([len(batch), batch.weight.sum(), covered]), Overlap.of(before, batch)


def adapted(model: Model, judgements: Iterable[Judgement]) -> Model:
    """With the calibration and the running coverage that follow from the blocks of one call."""
    calibration = model.calibration
    assert calibration is not None
    outcomes, counts, overlap = reduce(lambda a, b: tuple(map(add, a, b)), judgements)
    rows, weight, covered = counts.tolist()
    if not rows:
        return model
    overlap.warn(model, "the intervals will become too narrow")
    running = model.running_coverage or RunningCoverage()
    model = replace(model, running_coverage=running.after(int(rows), covered / weight))
    if not outcomes.rows:
        return model
    adaptation = (model.adaptation or Adaptation.of(calibration)).after(outcomes)
    return replace(
        model,
        calibration=adaptation.applied_to(calibration),
        adaptation=adaptation,
        unwidened=(),
    )


def _compared(schema: Schema) -> Array:
    """The places of the most important coordinates. Added rows are later, so dates are left out."""
    encoder = schema.encoder
    dates = {column.name for column in encoder.columns if isinstance(column, Timestamp)}
    importance = dict(zip(encoder.inputs, schema.importances, strict=True))
    sizes = {
        place: sum(importance[name] for name in names)
        for place, (_, names) in enumerate(encoder.outputs)
        if dates.isdisjoint(names)
    }
    return np.array(sorted(sizes, key=sizes.__getitem__)[-_COMPARED_COORDINATES:], np.int64)


def _are_spread(rows: Recent, schema: Schema) -> bool:
    """Whether each coordinate is distributed much as in the fit, by the Kolmogorov-Smirnov distance."""
    if (sample := schema.sample) is None:
        return False
    x = np.r_[rows.x, sample.x.numpy()[:, _compared(schema)]]
    shares = np.r_[rows.weight / rows.weight.sum(), -(sample.weight / sample.weight.sum()).numpy()]
    gaps = (np.bincount(np.unique(own, return_inverse=True)[1], shares).cumsum() for own in x.T)
    most = _MOST_GAP + _CHANCE_GAP / len(rows) ** 0.5
    return all(np.abs(gap).max() < most for gap in gaps)
