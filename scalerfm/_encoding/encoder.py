"""From batches of raw columns to rows of float32 coordinates."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from scalerfm._encoding.columns import Category, Number, Timestamp
from scalerfm._encoding.target_means import FOLDS, Tally, TargetMeans, joint_keys
from scalerfm._tables import Batch, is_instant, is_label, is_number, labels, listed
from scalerfm_solvers._machine import Array, over_chunks, warn
from scalerfm_solvers._shards import Rows, Shards, scramble, uniform

_SAMPLE_ROWS = 100_000  # for the scales of numbers; levels are counted on every row
_MOST_LEVELS = 500_000  # of one category, not counting those that are seen once
_MOST_COORDINATES = 10_000
_THREADED_ROWS = 10_000  # from here on, a column is worth a thread's time
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|key|index)|^unnamed: \d+)$|[a-z](Id|ID)$")
_PAIRED_CATEGORIES, _MOST_PAIRS = 3, 1_000_000

_Counts = dict[str, Counter[str | None]]


@dataclass(frozen=True)
class Encoder:
    columns: tuple[Number | Timestamp | Category, ...]
    target_means: tuple[TargetMeans, ...] = ()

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
    ) -> Self:
        """Learn each column's scale or levels, in one pass that does not look at the target.

        IDs and free text are left out, unless they are to be ``kept``.
        """

        def survey(batch: Batch) -> tuple[list[pa.Table], _Counts]:
            table = batch.columns.select(features)
            counts = {}
            for field in table.schema:
                if field.name in declared or is_label(field.type):
                    distinct, index = labels(table[field.name], f"column {field.name!r}")
                    counts[field.name] = Counter(dict(zip(distinct, np.bincount(index).tolist(), strict=False)))
                elif not (is_number(field.type) or is_instant(field.type)):
                    raise TypeError(
                        f"Column {field.name!r} has type {field.type}, which is not a number, a label or a time. "
                        "Convert it, or leave it out with `features`."
                    )
            sampled = np.flatnonzero(uniform(batch.position, seed) * n_rows < _SAMPLE_ROWS)
            return [table.drop_columns(list(counts)).take(sampled)], counts

        samples, counts = batches.reduce_on_threads(survey, _merge_surveys)
        sample = pa.concat_tables(samples)

        def fit_column(name: str) -> Number | Timestamp | Category:
            if name in counts:
                return Category.fit(name, counts[name])
            if is_instant(sample[name].type):
                return Timestamp.fit(name, sample[name])
            return Number.fit(name, sample[name], tame)

        unique = [name for name in features if name not in kept and _identifies(name, counts.get(name), sample)]
        if len(unique) == len(features):
            raise ValueError(
                f"Every feature looks like an ID or free text: {listed(unique)}. "
                "Give others, or name these in `features`."
            )
        if unique:
            warn(
                f"Left out {listed(unique)}: nearly every value is different, as in an ID or free text. "
                "Name a column in `features` to keep it."
            )
        encoder = cls(tuple(fit_column(name) for name in features if name not in unique))
        if (width := len(encoder.outputs)) > _MOST_COORDINATES:
            raise ValueError(
                f"The features encode to {width:,} coordinates, and the limit is {_MOST_COORDINATES:,}. "
                "Choose fewer with `features`."
            )
        return encoder

    def with_target_means(self, training: Shards[Batch], seed: int) -> Self:
        """Add the target means of the training rows, whose y must be standardised. One pass, if any is needed."""
        sets = self._category_sets()
        if not sets:
            return self

        def tally(batch: Batch) -> list[Tally]:
            codes, fold = self._codes(batch), _folds(batch, seed)
            return [Tally.of(joint_keys(codes, members), fold, batch.y, batch.weight) for members in sets]

        tallies = training.reduce_on_threads(tally, lambda a, b: list(map(Tally.plus, a, b)))
        return replace(self, target_means=tuple(map(TargetMeans.fit, sets, tallies)))

    @property
    def inputs(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def outputs(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each coordinate's name, and the input columns that it comes from."""
        outputs: list[tuple[str, tuple[str, ...]]]
        outputs = [(name, (column.name,)) for column in self.columns for name in column.outputs]
        for members in self._category_sets():
            names = tuple(self.many_levelled[member].name for member in members)
            outputs.append((f"target mean by {' and '.join(names)}", names))
        return outputs or [("constant", ())]

    @property
    def many_levelled(self) -> list[Category]:
        return [column for column in self.columns if isinstance(column, Category) and column.has_many_levels]

    def encode(self, batch: Batch, trains: Array | None = None, seed: int = 0) -> Rows:
        """Rows marked in ``trains`` get out-of-fold target means, by the seed that those were tallied with."""
        n, alone = len(batch), len(batch) < _THREADED_ROWS

        def coordinates_and_codes(place: slice) -> tuple[list[Array], list[Array]]:
            column = self.columns[place.start]
            if not isinstance(column, Category):
                return column.encode(batch.columns[column.name]), []
            own = column.codes(batch.columns[column.name])
            return column.one_hot(own), [own] * column.has_many_levels

        by_column = over_chunks(coordinates_and_codes, len(self.columns), 1, alone)
        parts = [part for coordinates, _ in by_column for part in coordinates]
        codes = _side_by_side([own for _, many in by_column for own in many], n)
        fold = np.full(n, FOLDS) if trains is None else np.where(trains, _folds(batch, seed), FOLDS)
        means = self.target_means
        parts += over_chunks(lambda place: means[place.start].encode(codes, fold), len(means), 1, alone)
        x = np.ascontiguousarray(np.array(parts or [np.zeros(n)], np.float32).T)
        arrays = (x, codes, batch.y, batch.weight, batch.position, batch.position, batch.group, batch.time, np.zeros(n))
        return Rows(*(torch.from_numpy(np.require(array, requirements="W")) for array in arrays))

    def _category_sets(self) -> list[tuple[int, ...]]:
        """Each many-level category, and the pairs among those with the fewest levels."""
        sizes = [len(category.levels) for category in self.many_levelled]
        pairs = itertools.combinations(sorted(sorted(range(len(sizes)), key=sizes.__getitem__)[:_PAIRED_CATEGORIES]), 2)
        return [*((j,) for j in range(len(sizes))), *((i, j) for i, j in pairs if sizes[i] * sizes[j] <= _MOST_PAIRS)]

    def _codes(self, batch: Batch) -> Array:
        return _side_by_side([column.codes(batch.columns[column.name]) for column in self.many_levelled], len(batch))


def _side_by_side(codes: list[Array], n: int) -> Array:
    return np.stack(codes, 1).astype(np.int32) if codes else np.empty((n, 0), np.int32)


def with_identities(rows: Rows, grouped: bool) -> Rows:
    """Mark repeated rows. Without groups, each set of repeats becomes a group."""
    words = [rows.x.numpy().view(np.uint32), rows.levels.numpy().view(np.uint32)]
    identity = scramble(rows.time.numpy())
    for seed, block in enumerate(words):
        # An odd multiplier for each column: a universal hash, which one matrix product evaluates.
        multipliers = scramble(np.arange(block.shape[1]), seed) | np.uint64(1)
        identity = scramble(identity + block @ multipliers)
    if grouped:
        return replace(rows, identity=torch.from_numpy(scramble(identity).view(np.int64)) ^ rows.group)
    repeats = torch.from_numpy(identity.view(np.int64))
    return replace(rows, identity=repeats, group=repeats)


def _identifies(name: str, counts: Counter[str | None] | None, sample: pa.Table) -> bool:
    """Whole numbers that never repeat may well be a measurement, so for those the name must say so too."""
    if counts is not None:
        rows = counts.total() - counts[None]
        return rows >= 30 and sum(count == 1 for count in counts.values()) >= 0.95 * rows
    column = sample[name]
    return (
        pa.types.is_integer(column.type) and bool(_ID_NAME.search(name)) and 30 <= len(pc.unique(column)) == len(column)
    )


def _folds(batch: Batch, seed: int) -> Array:
    return (uniform(batch.group, seed) * FOLDS).astype(np.int64)


def _merge_surveys(
    a: tuple[list[pa.Table], _Counts], b: tuple[list[pa.Table], _Counts]
) -> tuple[list[pa.Table], _Counts]:
    merged = {name: counts.copy() for name, counts in a[1].items()}
    for name, counts in merged.items():
        counts.update(b[1][name])
        if len(counts) > _MOST_LEVELS and sum(count > 1 for count in counts.values()) > _MOST_LEVELS:
            raise ValueError(
                f"Column {name!r} has over {_MOST_LEVELS:,} levels, which is the limit. "
                "Coarsen it, or leave it out with `features`."
            )
        if len(counts) > 3 * _MOST_LEVELS:  # only levels that were seen once are forgotten
            merged[name] = Counter(dict(counts.most_common(2 * _MOST_LEVELS)))
    return a[0] + b[0], merged
