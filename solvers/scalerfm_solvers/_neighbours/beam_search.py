"""The compiled loops of the neighbour index: one step of a beam search, and assignment to centroids."""

from typing import NamedTuple

import numpy as np

from scalerfm_solvers._kernels import squared_distances
from scalerfm_solvers._machine import (
    BYTES,
    Array,
    Vector,
    any_at_most,
    compiled,
    inlined,
    load,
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


@compiled
def children(layer: Layer, parents: Array, queries: Array, cutoff: Array, own: Array, out: Array) -> None:
    """Write the nearest eligible children of each query's parents, nearest first, and then -1 if too few.

    A child is eligible if it has a row before the query's cutoff and, where the layer has groups, is not in its own.
    Children within the k-th distance so far join a shortlist, which is ranked and cut back whenever it has doubled.
    That avoids the unpredictable branches of a heap. Ties go to the child that was met first.
    """
    k, tiles, groups = out.shape[1], layer.tiles, layer.groups
    room = 2 * k + 4 * _LANES
    distances, nodes, work = np.empty(room, np.float32), np.empty(room, np.int64), np.empty((2, room), np.float32)
    for q in range(len(queries)):
        bound, count, query, restricted = np.float32(np.inf), 0, queries[q], cutoff[q] < np.inf or len(groups) > 0
        for parent in parents[q]:
            if parent < 0:
                continue
            start, end = layer.starts[parent], layer.starts[parent + 1]
            for t in range(start // _LANES, (end + _LANES - 1) // _LANES):
                squared = _squared_distances_within(tiles, t, query, bound)
                if not any_at_most(squared, bound):
                    continue
                store(work, (0, 0), squared)
                for node in range(max(start, t * _LANES), min(end, (t + 1) * _LANES)):
                    distances[count] = distance = work[0, node - t * _LANES]
                    nodes[count], joins = node, distance < bound
                    if restricted and joins:
                        joins = layer.earliest[node] < cutoff[q] and not (len(groups) and groups[node] == own[q])
                    count += joins
                if count >= 2 * k:
                    count = _cut(distances, nodes, count, work, out[q])
                    bound = distances[k - 1]
        _cut(distances, nodes, count, work, out[q])


@inlined
def _squared_distances_within(tiles: Array, t: int, query: Array, bound: np.float32) -> Vector:
    """The widest directions come first, so most tiles pass the bound, and are left, before they are read whole."""
    s0 = s1 = s2 = s3 = zeros(tiles)
    for c in range(0, len(query) - 3, 4):
        d0, d1 = load(tiles, (t, c, 0)) - query[c], load(tiles, (t, c + 1, 0)) - query[c + 1]
        d2, d3 = load(tiles, (t, c + 2, 0)) - query[c + 2], load(tiles, (t, c + 3, 0)) - query[c + 3]
        s0, s1, s2, s3 = s0 + d0 * d0, s1 + d1 * d1, s2 + d2 * d2, s3 + d3 * d3
        if c % 16 == 8 and not any_at_most(s0 + s1 + (s2 + s3), bound):
            return s0 + s1 + (s2 + s3)
    for c in range(len(query) // 4 * 4, len(query)):
        d0 = load(tiles, (t, c, 0)) - query[c]
        s0 += d0 * d0
    return s0 + s1 + (s2 + s3)


@inlined
def _cut(distances: Array, nodes: Array, count: int, work: Array, best: Array) -> int:
    """Sort the shortlist's nearest to its front, and into ``best``. Each one's rank is the number that are nearer."""
    for first in range(0, count, 2 * _LANES):
        a, b = load(distances, (first,)), load(distances, (first + _LANES,))
        rank_a = rank_b = zeros(distances)
        for j in range(count):
            rank_a += where_positive(a - distances[j], 1.0, 0.0)
            rank_b += where_positive(b - distances[j], 1.0, 0.0)
        store(work, (0, first), rank_a)
        store(work, (0, first + _LANES), rank_b)
    best[:] = -1
    for j in range(count):
        rank = int(work[0, j])
        while rank < len(best) and best[rank] >= 0:
            rank += 1
        if rank < len(best):
            best[rank], work[1, rank] = nodes[j], distances[j]
    kept = min(count, len(best))
    for j in range(kept):
        nodes[j], distances[j] = best[j], work[1, j]
    return kept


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
