"""Telling typos in the target from real rows with extreme targets.

One absurd target would set the scale, and spoil every prediction near its row. So fences are drawn
far beyond the tails. A typo strikes any row alike, whereas real extremes have a cause. If a small
tree can tell from the features which held-out rows lie beyond a fence, that fence moves out.
"""

from dataclasses import replace

import numpy as np
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from scalerfm._encoding.encoder import Encoder
from scalerfm._encoding.target import Target
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array, warn
from scalerfm_solvers._shards import Rows, Shards, gather, uniform

# All arbitrary.
_SAMPLE_ROWS = 100_000  # that draw the fences
_LEAST_VALUES = 30  # fewer distinct targets have no tail to speak of
_LEAST_REACH = 8  # a fence is this many times as far out as what it encloses
_TREE_ROWS = 20_000  # on each side of the fences
_TREE_LEVELS = 50  # of each many-level category
_LEAST_EXPLAINED = 3  # rows, which must also be a tenth of those beyond the fence


def draw_fences(target: Target, targets: Shards[Batch], n_rows: int, seed: int) -> Target:
    def sampled(batch: Batch) -> Array:
        return np.asarray(batch.y[uniform(batch.position, seed) * n_rows < _SAMPLE_ROWS])

    y = np.concatenate(list(targets.map(sampled)))
    return replace(target, fences=_fences(target.transformed(y)))


def admit_real_rows(
    target: Target, encoder: Encoder, batches: Shards[Batch], targets: Shards[Batch], seed: int
) -> Target:
    """Move the fences past the rows that the features explain, and warn of those still beyond.

    ``targets`` has the rows of ``batches``, but need not have their features.
    """
    if target.fences is None:
        return target
    n_absurd, n_rows = _count(target, targets)
    if n_absurd:
        target = replace(
            target, fences=_moved_fences(target, encoder, batches, n_absurd, n_rows, seed)
        )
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


def _moved_fences(
    target: Target, encoder: Encoder, batches: Shards[Batch], n_absurd: int, n_rows: int, seed: int
) -> tuple[float, float]:
    def sampled(batch: Batch) -> Rows:
        """Each row's weight is the number that it stands for."""
        among = np.where(target.absurd(batch.y), n_absurd, n_rows - n_absurd)
        stands_for = np.maximum(among / _TREE_ROWS, 1)
        batch = replace(batch, y=target.transformed(batch.y), weight=stands_for)
        return encoder.encode(batch.where(uniform(batch.position, seed) * stands_for < 1))

    rows = gather(batches.map(sampled))
    y = rows.y.numpy()
    assert target.fences is not None
    middle = sum(target.fences) / 2

    def moved(fence: float, beyond: Array) -> float:
        real = _explained(rows, beyond)
        if real.sum() < max(_LEAST_EXPLAINED, beyond.sum() / 10):
            return fence
        # Not past the furthest, since real rows have typos too.
        typical = np.quantile(np.abs(y[real] - middle), 0.9, method="lower")
        return middle + float(np.copysign(_LEAST_REACH * typical, fence - middle))

    low, high = target.fences
    return moved(low, y < low), moved(high, y > high)


def _explained(rows: Rows, beyond: Array) -> Array:
    """Which of the rows beyond a fence are no typos."""
    weight = rows.weight.numpy()
    share = np.average(beyond, weights=weight)
    if beyond.sum() >= _LEAST_VALUES and share >= 0.1:  # as when an update brings a new regime
        return beyond
    rarer = min(beyond.sum(), (~beyond).sum())
    if rarer < _LEAST_EXPLAINED or share > 0.5:
        return np.zeros_like(beyond)

    tree = DecisionTreeClassifier(max_leaf_nodes=16, min_samples_leaf=2, random_state=0)
    folds = StratifiedKFold(min(rarer, 5), shuffle=True, random_state=0)
    features = np.column_stack([rows.x.numpy(), *_suspect_levels(rows, beyond)])
    chance = cross_val_predict(
        tree, features, beyond, cv=folds, method="predict_proba", params={"sample_weight": weight}
    )
    return np.asarray(beyond & (chance[:, 1] >= np.clip(10 * share, 0.25, 0.9)))


def _suspect_levels(rows: Rows, beyond: Array) -> list[Array]:
    """An indicator for each of the levels that are commonest beyond the fence."""
    indicators = []
    for codes in rows.levels.numpy().T:
        counts = np.bincount(codes[beyond])
        commonest = np.argsort(-counts, kind="stable")[:_TREE_LEVELS]
        indicators += [codes == level for level in commonest if counts[level] >= _LEAST_EXPLAINED]
    return indicators
