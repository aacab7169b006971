"""The compiled loops of the neighbour index: a beam search down a tree of centroids."""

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


@inlined
def _scan(
    layer: Layer, parent: int, query: Array, cutoff: float, groups: Array, own: int, best: Array, found: Array
) -> None:
    """Insert the parent's eligible children into the sorted lists of squared distances and of nodes."""
    tiles, start, end = layer.tiles, layer.starts[parent], layer.starts[parent + 1]
    d, last = tiles.shape[1], len(found) - 1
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
def _children(layer: Layer, parents: Array, count: int, query: Array, cutoff: float, groups: Array, own: int) -> Array:
    """The nearest ``count`` eligible children of the parents, nearest first, then -1 if too few."""
    best, found = np.full(count + _LANES, np.inf, np.float32), np.full(count, -1, np.int64)
    for parent in parents:
        if parent >= 0:
            _scan(layer, parent, query, cutoff, groups, own, best, found)
    return found


@compiled
def search(
    layers: tuple[Layer, Layer, Layer],
    beam: tuple[int, int],
    groups: Array,
    queries: Array,
    cutoff: Array,
    own: Array,
    out: Array,
) -> None:
    """Write each query's nearest rows, among those before its cutoff and (if given) outside its group."""
    cells, leaves, rows = layers
    root, anyone = np.zeros(1, np.int64), groups[:0]
    for q in range(len(queries)):
        cell_beam, leaf_beam = beam
        while True:
            near_cells = _children(cells, root, cell_beam, queries[q], cutoff[q], anyone, own[q])
            near_leaves = _children(leaves, near_cells, leaf_beam, queries[q], cutoff[q], anyone, own[q])
            near_rows = _children(rows, near_leaves, out.shape[1], queries[q], cutoff[q], groups, own[q])
            if near_rows[-1] >= 0 or (near_cells[-1] < 0 and near_leaves[-1] < 0):
                break
            cell_beam, leaf_beam = 2 * cell_beam, 2 * leaf_beam
        for j in range(out.shape[1]):
            out[q, j] = near_rows[j]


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


@compiled
def untile(tiles: Array, index: Array, out: Array) -> None:
    for i in range(len(index)):
        tile, lane = divmod(index[i], _LANES)
        for c in range(tiles.shape[1]):
            out[i, c] = tiles[tile, c, lane]
