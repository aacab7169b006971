"""From batches of raw columns to rows of float32 coordinates."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch

from scalerfm._encoding.columns import ONE_HOT_LEVELS, Category, Number, Numbers, Timestamp
from scalerfm._encoding.known_noise import KnownNoise
from scalerfm._encoding.layout import AnyColumn, Layout
from scalerfm._encoding.options import Detail
from scalerfm._encoding.summary import Summary
from scalerfm._encoding.target_means import FOLDS, Tally, TargetMeans, joint_keys
from scalerfm._encoding.trend import Trend
from scalerfm._encoding.vector import Vector
from scalerfm._tables import Batch, is_instant, listed
from scalerfm_solvers._machine import Array, Transient, available_threads, over_chunks, warn
from scalerfm_solvers._shards import Rows, Shards, scramble, uniform

# All are arbitrary.
_MOST_COORDINATES = 10_000
_THREADED_ROWS = 10_000  # from here on, a column is worth a thread's time
_PAIRED_CATEGORIES = 3  # those with the fewest levels also get target means in pairs,
_MOST_PAIRS = 1_000_000  # if they have no more combinations than this
_WASTED_SHARE = 0.75  # of a category's rows: if more have a level of their own, it gets a warning
_EVERY_DETAIL = Detail()


@dataclass(frozen=True)
class Encoder(Transient):
    columns: tuple[AnyColumn, ...]
    target_means: tuple[TargetMeans, ...] = ()
    trend: Trend | None = None  # which `encode` takes out of y, and leaves in the baseline
    responses: tuple[str, ...] = ("target",)  # the names of what the target means are of
    known_noise: KnownNoise | None = None  # which `encode` turns into weights

    @classmethod
    def fit(
        cls,
        batches: Shards[Batch],
        n_rows: int,
        features: Sequence[str],
        declared: Collection[str],
        kept: Collection[str],
        tame: bool,
        seed: int,
        detail: Detail = _EVERY_DETAIL,
        order_by: Sequence[str] = (),
    ) -> Self:
        """Learn each column's scale or levels, in one pass that does not look at the target.

        IDs and free text are left out, unless they are to be ``kept``.
        """
        summary = Summary.take(batches, n_rows, features, declared, seed)
        least = detail.least_rows
        n_large = sum(len(counts) > ONE_HOT_LEVELS for counts in summary.counts.values())
        most_levels = detail.most_levels and detail.most_levels // max(n_large, 1)

        def fit_column(name: str) -> AnyColumn:
            if name in summary.counts:
                return Category.fit(name, summary.counts[name], least, most_levels)
            if name in summary.vectors:
                return Vector.fit(name, *summary.vectors[name], least)
            if is_instant(summary.sample[name].type):
                return Timestamp.fit(name, summary.sample[name], least)
            if len(order_by) > 1 and name in order_by:
                return Number.fit_calendar(name, summary.sample[name], tame, least)
            return Number.fit(name, summary.sample[name], tame, least)

        encoder = cls(tuple(map(fit_column, _without_ids(summary, features, kept))))
        _warn_of_lone_levels(summary, [name for name in features if name in declared])
        if (width := len(encoder.outputs)) > _MOST_COORDINATES:
            raise ValueError(
                f"The features encode to {width:,} coordinates, and the limit is {_MOST_COORDINATES:,}. "
                "Choose fewer with `features`."
            )
        return encoder

    def with_target_means(
        self, training: Shards[Batch], seed: int, detail: Detail = _EVERY_DETAIL
    ) -> Self:
        """Add the target means of these rows, whose y must be the responses. One pass at most."""
        kinds = self._kinds_of_means()
        if not kinds:
            return self

        def tally(batch: Batch) -> list[Tally]:
            codes = self._codes(batch)
            fold = _folds(batch, seed)
            return [
                Tally.of(joint_keys(codes, members), fold, batch.y[:, response], batch.weight)
                for members, response in kinds
            ]

        tallies = training.reduce_on_threads(tally, lambda a, b: list(map(Tally.plus, a, b)))
        most = detail.most_means and detail.most_means // len(kinds)
        tallies = [tally.of_common_keys(detail.least_rows, most) for tally in tallies]
        sets = [members for members, _ in kinds]
        return replace(self, target_means=tuple(map(TargetMeans.fit, sets, tallies)))

    def for_new_rows(self) -> Self:
        """Without the target means of each fold, whose differences would show a few rows' targets."""
        means = (replace(each, means=each.means[-1:].copy()) for each in self.target_means)
        return replace(self, target_means=tuple(means))

    @cached_property
    def by_name(self) -> dict[str, AnyColumn]:
        return {column.name: column for column in self.columns}

    @property
    def inputs(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def outputs(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each coordinate's name, and the input columns that it comes from."""
        outputs: list[tuple[str, tuple[str, ...]]]
        outputs = [(name, (column.name,)) for column in self.columns for name in column.outputs]
        for members, response in self._kinds_of_means():
            names = tuple(self.many_levelled[member].name for member in members)
            outputs.append((f"{self.responses[response]} mean by {' and '.join(names)}", names))
        return outputs or [("constant", ())]

    @property
    def many_levelled(self) -> list[Category]:
        categories = (column for column in self.columns if isinstance(column, Category))
        return [category for category in categories if category.has_many_levels]

    def encode(self, batch: Batch, trains: Array | None = None, seed: int = 0) -> Rows:
        """Rows marked in ``trains`` get out-of-fold target means, by the seed of the tally."""
        x, codes = self.coordinates(batch, trains, seed)
        weight = batch.weight if self.known_noise is None else self.known_noise.weights(batch)
        identity = batch.position  # until `with_identities` finds the repeats
        baseline = np.zeros(batch.y.shape)
        if batch.exposure is not None:  # the offset of a model of the log rate
            baseline = np.log(batch.exposure.clip(min=1e-300))
        arrays = (
            x,
            codes,
            batch.y,
            weight,
            batch.position,
            identity,
            batch.group,
            batch.time,
            baseline,
        )
        rows = Rows(*(torch.from_numpy(np.require(array, requirements="W")) for array in arrays))
        return rows if self.trend is None else self.trend.removed(rows)

    def coordinates(
        self, batch: Batch, trains: Array | None = None, seed: int = 0
    ) -> tuple[Array, Array]:
        """(n, d) float32, and the codes of the many-level categories."""
        n = len(batch)
        layout = self._layout
        most = 1 if n < _THREADED_ROWS else available_threads()
        x = np.zeros((layout.width, n), np.float32)
        codes = np.empty((layout.n_codes, n), np.int32)

        def fill(task: slice) -> None:
            part, places, of_codes = layout.parts[task.start]
            own: Array | list[Array]
            if isinstance(part, Numbers):
                own = part.encode(batch.columns)
            elif isinstance(part, Vector):
                own = part.encode(batch)
            elif isinstance(part, Timestamp):
                own = part.encode(batch.columns[part.name])
            else:
                codes[of_codes] = levels = part.codes(batch.columns[part.name])
                own = part.one_hot(levels)
            if len(places):
                x[places] = own

        def fill_means(task: slice) -> None:
            x[layout.first_mean + task.start] = self.target_means[task.start].encode(codes.T, fold)

        over_chunks(fill, len(layout.parts), 1, most)
        fold = FOLDS if trains is None else np.where(trains, _folds(batch, seed), FOLDS)
        over_chunks(fill_means, len(self.target_means), 1, most)
        return np.ascontiguousarray(x.T), np.ascontiguousarray(codes.T)

    @cached_property
    def _layout(self) -> Layout:
        return Layout.of(self.columns, len(self.target_means))

    def _kinds_of_means(self) -> list[tuple[tuple[int, ...], int]]:
        """The categories of each, and its response."""
        return list(itertools.product(self._category_sets(), range(len(self.responses))))

    def _category_sets(self) -> list[tuple[int, ...]]:
        """Each many-level category, and the pairs among those with the fewest levels."""
        sizes = [len(category.levels) for category in self.many_levelled]
        smallest = sorted(range(len(sizes)), key=sizes.__getitem__)[:_PAIRED_CATEGORIES]
        candidates = itertools.combinations(sorted(smallest), 2)
        pairs = [(i, j) for i, j in candidates if sizes[i] * sizes[j] <= _MOST_PAIRS]
        return [*((j,) for j in range(len(sizes))), *pairs]

    def _codes(self, batch: Batch) -> Array:
        codes = [column.codes(batch.columns[column.name]) for column in self.many_levelled]
        return _side_by_side(codes, len(batch))


def _side_by_side(codes: list[Array], n: int) -> Array:
    return np.stack(codes, 1).astype(np.int32) if codes else np.empty((n, 0), np.int32)


def with_identities(rows: Rows, grouped: bool, classes: bool = False) -> Rows:
    """Mark repeated rows. Without groups, each set of repeats becomes a group.

    Repeats are merged by averaging their y. So they must have the same outputs, or the same class.
    """
    words = [rows.x.numpy().view(np.uint32), rows.levels.numpy().view(np.uint32)]
    if rows.several:
        words.append(rows.y.isnan().numpy().astype(np.uint32))
    identity = scramble(rows.time.numpy())
    for seed, block in enumerate(words):
        # An odd multiplier for each column: a universal hash, which one matrix product evaluates.
        multipliers = scramble(np.arange(block.shape[1]), seed) | np.uint64(1)
        identity = scramble(identity + block @ multipliers)
    repeats = torch.from_numpy(identity.view(np.int64))
    if grouped:
        scrambled = torch.from_numpy(scramble(identity).view(np.int64))
        rows = replace(rows, identity=scrambled ^ rows.group)
    else:
        rows = replace(rows, identity=repeats, group=repeats)
    return replace(rows, identity=rows.identity + rows.y.long()) if classes else rows


def _without_ids(summary: Summary, features: Sequence[str], kept: Collection[str]) -> list[str]:
    ids = [name for name in features if name not in kept and summary.identifies_rows(name)]
    if len(ids) == len(features):
        raise ValueError(
            f"Every feature looks like an ID or free text: {listed(ids)}. "
            "Give other features, or name these in `features`."
        )
    if ids:
        warn(
            f"Left out {listed(ids)}: nearly every value is different, as in an ID or free text. "
            "Name a column in `features` to keep it."
        )
    return [name for name in features if name not in ids]


def _warn_of_lone_levels(summary: Summary, declared: Collection[str]) -> None:
    wasted = [name for name in declared if summary.lone_share(name) > _WASTED_SHARE]
    if wasted:
        warn(
            f"As a category, {listed(wasted)} tells little or nothing: most rows have a level of "
            "their own. If it is a measurement, take it out of `categorical_features`."
        )


def _folds(batch: Batch, seed: int) -> Array:
    return (uniform(batch.group, seed) * FOLDS).astype(np.int64)
