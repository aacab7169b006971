"""k-means (Lloyd, 1982), and the assignment of rows to their nearest centroids."""

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._kernels import squared_distances
from scalerfm_solvers._machine import (
    HOST,
    Array,
    as_array,
    compiled,
    over_blocks,
    over_chunks,
    store,
    to_tiles,
    where_positive,
    zeros,
)
from scalerfm_solvers._shards import BLOCK_ROWS

_PAIRS_PER_TASK = 1 << 20  # arbitrary


def k_means(x: Tensor, count: int, rounds: int) -> Tensor:
    """At most ``count`` centroids of the (n, d) rows, at a cost of n · count · d a round.

    They start at evenly spaced rows, and those that lose all their rows are dropped.
    """
    centroids = x[torch.arange(count) * len(x) // count]
    for _ in range(rounds):
        centroids, _ = cluster_means(x, assign(x, centroids))
    return centroids


def cluster_means(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the size of each label that has rows."""
    sizes = labels.bincount()
    sums = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, labels, x)
    occupied = sizes > 0
    return (sums / sizes[:, None])[occupied], sizes[occupied]


def assign(x: Tensor, centroids: Tensor, device: torch.device = HOST) -> Tensor:
    """The place of each row's nearest centroid: (n, d), (c, d) -> (n,).

    Rows on the host are compared on ``device``, and others where they lie.
    """
    if x.device != HOST:
        device = x.device
    if device == HOST:
        return _assign_on_host(as_array(x.float()), as_array(centroids.float()))
    return _assign_on_card(x, centroids.to(device, torch.float64))


def _assign_on_host(x: Array, centroids: Array) -> Tensor:
    labels = np.empty(len(x), np.int64)

    def label(rows: slice) -> None:
        tiles = to_tiles(x[rows])
        out = np.empty((len(tiles), tiles.shape[2]), np.float32)
        _nearest(tiles, centroids, out)
        labels[rows] = out.ravel()[: rows.stop - rows.start]

    over_chunks(label, len(x), _PAIRS_PER_TASK // len(centroids) + 1)
    return torch.from_numpy(labels)


def _assign_on_card(x: Tensor, centroids: Tensor) -> Tensor:
    def label(rows: slice) -> Tensor:
        block = x[rows].to(centroids.device).double()
        return torch.cdist(block, centroids).argmin(1).to(x.device)

    row_bytes = 24 * sum(centroids.shape)
    return torch.cat(list(over_blocks(label, len(x), centroids.device, row_bytes, BLOCK_ROWS)))


@compiled
def _nearest(tiles: Array, centroids: Array, out: Array) -> None:
    """For each tiled point, the nearest centroid. Each lane takes a point, so nothing branches."""
    last = len(centroids) - 1
    for t in range(len(tiles)):
        best = zeros(tiles) + np.inf
        label = zeros(tiles)
        for j in range(0, len(centroids), 4):
            squared = squared_distances(centroids, j, tiles, t)
            for step in range(4):
                nearer = best - squared[step]
                best = where_positive(nearer, squared[step], best)
                label = where_positive(nearer, min(j + step, last), label)
        store(out, (t, 0), label)
