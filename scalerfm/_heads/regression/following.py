"""Following a regression's target after the fit: its recent errors, and the jumps that they show."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from scalerfm._conformal import Offset, Recent
from scalerfm._encoding import Target, Timestamp
from scalerfm._heads.base import Evidence
from scalerfm._heads.traits import with_held_out_traits
from scalerfm._setup import Schema
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array

if TYPE_CHECKING:
    from scalerfm._heads.regression.head import RegressionHead

# All arbitrary.
_COMPARED_COORDINATES = 64  # the most important, in which added rows are compared with the fit's
_MOST_GAP = 0.25  # between their distribution functions, where half of the table would give 0.5,
_CHANCE_GAP = 0.6  # and this much more over the root of the rows


def recent_of(
    head: "RegressionHead", batch: Batch, call: int, products: Products
) -> tuple[Recent, Array]:
    rows = head.encoder.encode(batch)
    forecast = head.forecast_of(batch, products, Evidence(rows))
    prediction = head.prediction_from(batch, forecast)
    scored = head.scores_from(batch, forecast)
    errors = scored.errors
    assert errors is not None and head.calibration is not None
    # A row that lacks a value was predicted with a wider spread than its score allows for.
    widening = prediction.std / (errors.std * head.calibration.std_scale(prediction.place))
    errors = replace(errors, z=errors.z / widening, std=errors.std * widening)
    recent = Recent(
        call=np.full(len(batch), call),
        group=batch.group,
        weight=batch.weight,
        score=scored.score / widening,
        place=prediction.place,
        residual=head.target.standardise(batch.y) - forecast.mean + head.offset_value,
        sd=forecast.sd * widening,
        absurd=np.where(head.target.absurd(batch.y), batch.y, np.nan),
        x=rows.x.numpy()[:, compared_coordinates(head.schema)],
        errors=with_held_out_traits(errors, head.calibration, head.schema, batch),
    )
    return recent, prediction.far_out


def followed(
    head: "RegressionHead", recent: Recent, is_stream: bool
) -> tuple[Offset, Target, float]:
    """The offset after the last call of ``recent``, a target whose fences allow for it, and its jump.

    The rows of a stream are those that will be asked about. Others must be spread over the table, or
    what they show may be true of their own part alone.
    """
    before = head.offset or Offset()
    offset, has_jumped = before.after(
        recent, lambda rows: is_stream or are_spread(rows, head.schema)
    )
    if not has_jumped:
        return offset, head.target, 0.0

    jump = offset.value - before.value
    target = head.target
    if target.fences is not None:
        low, high = target.fences
        distance = target.spread * jump
        target = replace(target, fences=(low + min(distance, 0), high + max(distance, 0)))
    return offset, target, jump


def compared_coordinates(schema: Schema) -> Array:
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


def are_spread(rows: Recent, schema: Schema) -> bool:
    """Whether each coordinate is distributed much as in the fit, by the Kolmogorov-Smirnov distance."""
    if (sample := schema.sample) is None:
        return False
    x = np.r_[rows.x, sample.x.numpy()[:, compared_coordinates(schema)]]
    shares = np.r_[rows.weight / rows.weight.sum(), -(sample.weight / sample.weight.sum()).numpy()]
    gaps = (np.bincount(np.unique(own, return_inverse=True)[1], shares).cumsum() for own in x.T)
    most = _MOST_GAP + _CHANCE_GAP / len(rows) ** 0.5
    return all(np.abs(gap).max() < most for gap in gaps)
