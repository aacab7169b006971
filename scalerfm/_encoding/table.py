"""A fit's table: opened, checked and counted, and ready to be split and encoded."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import pyarrow as pa

from scalerfm._encoding.counts import CountTarget
from scalerfm._encoding.encoder import Encoder
from scalerfm._encoding.features import choose_features, expecting_features
from scalerfm._encoding.known_noise import KnownNoise
from scalerfm._encoding.options import EncodingOptions
from scalerfm._encoding.placeholders import placeholder_limits
from scalerfm._encoding.splits import Split, SplitOptions, Splitter
from scalerfm._encoding.target import Target
from scalerfm._encoding.targets import AnyTarget, ClassTarget, SeveralTargets
from scalerfm._runtime import Context, Workspace
from scalerfm._tables import (
    Batch,
    Column,
    Outputs,
    Roles,
    Source,
    as_outputs,
    attach_lazy_values,
    check_finite,
    count_classes,
    is_instant,
    open_source,
    read_batches,
    target_label,
)
from scalerfm_solvers._machine import warn
from scalerfm_solvers._shards import BLOCK_ROWS, IN_MEMORY, Runner, Shards


@dataclass(frozen=True)
class TrainingTable:
    options: EncodingOptions
    source: Source
    roles: Roles
    features: list[str]
    categorical: list[str]
    batches: Shards[Batch]  # only the usable rows
    targets: Shards[Batch]  # the same rows without their features, which is quicker to read
    splitter: Splitter
    target: AnyTarget  # not yet fitted
    grouped: bool  # whether the rows' groups are more than their positions

    @classmethod
    def open(
        cls,
        data: Any,
        given: dict[str, Any],
        options: EncodingOptions,
        split_options: SplitOptions,
        context: Context,
        workspace: Workspace,
    ) -> Self:
        """Check all that can be checked without reading the features.

        ``given`` has `fit`'s arguments y, sample_weight, groups, noise_variance and exposure, by name.
        """
        classifies = split_options.spares_classes
        if not classifies:
            given = given | {"y": as_outputs(given["y"])}
        _check_roles(given, options, split_options)
        data, given = attach_lazy_values(data, **given)
        # Values that are given apart must find every record in its place.
        ys = given["y"].columns if isinstance(given["y"], Outputs) else [given["y"]]
        source = open_source(data, workspace, skip_empty_rows=isinstance(ys[0], str))
        roles = Roles.resolve(source, split_options.order_by, **given)
        features, categorical = choose_features(
            source, roles, options.features, options.categorical_features
        )
        if classifies:
            classes = count_classes(source, roles.y, context.runner)
            common = classes.common(options.detail.least_rows)
            roles = replace(roles, classes=common, skips_other_classes=common != classes)
        source = expecting_features(source, roles, features, categorical)
        _check_horizon(source, split_options)

        target = _unfitted_target(roles, options)
        targets = read_batches(source, [], roles, context.runner)
        splitter = Splitter.of(targets.map(target.check), source.n_rows, split_options, context)
        if (undated := _undated(source, splitter)) is not None:
            roles = replace(roles, undated=undated)
            targets = read_batches(source, [], roles, context.runner)
            splitter = Splitter.of(targets.map(Batch.usable), source.n_rows, split_options, context)
        targets = targets.map(Batch.usable)
        if not classifies:
            _notice_categorical_target(source, roles.y, categorical)

        batches = read_batches(source, features, roles, context.runner).map(Batch.usable)
        if source.n_rows <= BLOCK_ROWS:
            batches = batches.cache()
        grouped = roles.groups is not None
        return cls(
            options,
            source,
            roles,
            features,
            categorical,
            batches,
            targets,
            splitter,
            target,
            grouped,
        )

    @property
    def n_rows(self) -> int:
        """The usable ones."""
        return self.splitter.census.rows

    @property
    def mean_weight(self) -> float:
        return self.splitter.census.weight / self.n_rows

    @property
    def spellings(self) -> dict[str, str]:
        """How the features, the target and the weights spell their numbers and dates."""
        return self.source.spellings([*self.features, *self.roles.numeric_names])

    def on(self, runner: Runner) -> Self:
        return replace(self, batches=replace(self.batches, runner=runner))

    def with_rows(self, batches: Shards[Batch], targets: Shards[Batch], context: Context) -> Self:
        """With other rows or groups, which are counted and split afresh."""
        splitter = Splitter.of(targets, targets.reduce(len), self.splitter.options, context)
        return replace(self, batches=batches, targets=targets, splitter=splitter)

    def having(self, place: int) -> Self:
        """For one of the outputs. The splits stay those of the whole table."""
        if not isinstance(self.roles.y, Outputs):
            return self
        assert isinstance(self.target, SeveralTargets)
        having = partial(Batch.having, place=place)
        return replace(
            self,
            roles=replace(self.roles, y=self.roles.y.columns[place]),
            batches=self.batches.map(having),
            targets=self.targets.map(having),
            target=self.target.outputs[place],
        )

    def fit_encoder(self, split: Split, context: Context) -> Encoder:
        features = self.features

        def checked(batch: Batch) -> Batch:
            for name in features:  # now, and not when the calibration rows are first needed
                check_finite(batch.columns[name], f"column {name!r}")
            return split.without_calibration_rows(batch)

        named = (
            self.categorical if self.options.features is None else [*self.categorical, *features]
        )
        with context.progress.over("Reading", self.batches) as batches:
            encoder = Encoder.fit(
                batches.map(checked),
                self.n_rows,
                features,
                declared=self.categorical,
                kept=named,
                tame=self.options.tame_outliers,
                seed=context.seed("scales"),
                detail=self.options.detail,
                order_by=self.roles.order_by,
            )
        known_noise = None
        if (stated := self.roles.noise_variance) is not None:
            targets = self.targets.map(split.without_calibration_rows)
            known_noise = KnownNoise.first(
                stated, targets, self.n_rows, context.seed("scales"), self.options.detail.least_rows
            )
        return replace(encoder, responses=self.target.response_names, known_noise=known_noise)


def _unfitted_target(roles: Roles, options: EncodingOptions) -> AnyTarget:
    if roles.classes is not None:
        return ClassTarget(roles.classes)
    if options.likelihood != "gaussian":
        return CountTarget(options.likelihood, target_label(roles.y))
    target = Target(options.target_transform, options.target_bounds)
    if isinstance(roles.y, Outputs):
        return SeveralTargets(roles.y.names, (target,) * len(roles.y.names))
    return target


def _check_roles(given: dict[str, Any], encoding: EncodingOptions, options: SplitOptions) -> None:
    if encoding.likelihood != "gaussian":
        _check_counts(given, encoding.likelihood)
    elif given.get("exposure") is not None:
        raise ValueError(
            "exposure is for counts and amounts: give likelihood='poisson' or 'tweedie' too."
        )
    if given.get("noise_variance") is not None:
        conflicts = {
            "sample_weight, which says how noisy a row is too": given["sample_weight"] is not None,
            "target_transform. Transform the target and its variances yourself": encoding.target_transform,
            "several outputs, which share one noise pattern. Fit each apart": isinstance(
                given["y"], Outputs
            ),
        }
        for conflict in filter(conflicts.get, conflicts):
            raise ValueError(f"noise_variance cannot be used with {conflict}.")
    if given["y"] is None:
        raise ValueError(
            "fit requires y to be passed, but the target y is None. Give a column name or values."
        )
    if given.get("groups") is not None and options.order_by:
        raise ValueError(
            "groups and order_by ask for different splits, by entity and by time. Give one of them."
        )


def _check_counts(given: dict[str, Any], likelihood: str) -> None:
    conflicts = {
        "noise_variance: the noise follows from the mean": given.get("noise_variance") is not None,
        "several outputs. Fit each apart": isinstance(given["y"], Outputs),
    }
    for conflict in filter(conflicts.get, conflicts):
        raise ValueError(f"likelihood={likelihood!r} cannot be used with {conflict}.")


def _notice_categorical_target(
    source: Source, y: str | Column | Outputs | None, declared: list[str]
) -> None:
    if isinstance(y, Outputs):
        for column in y.columns:
            _notice_categorical_target(source, column, declared)
        return
    if isinstance(y, str):
        categorical = y in source.table.categorical or y in declared
    else:
        categorical = y is not None and pa.types.is_dictionary(y.type)
    if not categorical:
        return
    warn(
        f"The target{f' {y!r}' if isinstance(y, str) else ''} is categorical, but a regression takes "
        "its levels as numbers, with their order and their spacing. If that is meant, convert it to numbers."
    )


def _check_horizon(source: Source, options: SplitOptions) -> None:
    if not options.horizon_is_duration or len(options.order_by) != 1:
        return
    kind = _type_as_read(source, options.order_by[0])
    if not pa.types.is_temporal(kind):
        raise ValueError(
            f"horizon is a timedelta, but order_by={options.order_by[0]!r} has type {kind}. "
            "Give the horizon as a number in that column's units."
        )


def _undated(source: Source, splitter: Splitter) -> tuple[float, float] | None:
    """If some times are like 9999-12-31: where those start, and the earliest time, to replace them.

    Left as the latest rows, they would be held out in place of the real future.
    """
    order_by = splitter.options.order_by
    if not order_by:
        return None
    times = -splitter.census.keys[::-1]
    counts = splitter.census.counts[::-1]
    _, late = placeholder_limits(times, counts)
    if late is None or not is_instant(_type_as_read(source, order_by[0])):
        return None
    warn(
        f"order_by column {order_by[0]!r} has {int(counts[times >= late].sum()):,} dates far beyond "
        "all the others. They were taken for placeholders: their rows train, and are never held out."
    )
    return late, float(times[0])


def _type_as_read(source: Source, name: str) -> pa.DataType:
    _, first_block = next(iter(source.read([name], IN_MEMORY)))
    kind = first_block.schema.types[0]
    return kind.value_type if pa.types.is_dictionary(kind) else kind
