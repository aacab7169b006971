"""One pass over the features, which counts every level and samples the other columns."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scalerfm._tables import (
    Batch,
    Label,
    is_instant,
    is_label,
    is_number,
    is_vector,
    labels,
    merge_spellings,
)
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Shards, uniform

_SAMPLE_ROWS = 100_000  # for the scales of numbers; arbitrary
_VECTOR_ROWS = 4_096  # for the principal directions of lists; arbitrary
_MOST_LEVELS = 500_000  # of one category, not counting those that are seen once; arbitrary
# An ID has this many rows at least, and this share of them has a value of its own. Both arbitrary.
_ID_ROWS = 30
_ID_SHARE = 0.95
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|key|index)|^unnamed: \d+)$|[a-z](Id|ID)$")


@dataclass(frozen=True)
class Summary:
    sample: pa.Table  # of the numbers and the times
    counts: dict[str, Counter[Label]]  # of each category
    vectors: dict[
        str, tuple[pa.ChunkedArray, Array]
    ]  # a smaller sample of lists, and their positions

    @staticmethod
    def take(
        batches: Shards[Batch],
        n_rows: int,
        features: Sequence[str],
        declared: Collection[str],
        seed: int,
    ) -> "Summary":
        def of_batch(batch: Batch) -> Summary:
            table = batch.columns.select(features)
            draws = uniform(batch.position, seed) * n_rows
            counts = {}
            vectors = {}
            for field in table.schema:
                if field.name in declared or is_label(field.type):
                    distinct, index = labels(table[field.name], f"column {field.name!r}")
                    rows = np.bincount(index).tolist()
                    counts[field.name] = Counter(dict(zip(distinct, rows, strict=True)))
                elif is_vector(field.type):
                    few = np.flatnonzero(draws < _VECTOR_ROWS)
                    vectors[field.name] = table[field.name].take(few), batch.position[few]
                elif not (is_number(field.type) or is_instant(field.type)):
                    raise TypeError(
                        f"Column {field.name!r} has type {field.type}, which is not a number, a "
                        "label, a time or a list of numbers. Convert it, or leave it out with `features`."
                    )
            sampled = np.flatnonzero(draws < _SAMPLE_ROWS)
            return Summary(table.drop_columns([*counts, *vectors]).take(sampled), counts, vectors)

        total = batches.reduce_on_threads(of_batch, Summary._plus)
        counts = {name: merge_spellings(each) for name, each in total.counts.items()}
        return Summary(total.sample, counts, total.vectors)

    def lone_share(self, name: str) -> float:
        """Of a category's rows that are not null, the share whose level has no other row."""
        counts = self.counts[name]
        rows = counts.total() - counts[None]
        return sum(count == 1 for count in counts.values()) / rows if rows >= _ID_ROWS else 0.0

    def identifies_rows(self, name: str) -> bool:
        """Whole numbers that never repeat may be a measurement, so their name must say so too."""
        if name in self.counts:
            return self.lone_share(name) >= _ID_SHARE
        if name in self.vectors:
            return False
        column = self.sample[name]
        if not (pa.types.is_integer(column.type) and _ID_NAME.search(name)):
            return False
        return _ID_ROWS <= len(pc.unique(column)) == len(column)

    def _plus(self, other: "Summary") -> "Summary":
        counts = {
            name: _added(name, each, other.counts[name]) for name, each in self.counts.items()
        }
        vectors = {}
        for name, (some, positions) in self.vectors.items():
            more, more_positions = other.vectors[name]
            together = pa.chunked_array([*some.chunks, *more.chunks], some.type)
            vectors[name] = together, np.r_[positions, more_positions]
        return Summary(pa.concat_tables([self.sample, other.sample]), counts, vectors)


def _added(name: str, some: Counter[Label], others: Counter[Label]) -> Counter[Label]:
    counts = some.copy()
    counts.update(others)
    if len(counts) > _MOST_LEVELS and sum(count > 1 for count in counts.values()) > _MOST_LEVELS:
        raise ValueError(
            f"Column {name!r} has over {_MOST_LEVELS:,} levels, which is the limit. "
            "Merge some levels, or leave it out with `features`."
        )
    if len(counts) > 3 * _MOST_LEVELS:  # only levels that were seen once are forgotten
        return Counter(dict(counts.most_common(2 * _MOST_LEVELS)))
    return counts
