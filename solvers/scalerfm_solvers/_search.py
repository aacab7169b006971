"""The compiled loops of the neighbour index: one step of a beam search, and assignment to centroids."""

from typing import NamedTuple

import numpy as np

from scalerfm_solvers._simd import (
    BYTES,
    Array,
    any_at_most,
    compiled,
    inlined,
    load,
    squared_distances,
    store,
    where_positive,
    zeros,
)

_LANES = BYTES // 4


class Layer(NamedTuple):
    """The nodes at one depth: cells, leaves or rows. The children of a node are consecutive."""

    tiles: Array  # float32 coordinates, laid out by `to_tiles`
    starts: Array  # parent p has the nodes from starts[p] to starts[p + 1]
    earliest: Array  # the earliest time of a row under each node
    groups: Array  # of the rows, or empty


@inlined
def _scan(layer: Layer, parent: int, query: Array, cutoff: float, own: int, best: Array, found: Array) -> None:
    """Insert the parent's eligible children into the sorted lists of squared distances and of nodes."""
    tiles, start, end = layer.tiles, layer.starts[parent], layer.starts[parent + 1]
    d, last, groups = tiles.shape[1], len(found) - 1, layer.groups
    spilled = best[last + 1 :]
    for t in range(start // _LANES, (end + _LANES - 1) // _LANES):
        squared = zeros(tiles)
        for c in range(d):
            difference = load(tiles, (t, c, 0)) - query[c]
            squared += difference * difference
            # The widest directions come first, so most tiles are ruled out before they are read whole.
            if c % 8 == 7 and not any_at_most(squared, best[last]):
                break
        if not any_at_most(squared, best[last]):
            continue
        store(spilled, (0,), squared)
        for node in range(max(start, t * _LANES), min(end, (t + 1) * _LANES)):
            distance = spilled[node - t * _LANES]
            if distance >= best[last] or layer.earliest[node] >= cutoff or (len(groups) and groups[node] == own):
                continue
            slot = last
            while slot > 0 and best[slot - 1] > distance:
                best[slot], found[slot] = best[slot - 1], found[slot - 1]
                slot -= 1
            best[slot], found[slot] = distance, node


@compiled
def children(layer: Layer, parents: Array, queries: Array, cutoff: Array, own: Array, out: Array) -> None:
    """Write the nearest eligible children of each query's parents, nearest first, and then -1 if too few.

    A child is eligible if it has a row before the query's cutoff and, where the layer has groups, is not in its own.
    """
    best = np.empty(out.shape[1] + _LANES, np.float32)
    for q in range(len(queries)):
        best[:], out[q] = np.inf, -1
        for parent in parents[q]:
            if parent >= 0:
                _scan(layer, parent, queries[q], cutoff[q], own[q], best, out[q])


@compiled
def nearest(tiles: Array, centroids: Array, out: Array) -> None:
    """For each tiled point, the nearest centroid. Each lane takes a point, so nothing branches."""
    last = len(centroids) - 1
    for t in range(len(tiles)):
        best, label = zeros(tiles) + np.inf, zeros(tiles)
        for j in range(0, len(centroids), 4):
            squared = squared_distances(centroids, j, tiles, t)
            for step in range(4):
                nearer = best - squared[step]
                best, label = (
                    where_positive(nearer, squared[step], best),
                    where_positive(nearer, min(j + step, last), label),
                )
        store(out, (t, 0), label)
