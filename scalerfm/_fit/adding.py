"""Conditioning a fitted model on more rows, with its encoding, metric and hyperparameters fixed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
import torch
from scipy.special import ndtri

from scalerfm._encoding import Category, ClassTarget, Sketch, row_keys, with_identities
from scalerfm._model import (
    ClassModel,
    LevelRows,
    Model,
    NewLevels,
    SeveralOutputs,
    Sketched,
    among,
    sampled_shares,
    unknown_levels,
)
from scalerfm._posteriors import Posterior, PosteriorOptions
from scalerfm._runtime import Context
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, Array, moved
from scalerfm_solvers._shards import Rows, Shards, placed, uniform

M = TypeVar("M", bound=Sketched)

Single = Model | ClassModel

_TAILS = np.array([0.025, 0.975])


class Output(NamedTuple):
    """A model of one target, and what gives its own rows of a batch."""

    model: Single
    own: Callable[[Batch], Batch]

    def products(self, context: Context) -> Products:
        return replace(context.products, kernel=self.model.kernel)


def outputs_of(model: Sketched) -> list[Output]:
    if not isinstance(model, SeveralOutputs):
        return [Output(model, Batch.usable)]
    outputs = enumerate(model.outputs)
    return [Output(own, partial(Batch.having, place=place)) for place, own in outputs]


def with_outputs(model: M, outputs: Sequence[Single]) -> M:
    """With these in place of those of `outputs_of`. Their posteriors must be the same."""
    if not isinstance(model, SeveralOutputs):
        return cast(M, outputs[0])
    pairs = zip(cast(list[Model], outputs), model.parts, strict=True)
    return replace(
        model, parts=tuple(replace(own, posterior=part.posterior) for own, part in pairs)
    )


class Arrivals(NamedTuple):
    """The levels of one column that some rows have, and that the fit did not learn."""

    column: Category
    keys: Array  # the hashes of those that have, or now get, a place of their own
    shares: Array  # of their rows, that are learned from
    lone: Array  # of the others. As in the fit, one row alone cannot teach a level of a large category

    @classmethod
    def of(cls, model: Sketched, batches: Shards[Batch]) -> list[Self]:
        """For each column that has any. One pass."""
        columns = _learned_categories(model)
        if not columns:
            return []

        def hashes(batch: Batch) -> list[list[Array]]:
            return [[unknown_levels(column, batch)[1]] for column in columns]

        by_column = batches.reduce(hashes, lambda a, b: list(map(list.__add__, a, b)))
        known = [each for output in outputs_of(model) for each in output.model.new_levels]
        arrivals = []
        for column, blocks in zip(columns, by_column, strict=True):
            keys, counts = np.unique(np.concatenate(blocks), return_counts=True)
            lone = (counts == 1) & (not column.shares)
            for each in (each for each in known if each.column.name == column.name):
                lone &= ~np.isin(keys, np.r_[each.keys, each.lone])
            if len(keys):
                arrivals.append(cls(column, keys[~lone], sampled_shares(counts[~lone]), keys[lone]))
        return arrivals


def are_among(arrivals: Sequence[Arrivals], batch: Batch) -> Array:
    """Which rows have a level with a place of its own."""
    marks = (among(each.keys, each.column, batch)[0] for each in arrivals)
    return np.asarray(np.any([np.zeros(len(batch), bool), *marks], 0))


@dataclass(frozen=True)
class Adding:
    """How the rows of one call join a model. Their positions and weights continue the fit's."""

    options: PosteriorOptions
    context: Context
    arrivals: list[Arrivals]
    grouped: bool

    def __call__(self, model: M, batches: Shards[Batch]) -> M:
        batches = batches.map(model.target.plausible)
        model = self._conditioned(model, batches)
        return with_outputs(model, [self._with_levels(each, batches) for each in outputs_of(model)])

    def _conditioned(self, model: M, batches: Shards[Batch]) -> M:
        target, encoder, arrivals, grouped = (
            model.target,
            model.encoder,
            self.arrivals,
            self.grouped,
        )
        classifies = isinstance(target, ClassTarget)
        offsets = (
            0 if classifies else [cast(Model, own).offset_value for own, _ in outputs_of(model)]
        )

        def encode(batch: Batch) -> tuple[Rows, Sketch]:
            joining = batch.where(~are_among(arrivals, batch))
            rows = encoder.encode(replace(joining, y=target.standardise(joining.y) - offsets))
            return with_identities(rows, grouped, classifies), Sketch.of(row_keys(encoder, batch))

        blocks = batches.map(encode).cache()
        if model.sketch is not None:
            model = replace(model, sketch=model.sketch + blocks.reduce(itemgetter(1)))
        shards = blocks.map(itemgetter(0))
        if not shards.reduce(len):
            return model
        return cast(M, self._extended(model, placed(shards, self.context.products.used_names)))

    def _extended(self, model: Sketched, shards: Shards[Rows]) -> Sketched:
        def extend(posterior: Posterior, own: Shards[Rows], context: Context) -> Posterior:
            return moved(posterior.extend(own, self.options, context), HOST)

        if isinstance(model, Model):
            return replace(model, posterior=extend(model.posterior, shards, self.context))
        if isinstance(model, ClassModel):
            posterior = model.posterior.extend(shards, model.schema.n_rows, self.context)
            return replace(model, posterior=posterior)
        return model.conditioned(extend, shards, self.context)

    def _with_levels(self, output: Output, batches: Shards[Batch]) -> Single:
        """Each column's new levels learn what the model and those of the columns before it leave."""
        model = output.model
        by_name = {each.column.name: each for each in model.new_levels}
        arrivals = {each.column.name: each for each in self.arrivals}
        done: list[NewLevels] = []
        for column in _learned_categories(model):
            levels = by_name.get(column.name)
            if (arrived := arrivals.get(column.name)) is not None:
                levels = (levels or NewLevels.none_of(column, model.schema)).with_lone(arrived.lone)
                so_far = replace(model, new_levels=tuple(done))
                rows_of = partial(
                    _level_rows, so_far, levels, arrived, output.products(self.context)
                )
                if blocks := [rows for rows in batches.map(output.own).map(rows_of) if rows]:
                    learn = levels.with_numbers if isinstance(model, Model) else levels.with_classes
                    levels = learn(LevelRows.kept(blocks))
            done += filter(None, [levels])
        return replace(model, new_levels=tuple(done))


def with_schemas(model: M, **changes: Any) -> M:
    if isinstance(model, SeveralOutputs):
        model = replace(model, parts=tuple(with_schemas(part, **changes) for part in model.parts))
    return replace(model, schema=replace(model.schema, **changes))


def _learned_categories(model: Sketched) -> list[Category]:
    """Those with the fewest levels first, whose new levels have the most rows to learn from.

    The fit treats every one of many groups as a level that it does not know, so new ones need no place.
    """
    schema = model.schema
    categories = [
        column
        for column in schema.encoder.columns
        if isinstance(column, Category)
        and not (column.name == schema.groups_name and column.has_many_levels)
    ]
    return sorted(categories, key=lambda column: len(column.levels))


def _level_rows(
    model: Single, levels: NewLevels, arrived: Arrivals, products: Products, batch: Batch
) -> LevelRows | None:
    """Those of the rows that have a place. Of more than could be kept, a sample."""
    has_place, keys = among(arrived.keys, arrived.column, batch)
    batch = batch.where(has_place)
    sampled = uniform(batch.position, 1) < arrived.shares[arrived.keys.searchsorted(keys)]
    batch = batch.where(sampled)
    if not len(batch):
        return None
    rows = model.encoder.encode(batch)
    expect = _of_numbers if isinstance(model, Model) else _of_classes
    z = levels.coordinates(rows)
    expectation = expect(cast(Any, model), batch, products)
    return LevelRows(keys[sampled], batch.position, z, rows.weight.numpy(), *expectation)


def _of_numbers(model: Model, batch: Batch, products: Products) -> tuple[Array, ...]:
    """The last fields of `LevelRows`. The spread is that of a normal with the calibrated interval."""
    forecast = model.forecast_of(batch, products)
    spread = forecast.sd
    if model.calibration is not None and forecast.hurdle is None:
        scores = model.calibration.pooled.at(_TAILS)
        lower, upper = forecast.curves.at(torch.tensor(scores).expand(len(batch), -1)).numpy().T
        spread = (upper - lower) / np.ptp(ndtri(_TAILS))
    y = model.target.standardise(batch.y)
    return y[:, None], forecast.mean[:, None], spread, forecast.novelty / model.novelty_threshold


def _of_classes(model: ClassModel, batch: Batch, products: Products) -> tuple[Array, ...]:
    """Likewise. No indicator has an sd above a half."""
    log_p, novelty = model.unweighted(batch, products)
    indicators = batch.y[:, None] == np.arange(len(model.classes))
    return indicators.astype(np.float32), np.exp(log_p), np.full(len(batch), 0.5), novelty
