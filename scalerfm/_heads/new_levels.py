"""A place of its own for each level of a category that came after the fit.

The encoding has no room for such a level, and puts it among the known ones. Its rows would spoil
theirs, so they never join the posterior. A `LevelGP` learns how they depart from the model's
prediction for an unknown level. For a number, that departure moves the mean and scales the spread.
For classes, it is an opinion that is stacked with the model's own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch

from scalerfm._encoding import AnyColumn, Category, lacking
from scalerfm._heads.level_gp import MOST_ROWS, LevelGP, LevelRows
from scalerfm._heads.traits import label_hashes
from scalerfm._metric import log_floored
from scalerfm._posteriors import Stack
from scalerfm._setup import Schema
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows

# All arbitrary.
_MOST_DIRECTIONS = 32  # of the metric
_PRIOR_ROWS = 6  # by which a level's noise is shrunk to all the levels', and theirs to the model's
_FLOORS = (0.003, 0.05)  # of a probability that the departure has moved
_EXPECTED_SLOPES = np.array([0.2, 0.2, 0.6])  # of the model's opinion, and of those two


class Departure(NamedTuple):
    """From a regression's forecast of n rows."""

    shift: Array
    variance_factor: Array
    function_share: Array  # of the variance, that the factor has added
    novelty_factor: Array

    @classmethod
    def of(cls, new_levels: Sequence["NewLevels"], batch: Batch, rows: Rows) -> Self:
        shift, (factor, noise_share, novelty) = np.zeros(len(batch)), np.ones((3, len(batch)))
        for each in new_levels:
            placed, keys = each.find(batch)
            if each.gp is None or not len(keys):
                continue
            estimate = each.gp.predict(keys, each.coordinates(rows)[placed])
            shift[placed] += estimate.residual[:, 0]
            factor[placed] *= (
                each.noises[each.gp.levels.keys.searchsorted(keys)] * estimate.variance
            )
            noise_share[placed] /= estimate.variance
            novelty[placed] /= each.usual_novelty
        return cls(shift, factor, 1 - noise_share, novelty)


@dataclass(frozen=True)
class NewLevels:
    """Those of one column."""

    column: Category
    factor: Array  # (d, r) of the metric
    lone: Array  # the hashes of levels that have come once, and have no place yet
    noises: Array  # each level's variance over the model's own, for a regression
    gp: LevelGP | None = None
    stack: Stack | None = None  # for classes

    @classmethod
    def none_of(cls, column: Category, schema: Schema) -> Self:
        values, vectors = np.linalg.eigh(schema.feature_matrix)
        factor = (vectors * np.sqrt(values.clip(min=0)))[:, -_MOST_DIRECTIONS:]
        return cls(column, factor, np.empty(0, np.int64), np.empty(0))

    @property
    def keys(self) -> Array:
        """Of the levels that have a place."""
        return np.empty(0, np.int64) if self.gp is None else self.gp.levels.keys

    @cached_property
    def usual_novelty(self) -> float:
        """To the posterior any unknown level is novel. These rows show how much of that is no news."""
        return 1.0 if self.gp is None else max(float(np.quantile(self.gp.rows.novelty, 0.99)), 1.0)

    def find(self, batch: Batch) -> tuple[Array, Array]:
        """Which rows have a level with a place, and the hashes of those."""
        return among(self.keys, self.column, batch)

    def coordinates(self, rows: Rows) -> Array:
        return np.asarray(rows.x.numpy() @ self.factor, np.float32)

    def with_lone(self, keys: Array) -> Self:
        return replace(self, lone=np.r_[self.lone, keys][-MOST_ROWS:])

    def with_numbers(self, added: LevelRows) -> Self:
        """The noise of each level is that of its left-out rows."""
        gp = LevelGP.fit(self._and(added), least_prior_weight=0.0)
        rows = gp.rows.at(gp.probe)
        left_out = gp.left_out(gp.probe)
        errors = (rows.y - rows.expected - left_out.residual)[:, 0] / rows.spread
        squares = errors**2 / left_out.variance
        pooled = (squares.sum() + _PRIOR_ROWS) / (len(rows) + _PRIOR_ROWS)

        level = gp.levels.keys.searchsorted(rows.key)
        weight = rows.weight / rows.weight.mean()
        counts, sums = (
            np.bincount(level, each, len(gp.levels.keys)) for each in (weight, weight * squares)
        )
        noises = (sums + _PRIOR_ROWS * pooled) / (counts + _PRIOR_ROWS)
        # A variance that rests on n rows needs Student's quantile, whose square is 2.5 / n greater.
        doubt = counts / (counts + _PRIOR_ROWS) ** 2 + 1 / len(rows)
        return replace(self, gp=gp, noises=noises * (1 + 2.5 * doubt))

    def with_classes(self, added: LevelRows) -> Self:
        """The stack is fitted to left-out rows."""
        gp = LevelGP.fit(self._and(added), least_prior_weight=_PRIOR_ROWS)
        rows = gp.rows.at(gp.probe)
        opinions = _opinions(rows.expected, gp.left_out(gp.probe).residual)
        weight = rows.weight / rows.weight.mean()
        stack = Stack.fit(opinions.numpy(), rows.y.argmax(1), weight, _EXPECTED_SLOPES)
        return replace(self, gp=gp, stack=stack)

    def reclassified(
        self, batch: Batch, rows: Rows, log_p: Array, novelty: Array
    ) -> tuple[Array, Array]:
        """(n, classes) log probabilities and (n,) novelties, in place of the model's own."""
        placed, keys = self.find(batch)
        if self.gp is None or self.stack is None or not len(keys):
            return log_p, novelty
        estimate = self.gp.predict(keys, self.coordinates(rows)[placed])
        log_p = log_p.copy()
        log_p[placed] = self.stack(_opinions(np.exp(log_p[placed]), estimate.residual)).numpy()
        return log_p, np.where(placed, novelty / self.usual_novelty, novelty)

    def _and(self, added: LevelRows) -> LevelRows:
        return LevelRows.kept([added] if self.gp is None else [self.gp.rows, added])


def unknown_levels(column: Category, batch: Batch) -> tuple[Array, Array]:
    """Which rows have a level that the fit did not learn, and the hashes of those."""
    unknown = lacking(column, batch)
    if not unknown.any():
        return unknown, np.empty(0, np.int64)
    values = batch.columns[column.name].filter(unknown)
    return unknown, label_hashes(values, f"column {column.name!r}")


def among(keys: Array, column: Category, batch: Batch) -> tuple[Array, Array]:
    """As `unknown_levels`, for the levels with these hashes alone."""
    rows, own = unknown_levels(column, batch)
    found = np.isin(own, keys)
    rows[rows.copy()] = found
    return rows, own[found]


def still_lacking(column: AnyColumn, batch: Batch, new_levels: Sequence[NewLevels]) -> Array:
    """As `lacking`, without the rows whose level has a place."""
    marks = lacking(column, batch)
    for each in new_levels:
        if each.column.name == column.name:
            marks = marks & ~each.find(batch)[0]
    return marks


def _opinions(probabilities: Array, departure: Array) -> torch.Tensor:
    """(n, classes, 3)."""
    own = torch.from_numpy(probabilities)
    moved = own + torch.from_numpy(departure)
    floored = [log_floored(moved, floor) for floor in _FLOORS]
    return torch.stack([log_floored(own, _FLOORS[0]), *floored], 2)
