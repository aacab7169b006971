"""An approximate nearest-neighbour index: an inverted list with two levels of k-means.

The rows lie in one array, ordered by cell and within a cell by leaf. A query ranks the cells, then the
leaves of the nearest cells, then the rows of the nearest leaves, by exact distance. That reads about 3,000
rows whatever the table's size or width, where a kd-tree would read most of a wide table. Building costs
O(n^1.5 d / 100).
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._rows import Rows
from scalerfm_solvers._search import Layer, nearest, search, untile
from scalerfm_solvers._shards import Shards, sample
from scalerfm_solvers._simd import Array, as_array, to_tiles
from scalerfm_solvers._threads import over_chunks

_LEAF_ROWS = 96
_CELL_BEAM, _LEAF_BEAM = 10, 32  # the second for 64 neighbours


@dataclass(frozen=True)
class Neighbours:
    cells: Layer
    leaves: Layer
    points: Layer
    rows: Rows  # everything about each row but its coordinates, which `points` holds

    @classmethod
    def build(cls, shards: Shards[Rows], seed: int) -> Self:
        """Index every row. Repeats are merged, or they would use up a query's neighbours."""
        shards = shards.cache()
        n_cells = math.ceil(math.sqrt(shards.reduce(len) / _LEAF_ROWS))
        centroids = _k_means(sample(shards, 256 * n_cells, seed).x, n_cells, rounds=6)
        by_cell = shards.partition(lambda rows: assign(rows.x, centroids), len(centroids))
        del shards
        cells = by_cell.reduce(lambda rows: [_divide(rows)] if len(rows) else [])
        del by_cell

        blocks, leaf_centroids, leaf_sizes = zip(*cells, strict=True)
        cell_centroids = torch.stack([block.x.mean(0) for block in blocks])
        rows = Rows.concatenate(blocks)
        del blocks, cells
        points = _layer(rows.x, torch.cat(leaf_sizes), rows.time.numpy())
        leaves = _layer(torch.cat(leaf_centroids), torch.tensor(list(map(len, leaf_sizes))), _earliest(points))
        top = _layer(cell_centroids, torch.tensor([len(cell_centroids)]), _earliest(leaves))
        return cls(top, leaves, points, rows.at(rows.x.new_empty(len(rows), 0)))

    def __len__(self) -> int:
        return len(self.rows)

    def query(self, z: Tensor, k: int, outside: Tensor | None = None, before: Tensor | None = None) -> Rows:
        """The min(k, n) nearest rows to each query, nearest first: fields of shape (q, k, ...).

        Args:
            z: (q, d) queries.
            k: how many neighbours. Where too few are eligible, the rest have zero weight.
            outside: (q,) a group for each query, whose rows it may not use.
            before: (q,) a time for each query, which its neighbours must precede.
        """
        index = self.search(z, k, outside, before)
        found = self.rows[index.clamp_min(0)]
        return replace(found, x=_coordinates(self.points, index.clamp_min(0)), weight=found.weight * (index >= 0))

    def query_others(self, rows: Rows, k: int, before: Tensor | None) -> Rows:
        """As `query`, for rows that are in the index: each without its group, or else its own observation.

        A row's repeats stay among its neighbours, since new rows will have repeats in the table too.
        """
        if before is not None or rows.grouped:
            return self.query(rows.x, k, rows.group, before)
        near = self.query(rows.x, k + 1)
        own = (near.identity == rows.identity[:, None]) * rows.weight[:, None]
        weight = torch.where(near.weight - own > 1e-9 * own, near.weight - own, 0.0)
        y = torch.where(weight > 0, (near.weight * near.y - own * rows.y[:, None]) / weight, 0.0)
        # Drop the emptied neighbour, or else the furthest.
        kept = (weight == 0).to(torch.int8).argsort(dim=1, stable=True)[:, :k]
        places = kept + weight.shape[1] * torch.arange(len(rows))[:, None]
        return replace(near, y=y, weight=weight).flatten()[places]

    def search(self, z: Tensor, k: int, outside: Tensor | None = None, before: Tensor | None = None) -> Tensor:
        """As `query`, but only the (q, k) places in ``self.rows``, with -1 for none."""
        z = z.float()
        # Queries of one cell read the same rows, so they go together while those are in cache.
        order = assign(z, _coordinates(self.cells, torch.arange(len(self.cells.earliest)))).argsort()
        queries = as_array(z[order])
        groups = as_array(self.rows.group[: 0 if outside is None else None])
        own = np.zeros(len(z), np.int64) if outside is None else as_array(outside[order])
        cutoff = np.full(len(z), np.inf) if before is None else as_array(before[order])
        layers, beam = (self.cells, self.leaves, self.points), (_CELL_BEAM, _LEAF_BEAM * max(k, 32) // 64)
        out = np.empty((len(z), min(k, len(self))), np.int64)
        over_chunks(
            lambda part: search(layers, beam, groups, queries[part], cutoff[part], own[part], out[part]), len(z), 128
        )
        return torch.from_numpy(out)[order.argsort()]


def _divide(cell: Rows) -> tuple[Rows, Tensor, Tensor]:
    """A cell's merged rows in order of leaf, with the leaves' centroids and sizes."""
    cell = cell.merge_repeats()
    leaf = assign(cell.x, _k_means(cell.x[::4], math.ceil(len(cell) / _LEAF_ROWS), rounds=2))
    return cell[leaf.argsort(stable=True)], *_means(cell.x, leaf)


def _k_means(x: Tensor, count: int, rounds: int) -> Tensor:
    """Lloyd's algorithm from evenly spaced rows. Centroids that lose all their rows are dropped."""
    centroids = x[torch.arange(count) * len(x) // count]
    for _ in range(rounds):
        centroids, _ = _means(x, assign(x, centroids))
    return centroids


def _means(x: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the size of each label that has rows."""
    sizes = label.bincount()
    sums = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, label, x)
    return (sums / sizes[:, None])[sizes > 0], sizes[sizes > 0]


def assign(x: Tensor, centroids: Tensor) -> Tensor:
    """The place of each row's nearest centroid."""
    points, targets, labels = as_array(x.float()), as_array(centroids.float()), np.empty(len(x), np.int64)

    def label(part: slice) -> None:
        tiles = to_tiles(points[part])
        out = np.empty((len(tiles), tiles.shape[2]), np.float32)
        nearest(tiles, targets, out)
        labels[part] = out.ravel()[: part.stop - part.start]

    over_chunks(label, len(x), (1 << 22) // len(targets) + 1)
    return torch.from_numpy(labels)


def _layer(x: Tensor, family_sizes: Tensor, earliest: Array) -> Layer:
    return Layer(to_tiles(as_array(x)), np.concatenate([[0], family_sizes.cumsum(0).numpy()]), earliest)


def _coordinates(layer: Layer, index: Tensor) -> Tensor:
    flat, out = as_array(index.flatten()), np.empty((index.numel(), layer.tiles.shape[1]), np.float32)
    over_chunks(lambda part: untile(layer.tiles, flat[part], out[part]), len(flat), 1 << 14)
    return torch.from_numpy(out).view(*index.shape, -1)


def _earliest(children: Layer) -> Array:
    return np.asarray(np.minimum.reduceat(children.earliest, children.starts[:-1]))
