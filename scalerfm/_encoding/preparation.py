"""Encoding a table once, into the rows that train and tune."""

from dataclasses import dataclass, replace
from functools import cache
from operator import itemgetter
from typing import Self

import pyarrow as pa
import torch

from scalerfm._encoding.clock import Clock
from scalerfm._encoding.directions import with_target_directions
from scalerfm._encoding.encoder import Encoder, with_identities
from scalerfm._encoding.splits import Split
from scalerfm._encoding.strata import Strata
from scalerfm._encoding.table import TrainingTable
from scalerfm._encoding.targets import AnyTarget, ClassTarget
from scalerfm._encoding.training import Training
from scalerfm._encoding.trend import Trend
from scalerfm._runtime import Context
from scalerfm._tables import Batch
from scalerfm_solvers._shards import Rows, Shards, placed, sample

_TREND_ROWS = 20_000  # arbitrary

_Divided = tuple[Rows, int]  # a block whose training rows come first, and their number


@dataclass(frozen=True)
class Encoding:
    """From a batch of the training table to its rows. Unlike the table, this can go to a worker."""

    encoder: Encoder
    target: AnyTarget
    split: Split
    mean_weight: float
    grouped: bool
    seed: int  # of the folds of the target means

    @classmethod
    def of(
        cls,
        table: TrainingTable,
        split: Split,
        encoder: Encoder,
        target: AnyTarget,
        context: Context,
    ) -> Self:
        return cls(encoder, target, split, table.mean_weight, table.grouped, context.seed("folds"))

    def __call__(self, batch: Batch) -> Rows:
        trains = ~(self.split.tunes(batch) | self.split.calibrates(batch))
        rows = self.encoder.encode(self._standardised(batch), trains, self.seed)
        return with_identities(rows, self.grouped, isinstance(self.target, ClassTarget))

    def training_part(self, batch: Batch) -> Batch:
        """With the target's responses for y."""
        return self.target.responses(self._standardised(batch.where(~self.split.tunes(batch))))

    def calibration_rows(self, batch: Batch) -> Rows:
        return self(batch.where(self.split.calibrates(batch)))

    def divide(self, batch: Batch) -> _Divided:
        """So ordered that the training rows and the tuning rows are each a view."""
        tunes = torch.from_numpy(self.split.tunes(batch))
        return self(batch)[tunes.argsort(stable=True)], int((~tunes).sum())

    def _standardised(self, batch: Batch) -> Batch:
        y = self.target.standardise(batch.y)
        return replace(batch, y=y, weight=batch.weight / self.mean_weight)


def prepare(table: TrainingTable, encoding: Encoding, context: Context) -> tuple[Encoder, Training]:
    """Add target means to the encoder, and encode the rows that train and tune.

    That takes one pass over the table, or two if there are many-level categories. Long lists of
    numbers take another. The encoded rows
    are then kept where the runner and the devices have room.
    """
    categories = encoding.encoder.many_levelled
    classes = table.roles.classes
    plausible = table.batches.map(encoding.target.plausible)
    seen = plausible.map(encoding.split.without_calibration_rows)
    with context.progress.over("Encoding", seen, passes=2 if categories else 1) as seen:
        training_part = seen.map(encoding.training_part)
        encoder = with_target_directions(
            encoding.encoder, training_part, table.n_rows, table.options.directions, context
        )
        encoder = encoder.with_target_means(training_part, encoding.seed, table.options.detail)
        encoding = replace(encoding, encoder=encoder)
        divided = seen.map_on_threads(encoding.divide).cache()
        trend = None
        if encoding.split.by_time and classes is None and table.options.likelihood == "gaussian":
            clock = Clock.of(table.roles.order_by, encoder.by_name, encoder.outputs)
            trend = _trend(divided, plausible.map(encoding.calibration_rows), clock, context)
        if trend is not None:
            encoder = replace(encoder, trend=trend)
            divided = divided.map(lambda block: (trend.removed(block[0]), block[1]))
        divided = placed(divided, context.products.used_names, _joined)
    pa.default_memory_pool().release_unused()

    everything = divided.map(itemgetter(0))
    n_rows = everything.reduce(len)
    most_tuning_rows = table.splitter.options.max_tuning_rows or n_rows
    shards = divided.map(_training_rows)
    return encoder, Training(
        shards=shards,
        tuning=sample(divided.map(_tuning_rows), most_tuning_rows, context.seed("tuning")),
        everything=everything,
        n_rows=n_rows,
        mean_weight=table.mean_weight,
        horizon=table.splitter.horizon,
        n_levels=tuple(len(category.levels) for category in categories),
        grouped=encoding.grouped,
        strata=None if classes is None else Strata.of(shards, len(classes)),
        least_rows=table.options.detail.least_rows,
    )


def _trend(
    divided: Shards[_Divided], latest: Shards[Rows], clock: Clock, context: Context
) -> Trend | None:
    seed = context.seed("trend")
    earlier = sample(divided.map(itemgetter(0)), _TREND_ROWS, seed)
    return Trend.fit(earlier, cache(lambda: sample(latest, _TREND_ROWS, seed)), clock)


def _joined(blocks: list[_Divided]) -> _Divided:
    if len(blocks) == 1:
        return blocks[0]
    rows = Rows.concatenate([*map(_training_rows, blocks), *map(_tuning_rows, blocks)])
    return rows, sum(n_training for _, n_training in blocks)


def _training_rows(block: _Divided) -> Rows:
    rows, n_training = block
    return rows[:n_training]


def _tuning_rows(block: _Divided) -> Rows:
    rows, n_training = block
    return rows[n_training:]
