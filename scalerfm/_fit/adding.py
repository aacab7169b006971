"""Conditioning a fitted model on more rows, with its encoding, metric and hyperparameters fixed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple, Self, TypeVar

import numpy as np

from scalerfm._encoding import Category, ClassTarget, Sketch, row_keys, with_identities
from scalerfm._heads import GPHead, LevelRows, NewLevels, among, sampled_shares, unknown_levels
from scalerfm._models import Model
from scalerfm._posteriors import PosteriorOptions
from scalerfm._runtime import Context
from scalerfm._setup import Schema
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows, Shards, placed, uniform

G = TypeVar("G", bound=GPHead)


class Arrivals(NamedTuple):
    """The levels of one column that some rows have, and that the fit did not learn."""

    column: Category
    keys: Array  # the hashes of those that have, or now get, a place of their own
    shares: Array  # of their rows, that are learned from
    lone: Array  # of the others. As in the fit, one row alone cannot teach a level of a large category

    @classmethod
    def of(cls, model: Model[GPHead], batches: Shards[Batch]) -> list[Self]:
        """For each column that has any. One pass."""
        columns = _learned_categories(model.schema)
        if not columns:
            return []

        def hashes(batch: Batch) -> list[list[Array]]:
            return [[unknown_levels(column, batch)[1]] for column in columns]

        by_column = batches.reduce(hashes, lambda a, b: list(map(list.__add__, a, b)))
        known = [each for head in model.heads for each in head.new_levels]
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

    def __call__(self, model: Model[G], batches: Shards[Batch]) -> Model[G]:
        batches = batches.map(model.target.plausible)
        model = self._conditioned(model, batches)
        heads = [
            self._with_levels(head, having(batches, place))
            for place, head in enumerate(model.heads)
        ]
        return model.with_heads(heads)

    def products(self, head: GPHead) -> Products:
        return replace(self.context.products, kernel=head.kernel)

    def _conditioned(self, model: Model[G], batches: Shards[Batch]) -> Model[G]:
        # Workers are sent these, and not the model.
        target, encoder = model.target, model.encoder
        arrivals, grouped = self.arrivals, self.grouped
        classifies = isinstance(target, ClassTarget)
        offsets = [head.offset_value for head in model.heads]

        def encode(batch: Batch) -> tuple[Rows, Sketch]:
            joining = batch.where(~are_among(arrivals, batch))
            rows = encoder.encode(replace(joining, y=target.standardise(joining.y) - offsets))
            return with_identities(rows, grouped, classifies), Sketch.of(row_keys(encoder, batch))

        blocks = batches.map(encode).cache()
        if model.sketch is not None:
            model = replace(model, sketch=model.sketch + blocks.reduce(itemgetter(1)))
        shards = placed(blocks.map(itemgetter(0)), self.context.products.used_names)
        return model.extend(shards, self.options, self.context)

    def _with_levels(self, head: G, batches: Shards[Batch]) -> G:
        """Each column's new levels learn what the head and those of the columns before it leave."""
        by_name = {each.column.name: each for each in head.new_levels}
        arrivals = {each.column.name: each for each in self.arrivals}
        done: list[NewLevels] = []
        for column in _learned_categories(head.schema):
            levels = by_name.get(column.name)
            if (arrived := arrivals.get(column.name)) is not None:
                levels = (levels or NewLevels.none_of(column, head.schema)).with_lone(arrived.lone)
                so_far = replace(head, new_levels=tuple(done))
                rows_of = partial(_level_rows, so_far, levels, arrived, self.products(head))
                if blocks := [rows for rows in batches.map(rows_of) if rows]:
                    levels = head.learn_levels(levels, LevelRows.kept(blocks))
            done += filter(None, [levels])
        return replace(head, new_levels=tuple(done))


def having(batches: Shards[Batch], place: int) -> Shards[Batch]:
    """The rows that have one of the outputs, with that target alone."""
    return batches.map(partial(Batch.having, place=place))


def _learned_categories(schema: Schema) -> list[Category]:
    """Those with the fewest levels first, whose new levels have the most rows to learn from.

    The fit treats every one of many groups as a level that it does not know, so new ones need no place.
    """
    categories = [
        column
        for column in schema.encoder.columns
        if isinstance(column, Category)
        and not (column.name == schema.groups_name and column.has_many_levels)
    ]
    return sorted(categories, key=lambda column: len(column.levels))


def _level_rows(
    head: GPHead, levels: NewLevels, arrived: Arrivals, products: Products, batch: Batch
) -> LevelRows | None:
    """Those of the rows that have a place. Of more than could be kept, a sample."""
    has_place, keys = among(arrived.keys, arrived.column, batch)
    batch = batch.where(has_place)
    sampled = uniform(batch.position, 1) < arrived.shares[arrived.keys.searchsorted(keys)]
    batch = batch.where(sampled)
    if not len(batch):
        return None
    rows = head.encoder.encode(batch)
    z = levels.coordinates(rows)
    expectation = head.expectation(batch, products)
    return LevelRows(keys[sampled], batch.position, z, rows.weight.numpy(), *expectation)
