"""Targets such as -999, which stand for "not measured".

A placeholder may be too common to look absurd. It is known by being one exact value, far from all
the others, that the features do not explain. Its rows are then treated as having no target.
"""

from dataclasses import replace
from functools import partial
from typing import TypeVar, cast

import numpy as np

from scalerfm._encoding.causes import chance_of_extreme, sampled_by_kind, sampled_targets
from scalerfm._encoding.encoder import Encoder
from scalerfm._encoding.sketch import Sketch
from scalerfm._encoding.table import TrainingTable
from scalerfm._encoding.target import Target
from scalerfm._encoding.targets import AnyTarget, SeveralTargets
from scalerfm._runtime import Context
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array, warn
from scalerfm_solvers._shards import Shards

_SAMPLE_ROWS = 100_000  # a value that these miss is rare enough for the fences
_LEAST_ROWS = 5  # and so is one with fewer rows than this
_MOST_VALUES = 4  # more than these are a tail, or a kind of row
# How far from the middle a placeholder lies, in spans of the middle 80% of the distinct targets.
_REACH = 3.0  # which for a normal target is 8 standard deviations
_REACH_OF_FEW = 8.0  # under `_FEW_VALUES`, where the span says little: counts of 0, 1, 2 and 7
_FEW_VALUES = 30
_GAP = 2.0  # to the nearest target, over that one's own distance from the middle: a cap has less
_MOST_ZEROS = 0.2  # of the rows. Zero is a real amount too, and where it is common it is a mass
_LIFT = 2.0  # of a zero's chance over the share of zeros, that shows a cause,
_LEAST_CHANCE = 0.02  # with this much more, which a few rows can have by luck
# Standardised targets that stand for a fit's. Their middle 80% is that of a normal.
_TYPICAL_SCORES = np.linspace(-1.6, 1.6, _FEW_VALUES)

T = TypeVar("T", bound=AnyTarget)


def without_placeholders(
    table: TrainingTable, encoder: Encoder, sketch: Sketch, context: Context
) -> TrainingTable | None:
    """The rows that have a real target, or None if all do."""
    if not table.options.tame_outliers:
        return None
    seed = context.seed("scales")
    target = with_placeholders(table.target, encoder, table.batches, table.targets, seed, False)
    if target == table.target:
        return None
    batches, targets = (
        each.map(target.blanked).map(Batch.usable) for each in (table.batches, table.targets)
    )
    target = _with_common_placeholders(target, table.targets, table.options.detail.least_rows)
    return replace(table, target=target).with_rows(batches, targets, context)


def _with_common_placeholders(
    target: AnyTarget, targets: Shards[Batch], least_rows: int
) -> AnyTarget:
    """It remembers only those that so many rows have."""
    if least_rows == 1:
        return target
    if isinstance(target, SeveralTargets):
        outputs = (
            _with_common_placeholders(
                own, targets.map(partial(Batch.having, place=place)), least_rows
            )
            for place, own in enumerate(target.outputs)
        )
        return replace(target, outputs=cast(tuple[Target, ...], tuple(outputs)))
    assert isinstance(target, Target)
    values = np.array(target.placeholders)
    counts = targets.reduce(lambda batch: (batch.y[:, None] == values).sum(0))
    return replace(target, placeholders=tuple(values[counts >= least_rows].tolist()))


def with_placeholders(
    target: T,
    encoder: Encoder,
    batches: Shards[Batch],
    targets: Shards[Batch],
    seed: int,
    is_fitted: bool = True,
) -> T:
    """With any new placeholders among these rows, and a warning for each that they have, new or not.

    Args:
        target: Which may know of some already.
        encoder: For the features that may explain a value.
        batches: The usable rows.
        targets: The same rows, which need not have their features.
        seed: Of the samples.
        is_fitted: Whether the target has its scale, from earlier rows that these are compared with.
    """
    if isinstance(target, Target):
        return cast(T, _of_one_output(target, encoder, batches, targets, seed, is_fitted))
    if not isinstance(target, SeveralTargets):
        return target
    outputs = []
    for place, output in enumerate(target.outputs):
        having = partial(Batch.having, place=place)
        outputs.append(
            _of_one_output(
                output, encoder, batches.map(having), targets.map(having), seed, is_fitted
            )
        )
    return cast(T, replace(target, outputs=tuple(outputs)))


def _of_one_output(
    target: Target,
    encoder: Encoder,
    batches: Shards[Batch],
    targets: Shards[Batch],
    seed: int,
    is_fitted: bool,
) -> Target:
    n_rows = targets.reduce(len)
    y = sampled_targets(targets, _SAMPLE_ROWS / max(n_rows, 1), seed)
    y = y[~np.isin(y, target.placeholders)]
    suspects = _far_values(y, target.restore(_TYPICAL_SCORES) if is_fitted else np.empty(0))
    suspects = [value for value in suspects if not _is_an_amount(value, y, target)]
    values = np.array([*target.placeholders, *suspects])
    if not len(values):
        return target

    counts = targets.reduce(lambda batch: (batch.y[:, None] == values).sum(0))
    placeholders = []
    for value, count in zip(values.tolist(), counts.tolist(), strict=True):
        if value in suspects and _is_explained(value, count, encoder, batches, n_rows, seed):
            continue
        placeholders.append(value)
        if count:
            warn(
                f"{count:,} of {n_rows:,} rows have the target {value:.15g}, far from all the others, "
                "and their features do not explain it. It was taken for a placeholder, and those rows "
                "are left out. Set tame_outliers=False to learn from them."
            )
    return replace(target, placeholders=tuple(placeholders))


def _far_values(y: Array, earlier: Array) -> list[float]:
    """Those that repeat, and have no other target near them. Each distinct value counts once."""
    values, counts = np.unique(np.r_[y, np.unique(earlier)], return_counts=True)
    if len(values) < 3:
        return []
    trimmed = min(max(len(values) // 10, _MOST_VALUES // 2), (len(values) - 1) // 2)
    middle = values[len(values) // 2]
    span = max(values[-1 - trimmed] - values[trimmed], np.diff(values).min())
    reach = _REACH if len(values) >= _FEW_VALUES else _REACH_OF_FEW
    far = (counts >= _LEAST_ROWS) & (np.abs(values - middle) > reach * span)
    if far.sum() > _MOST_VALUES:
        return []
    others = values[~far]
    nearest = others[np.abs(values[far, None] - others).argmin(1)]
    alone = np.abs(values[far] - nearest) > _GAP * np.abs(nearest - middle)
    return list(values[far][alone].tolist())


def _is_an_amount(value: float, y: Array, target: Target) -> bool:
    """A bound is one. So is zero where it is common, or where "log1p" says to expect it."""
    if value in target.bounds or value in target.masses:
        return True
    return value == 0 and (target.transform == "log1p" or bool(np.mean(y == 0) > _MOST_ZEROS))


def _is_explained(
    value: float, count: int, encoder: Encoder, batches: Shards[Batch], n_rows: int, seed: int
) -> bool:
    """Whether most of the value's rows can be told from the others, halfway to certainty.

    That much is asked because some sources lack more targets than others. But zero is a real amount
    too, so it is kept if the features say anything of it.
    """
    rows = sampled_by_kind(encoder, batches, lambda y: y == value, count, n_rows, seed)
    has_value = rows.y.numpy() == value
    chances = chance_of_extreme(rows, has_value)[has_value]
    share = count / n_rows
    if value == 0:
        return bool(chances.mean() > _LIFT * share + _LEAST_CHANCE)
    return bool(np.median(chances) > (1 + share) / 2)
