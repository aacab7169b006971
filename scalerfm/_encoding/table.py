"""A fit's table: opened, checked, counted, and ready to be split and encoded."""

import datetime
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from scalerfm._encoding.encoder import Encoder, with_identities
from scalerfm._encoding.features import choose_features
from scalerfm._encoding.splits import Census, Split, check_labelled
from scalerfm._encoding.target import Target
from scalerfm._encoding.training import Horizon, Training
from scalerfm._runtime import Settings, Workspace
from scalerfm._tables import Batch, Roles, Source, attach_lazy_values, check_finite, open_source, read_batches
from scalerfm_solvers._linear import import_falkon
from scalerfm_solvers._shards import BLOCK_ROWS, IN_MEMORY, Rows, Shards, placed, sample

_TUNING_SHARE = 0.1


@dataclass(frozen=True)
class Encoding:
    """From a batch of the training table to its rows. Unlike the job, this can go to a worker."""

    encoder: Encoder
    target: Target
    split: Split
    mean_weight: float
    grouped: bool
    seed: int

    def __call__(self, batch: Batch) -> Rows:
        trains = ~(self.split.tunes(batch) | self.split.calibrates(batch))
        return with_identities(self.encoder.encode(self.standardised(batch), trains, self.seed), self.grouped)

    def standardised(self, batch: Batch) -> Batch:
        return replace(batch, y=self.target.standardise(batch.y), weight=batch.weight / self.mean_weight)


@dataclass(frozen=True)
class TrainingTable:
    settings: Settings
    workspace: Workspace
    source: Source
    roles: Roles
    features: list[str]
    categorical: list[str]
    batches: Shards[Batch]  # only the usable rows
    census: Census
    target: Target  # not yet fitted

    @classmethod
    def open(cls, data: Any, y: Any, sample_weight: Any, groups: Any, settings: Settings, workspace: Workspace) -> Self:
        """Check all that can be checked without reading the features."""
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None. Give a column name or values.")
        if groups is not None and settings.time_columns:
            raise ValueError("groups and order_by ask for different splits, by entity and by time. Give one of them.")
        if settings.solver == "falkon":
            import_falkon()
        settings = settings.running_on(runner := workspace.runner)
        data, given = attach_lazy_values(data, y=y, sample_weight=sample_weight, groups=groups)
        source = open_source(data, workspace)
        roles = Roles.resolve(source, settings.time_columns, **given)
        features, categorical = choose_features(source, roles, settings.features, settings.categorical_features)
        source = source.with_labels(categorical)
        _check_horizon(source, settings)
        bounds = [None if bound is None else float(bound) for bound in settings.target_bounds or (None, None)]
        target = Target(settings.target_transform, (bounds[0], bounds[1]))

        caps = settings.max_tuning_rows, settings.max_calibration_rows
        keys = source.n_rows if None in caps or roles.order_by else sum(filter(None, caps)) + BLOCK_ROWS
        census = Census.take(read_batches(source, [], roles, runner).map(target.check), _unsplit(settings), keys)
        check_labelled(census.rows, census.unlabelled)

        batches = read_batches(source, features, roles, runner).map(Batch.usable)
        batches = batches.cache() if source.n_rows <= BLOCK_ROWS else batches
        return cls(settings, workspace, source, roles, features, categorical, batches, census, target)

    def using(self, **changes: Any) -> Self:
        settings = replace(self.settings, **changes)
        return replace(self, settings=settings, batches=replace(self.batches, runner=settings.runner))

    @property
    def mean_weight(self) -> float:
        return self.census.weight / self.census.rows

    def hold_out(self, calibration_share: float, tune: bool) -> Split:
        calibration_rows = self._rows(calibration_share, self.settings.max_calibration_rows)
        return self.census.hold_out(_unsplit(self.settings), calibration_rows, self._tuning_rows(tune))

    def folds(self, count: int, tune: bool) -> list[Split]:
        return self.census.folds(_unsplit(self.settings), count, self._tuning_rows(tune))

    def fit_encoder(self, split: Split) -> Encoder:
        settings, features = self.settings, self.features

        def seen(batch: Batch) -> Batch:
            for name in features:  # now, and not when the calibration rows are first needed
                check_finite(batch.columns[name], f"column {name!r}")
            return batch.where(~split.calibrates(batch))

        with settings.progress.over("Reading", self.batches) as batches:
            tame, seed = bool(settings.tame_outliers), settings.seed("scales")
            kept = [*self.categorical, *(() if settings.features is None else features)]
            return Encoder.fit(batches.map(seen), self.census.rows, features, self.categorical, kept, tame, seed)

    def fit_target(self, split: Split) -> Target:
        labels = read_batches(self.source, [], self.roles, self.settings.runner).map(Batch.usable)
        seen, target = labels.map(lambda batch: batch.where(~split.calibrates(batch))), self.target
        if self.settings.tame_outliers:
            n_rows = self.census.rows - self.census.calibration_rows(split)
            target = target.fenced(seen, n_rows, self.settings.seed("scales"))
        return target.fit(seen)

    def trusted(self, target: Target) -> Shards[Batch]:
        """The rows that may be learned from."""
        return self.batches.map(lambda batch: batch.where(~target.absurd(batch.y)))

    def encoding(self, encoder: Encoder, target: Target, split: Split) -> Encoding:
        grouped = self.roles.groups is not None
        return Encoding(encoder, target, split, self.mean_weight, grouped, self.settings.seed("folds"))

    def prepare(self, split: Split, encoder: Encoder, target: Target) -> tuple[Encoder, Training]:
        """Add target means to the encoder, and encode the rows that train and tune."""
        settings, plain = self.settings, self.encoding(encoder, target, split)
        seen = self.trusted(target).map_on_threads(lambda batch: batch.where(~split.calibrates(batch)))
        with settings.progress.over("Encoding", seen, passes=1 + bool(encoder.many_levelled)) as seen:
            trains = seen.map(lambda batch: plain.standardised(batch.where(~split.tunes(batch))))
            encode = replace(plain, encoder=encoder.with_target_means(trains, plain.seed))

            def divide(batch: Batch) -> tuple[Rows, int]:
                """The training rows come first, so that each part is a view."""
                tunes = torch.from_numpy(split.tunes(batch))
                return encode(batch)[tunes.argsort(stable=True)], int((~tunes).sum())

            blocks = placed(seen.map_on_threads(divide).cache(), settings.products.used_names)

        pa.default_memory_pool().release_unused()
        shards, held = blocks.map(lambda each: each[0][: each[1]]), blocks.map(lambda each: each[0][each[1] :])
        n_rows = (everything := blocks.map(itemgetter(0))).reduce(len)
        tuning = sample(held, settings.max_tuning_rows or n_rows, settings.seed("tuning"))
        n_levels = tuple(len(category.levels) for category in encoder.many_levelled)
        return encode.encoder, Training(shards, tuning, everything, n_rows, self.mean_weight, self.horizon, n_levels)

    def _rows(self, share: float, cap: int | None) -> int:
        """A window in time is never cut short, but sampled."""
        rows = int(np.ceil(share * self.census.rows))
        return rows if cap is None or self.roles.order_by else min(rows, cap)

    def _tuning_rows(self, tune: bool) -> int:
        return self._rows(_TUNING_SHARE, self.settings.max_tuning_rows) if tune and self.census.rows >= 100 else 0

    @property
    def horizon(self) -> Horizon | None:
        """Unless it is given, the time that the latest tenth of the rows spans."""
        if not self.roles.order_by:
            return None
        tenth = self.census.key_at(self.census.rows // 10) - self.census.key_at(0)
        return Horizon(float(self.settings.span or tenth), self.settings.seed("horizon"))


def _check_horizon(source: Source, settings: Settings) -> None:
    if isinstance(settings.horizon, datetime.timedelta | np.timedelta64) and len(settings.time_columns) == 1:
        _, first_block = next(iter(source.read(settings.time_columns, IN_MEMORY)))
        if not pa.types.is_temporal(kind := first_block.schema.types[0]):
            raise ValueError(
                f"horizon is a timedelta, but order_by={settings.order_by!r} has type {kind}. "
                "Give the horizon as a number in that column's units."
            )


def _unsplit(settings: Settings) -> Split:
    return Split(settings.seed("split"), bool(settings.time_columns))
