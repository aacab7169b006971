"""One step of a beam search down the neighbour index, as SIMD loops."""

from typing import NamedTuple

import numpy as np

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

_LANES = BYTES // 4  # of float32


class Layer(NamedTuple):
    """The nodes at one depth: cells, leaves or rows. The children of a node are consecutive."""

    tiles: Array  # float32 coordinates, laid out by `to_tiles`
    starts: Array  # parent p has the nodes from starts[p] to starts[p + 1]
    earliest: Array  # the earliest time of a row under each node
    groups: Array  # of the rows, or empty


@compiled
def children(
    layer: Layer,
    parents: Array,
    queries: Array,
    cutoff: Array,
    own: Array,
    out: Array,
    out_squared: Array,
) -> None:
    """Write the k nearest eligible children of each query's parents.

    Children within the k-th distance so far join a shortlist, which is ranked and cut back whenever
    it has doubled. That avoids the unpredictable branches of a heap. Ties go to the child that was
    met first. Costs at most d for each child, and about 4k² for each cut.

    Args:
        layer: The children.
        parents: (q, beam) nodes of the layer above, or -1 for none.
        queries: (q, d) float32.
        cutoff: (q,) a child is eligible only if it has a row before this time.
        own: (q,) and, where the layer has groups, only if it is not in this one.
        out: (q, k) gets the children, nearest first, and then -1 if they are too few.
        out_squared: (q, k) gets the squared distances of those that there are.
    """
    k = out.shape[1]
    tiles = layer.tiles
    groups = layer.groups
    room = 2 * k + 4 * _LANES  # a tile may overfill the shortlist, and `_cut` reads past its end
    distances = np.empty(room, np.float32)
    nodes = np.empty(room, np.int64)
    work = np.empty((2, room), np.float32)
    for q in range(len(queries)):
        bound = np.float32(np.inf)
        count = int(np.int64(0))  # not a literal, for which Numba would compile `_cut` again
        query = queries[q]
        restricted = cutoff[q] < np.inf or len(groups) > 0
        for parent in parents[q]:
            if parent < 0:
                continue
            start = layer.starts[parent]
            end = layer.starts[parent + 1]
            for t in range(start // _LANES, (end + _LANES - 1) // _LANES):
                squared = _squared_distances_within(tiles, t, query, bound)
                if not any_at_most(squared, bound):
                    continue
                store(work, (0, 0), squared)
                for node in range(max(start, t * _LANES), min(end, (t + 1) * _LANES)):
                    # Every node is written, and stays only if the count moves on.
                    distances[count] = distance = work[0, node - t * _LANES]
                    nodes[count] = node
                    joins = distance < bound
                    if restricted and joins:
                        in_time = layer.earliest[node] < cutoff[q]
                        joins = in_time and not (len(groups) and groups[node] == own[q])
                    count += joins
                if count >= 2 * k:
                    count = _cut(distances, nodes, count, work, out[q])
                    bound = distances[k - 1]
        for j in range(_cut(distances, nodes, count, work, out[q])):
            out_squared[q, j] = distances[j]


@inlined
def _squared_distances_within(tiles: Array, t: int, query: Array, bound: np.float32) -> Vector:
    """From a query to tile t, or partial sums if those are all beyond the bound already.

    The widest directions come first, so most tiles are left before they are read whole.
    """
    s0 = s1 = s2 = s3 = zeros(tiles)
    for c in range(0, len(query) - 3, 4):
        d0 = load(tiles, (t, c, 0)) - query[c]
        d1 = load(tiles, (t, c + 1, 0)) - query[c + 1]
        d2 = load(tiles, (t, c + 2, 0)) - query[c + 2]
        d3 = load(tiles, (t, c + 3, 0)) - query[c + 3]
        s0 += d0 * d0
        s1 += d1 * d1
        s2 += d2 * d2
        s3 += d3 * d3
        if c % 16 == 8 and not any_at_most(s0 + s1 + (s2 + s3), bound):
            return s0 + s1 + (s2 + s3)
    for c in range(len(query) // 4 * 4, len(query)):
        d0 = load(tiles, (t, c, 0)) - query[c]
        s0 += d0 * d0
    return s0 + s1 + (s2 + s3)


@inlined
def _cut(distances: Array, nodes: Array, count: int, work: Array, best: Array) -> int:
    """Sort the shortlist's nearest to its front, and into ``best``. Returns how many are kept.

    A node's rank is the number that are nearer, which is counted without a branch.
    """
    for first in range(0, count, 2 * _LANES):
        a = load(distances, (first,))
        b = load(distances, (first + _LANES,))
        rank_a = rank_b = zeros(distances)
        for j in range(count):
            rank_a += where_positive(a - distances[j], 1.0, 0.0)
            rank_b += where_positive(b - distances[j], 1.0, 0.0)
        store(work, (0, first), rank_a)
        store(work, (0, first + _LANES), rank_b)
    best[:] = -1
    for j in range(count):
        rank = int(work[0, j])
        while rank < len(best) and best[rank] >= 0:  # a tie
            rank += 1
        if rank < len(best):
            best[rank] = nodes[j]
            work[1, rank] = distances[j]
    kept = min(count, len(best))
    for j in range(kept):
        nodes[j] = best[j]
        distances[j] = work[1, j]
    return kept
