"""A forest on the host: each split is put to 64 rows at once, a byte to a row.

A row's features are first replaced by their bins among the forest's own thresholds. In each tree,
every row starts in slot 0, and the splits are swept with each parent before its children:

    slot ← the split's own, if slot is its parent's and bin > its bound

A left child keeps its parent's slot, so the slots that remain are the leaves. That is 64 rows in a
few instructions for each split, where a descent needs several loads for each row at each depth.
"""

from typing import NamedTuple, Self

import numpy as np

from scalerfm_solvers._machine import (
    BYTES,
    Array,
    compiled,
    inlined,
    load,
    store,
    where_equal,
    where_greater,
    zeros,
)

_MOST_BOUNDS = (
    127  # of a column, so that a bin is a signed byte. A feature may take several columns
)
_MOST_SPLITS = 255  # of a tree, so that a slot is a byte


class Sweep(NamedTuple):
    features: Array  # (columns,) that each column bins
    bounds: Array  # (columns, 128) its thresholds in order, and then infinity
    first_steps: Array  # (columns,) of a binary search among those
    starts: Array  # tree t has the splits from starts[t] to starts[t + 1]
    columns: Array  # (splits,) that each split reads
    splits: Array  # (splits, 3) bytes: the bound's place, the slot that is split, and the new one
    values: Array  # of slot s of tree t, at starts[t] + t + s

    @classmethod
    def of(
        cls, features: Array, thresholds: Array, children: Array, values: Array, roots: Array
    ) -> Self:
        """From the arrays of a `Forest`."""
        walk = _Walk.of(children.astype(np.int64), roots.astype(np.int64))
        own_features, bounds, columns, places = _binned(
            features[walk.nodes], thresholds[walk.nodes]
        )
        first_steps = 2 ** np.log2(np.isfinite(bounds).sum(1).clip(min=1)).astype(np.int64)
        splits = np.stack([places, walk.old_slots, walk.new_slots], 1).astype(np.uint8)
        return cls(
            own_features,
            bounds,
            first_steps,
            walk.starts,
            columns.astype(np.uint32),
            splits.view(np.int8),
            values[walk.leaves],
        )

    def __call__(self, x: Array) -> Array:
        """(n, d) float32 -> (n,)."""
        return _sweep(x, *self)


class _Walk(NamedTuple):
    """The splits that a row can reach, by tree and then by depth."""

    nodes: Array
    old_slots: Array
    new_slots: Array
    starts: Array
    leaves: Array  # the node in each slot of each tree

    @classmethod
    def of(cls, children: Array, roots: Array) -> Self:
        """All the trees go down a depth at a time. A node whose children are one is passed through."""
        nodes, trees, slots = roots, np.arange(len(roots)), np.zeros(len(roots), np.int64)
        counts = np.zeros(len(roots), np.int64)  # of each tree's splits so far
        splits, leaves = [], []
        while len(nodes):
            left, right = children[nodes].T
            is_leaf, is_split = left == nodes, left != right
            leaves.append(np.stack([trees, slots, nodes])[:, is_leaf])
            own = trees[is_split]
            new_slots = counts[own] + 1 + np.arange(len(own)) - own.searchsorted(own)
            counts += np.bincount(own, minlength=len(roots))
            splits.append(np.stack([own, new_slots, nodes[is_split], slots[is_split]]))

            trees = np.r_[trees[~is_leaf], own]
            by_tree = trees.argsort(kind="stable")
            trees = trees[by_tree]
            nodes = np.r_[left[~is_leaf], right[is_split]][by_tree]
            slots = np.r_[slots[~is_leaf], new_slots][by_tree]
        if counts.max() > _MOST_SPLITS:
            raise ValueError(f"A tree has {counts.max()} splits, and the limit is {_MOST_SPLITS}.")
        _, new_slots, nodes, old_slots = _by_tree_and_slot(splits)
        starts = np.r_[0, counts.cumsum()]
        return cls(nodes, old_slots, new_slots, starts, _by_tree_and_slot(leaves)[2])


def _by_tree_and_slot(by_depth: list[Array]) -> Array:
    table = np.hstack(by_depth)
    return np.asarray(table[:, np.lexsort(table[1::-1])])


def _binned(features: Array, thresholds: Array) -> tuple[Array, Array, Array, Array]:
    """The columns' features and bounds, and then each split's column and its bound's place there."""
    order = np.lexsort((thresholds, features))
    features, thresholds = features[order], thresholds[order]
    is_new = np.ones(len(order), bool)
    is_new[1:] = (features[1:] != features[:-1]) | (thresholds[1:] != thresholds[:-1])
    features, thresholds = features[is_new], thresholds[is_new]

    places = (np.arange(len(features)) - features.searchsorted(features)) % _MOST_BOUNDS
    columns = (places == 0).cumsum() - 1
    bounds = np.full(((places == 0).sum(), _MOST_BOUNDS + 1), np.inf)
    bounds[columns, places] = thresholds
    of_splits = np.empty(len(order), np.int64)
    of_splits[order] = is_new.cumsum() - 1
    return features[places == 0], bounds, columns[of_splits], places[of_splits]


@compiled
def _sweep(
    x: Array,
    features: Array,
    bounds: Array,
    first_steps: Array,
    starts: Array,
    columns: Array,
    splits: Array,
    values: Array,
) -> Array:
    out = np.zeros(len(x))
    bins = np.zeros((len(features), BYTES), np.int8)
    reached = np.zeros(BYTES, np.int8)
    for first in range(0, len(x), BYTES):
        rows = x[first : first + BYTES]
        for column in range(len(features)):
            _bin(rows, features[column], bounds, column, first_steps[column], bins)
        for tree in range(len(starts) - 1):
            slots = zeros(bins)
            for split in range(np.uint64(starts[tree]), np.uint64(starts[tree + 1])):
                own = load(bins, (columns[split], 0))
                moved = where_greater(own, splits[split, 0], splits[split, 2], slots)
                slots = where_equal(slots, splits[split, 1], moved, slots)
            store(reached, (0,), slots)
            slot_zero = np.uint64(starts[tree] + tree)
            for i in range(len(rows)):
                out[np.uint64(first + i)] += values[slot_zero + np.uint8(reached[i])]
    return out


@inlined
def _bin(rows: Array, feature: int, bounds: Array, column: int, step: int, bins: Array) -> None:
    """Count the bounds below each row's feature, by binary searches in lockstep that do not branch."""
    for i in range(BYTES):
        bins[column, i] = 0
    while step:
        for i in range(len(rows)):
            probe = np.uint8(bins[column, i] + step - 1)
            bins[column, i] += step * (rows[i, feature] > bounds[column, probe])
        step //= 2
