"""Telling typos in the target from real rows with extreme targets.

One absurd target would set the scale, and spoil every prediction near its row. So fences are drawn
far beyond the tails. If the features tell which rows lie beyond a fence, that fence moves out.
"""

from dataclasses import replace

import numpy as np
import torch

from scalerfm._encoding.causes import (
    LEAST_EXPLAINED,
    chance_of_extreme,
    has_shoulders,
    may_be_noiseless,
    sampled_by_kind,
    sampled_targets,
)
from scalerfm._encoding.encoder import Encoder
from scalerfm._encoding.target import Target
from scalerfm._encoding.target_placeholders import with_placeholders
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array, warn
from scalerfm_solvers._shards import Rows, Shards, gather

# All arbitrary.
_SAMPLE_ROWS = 100_000  # that draw the fences
_LEAST_VALUES = 30  # fewer distinct targets have no tail to speak of
_LEAST_REACH = 8  # a fence is this many times as far out as what it encloses
_SHORT_ROWS = 400  # up to here, a function's peak may have been hit only once,
_PEAK_REACH = 30  # and is looked for this many times as far out as the fences


def with_fences(
    target: Target,
    encoder: Encoder,
    batches: Shards[Batch],
    targets: Shards[Batch],
    n_rows: int,
    seed: int,
) -> Target:
    """For the rows of a fit. ``targets`` has those of ``batches``, but need not have their features."""
    y = sampled_targets(targets, _SAMPLE_ROWS / max(n_rows, 1), seed)
    target = replace(target, fences=_fences(target.transformed(y)))
    if target.fences is not None and n_rows <= _SHORT_ROWS:
        target = _past_peaks(target, gather(batches.map(encoder.encode)))
    return _past_real_rows(target, encoder, batches, targets, seed)


def admit_real_rows(
    target: Target, encoder: Encoder, batches: Shards[Batch], targets: Shards[Batch], seed: int
) -> Target:
    """For later rows: with their placeholders known, and the fences moved past their real extremes."""
    target = with_placeholders(target, encoder, batches, targets, seed)
    batches, targets = (each.map(target.blanked).map(Batch.usable) for each in (batches, targets))
    return _past_real_rows(target, encoder, batches, targets, seed)


def _past_peaks(target: Target, rows: Rows) -> Target:
    """One row cannot show a cause to a tree. The others can show that it may be a function's peak."""
    assert target.fences is not None
    low, high = target.fences
    y = target.transformed(rows.y.numpy())
    rows = replace(rows, y=torch.from_numpy(y))
    within = torch.from_numpy((low <= y) & (y <= high))
    is_peak = (y.min() < low and has_shoulders(rows.x, -rows.y)) or (
        y.max() > high and has_shoulders(rows.x, rows.y)
    )
    if not (is_peak or may_be_noiseless(rows.x[within], rows.y[within])):
        return target
    middle = (low + high) / 2
    reach = _PEAK_REACH * (high - middle)
    return replace(target, fences=(middle - reach, middle + reach))


def _past_real_rows(
    target: Target, encoder: Encoder, batches: Shards[Batch], targets: Shards[Batch], seed: int
) -> Target:
    """Move the fences past the rows that the features explain, and warn of those still beyond."""
    if target.fences is None:
        return target
    n_absurd, n_rows = _count(target, targets)
    if n_absurd:
        rows = sampled_by_kind(encoder, batches, target.absurd, n_absurd, n_rows, seed)
        target = replace(target, fences=_moved_fences(target, rows))
        n_absurd, _ = _count(target, targets)
    if n_absurd:
        low, high = target.plausible_range
        warn(
            f"{n_absurd:,} of {n_rows:,} rows have a target outside {low:.4g} to {high:.4g}, far "
            "beyond the tail of the others, and their features do not explain it. They are not "
            "learned from, but still count in calibration. Set tame_outliers=False to learn from them."
        )
    return target


def _count(target: Target, targets: Shards[Batch]) -> tuple[int, int]:
    absurd, rows = targets.reduce(
        lambda batch: np.array([target.absurd(batch.y).sum(), len(batch)])
    )
    return int(absurd), int(rows)


def _fences(y: Array) -> tuple[float, float] | None:
    """Each tail's growth from its last tenth to its last hundredth, kept up for two decades more.

    So a heavy tail moves its own fence out. A mass on one value counts once, or it would hide the
    rest.
    """
    values, counts = np.unique(y, return_counts=True)
    if len(values) < _LEAST_VALUES:
        return None
    commonest = float(values[counts.argmax()]) if counts.max() > len(y) / 20 else None
    y = np.repeat(values, np.where(values == commonest, 1, counts))

    median = float(np.median(y))
    outer = max(len(y) // 100, 5)
    inner = min(10 * outer, len(y) // 4)
    far = np.abs(y[[outer, -1 - outer]] - median)
    near = np.abs(y[[inner, -1 - inner]] - median)
    if not near.all():
        return None
    below, above = np.maximum(far * (far / near) ** 2, _LEAST_REACH * far.max()).tolist()
    if commonest is None:
        return median - below, median + above
    return min(median - below, commonest), max(median + above, commonest)


def _moved_fences(target: Target, rows: Rows) -> tuple[float, float]:
    y = target.transformed(rows.y.numpy())
    assert target.fences is not None
    middle = sum(target.fences) / 2

    def moved(fence: float, beyond: Array) -> float:
        real = _explained(rows, beyond)
        if real.sum() < max(LEAST_EXPLAINED, beyond.sum() / 10):
            return fence
        # Not past the furthest, since real rows have typos too.
        typical = np.quantile(np.abs(y[real] - middle), 0.9, method="lower")
        return middle + float(np.copysign(_LEAST_REACH * typical, fence - middle))

    low, high = target.fences
    return moved(low, y < low), moved(high, y > high)


def _explained(rows: Rows, beyond: Array) -> Array:
    """Which of the rows beyond a fence are no typos."""
    share = np.average(beyond, weights=rows.weight.numpy())
    if beyond.sum() >= _LEAST_VALUES and share >= 0.1:  # as when an update brings a new regime
        return beyond
    if share > 0.5:
        return np.zeros_like(beyond)
    return np.asarray(beyond & (chance_of_extreme(rows, beyond) >= np.clip(10 * share, 0.25, 0.9)))
