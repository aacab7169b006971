"""Building the neighbour index: two levels of k-means, in O(n^1.5 d / 100) and one cell's memory."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, Array, as_array, map_together, over_blocks, over_chunks, to_tiles
from scalerfm_solvers._neighbours.beam_search import Layer, nearest
from scalerfm_solvers._neighbours.dense_search import DenseSearch
from scalerfm_solvers._neighbours.index import Neighbours
from scalerfm_solvers._neighbours.records import RecordFile, pack, record_words
from scalerfm_solvers._shards import BLOCK_ROWS, Folder, Rows, Shards, naming_disk_errors, sample

_LEAF_ROWS = 96


class _Outline(NamedTuple):
    """A cell without its rows."""

    centroid: Array
    leaf_centroids: Array
    leaf_sizes: Array
    leaf_earliest: Array


def build_search(products: Products, shards: Shards[Rows], seed: int) -> Neighbours | DenseSearch:
    """For rows that are searched but never saved. While they lie on cards, they need no index."""
    on_cards = products.device != HOST and not shards.runner.remote
    dense = DenseSearch.of_shards(products, shards) if on_cards else None
    return build_index(products, shards, seed) if dense is None else dense


def build_index(products: Products, shards: Shards[Rows], seed: int) -> Neighbours:
    """Index every row, on disk if the shards' runner has a scratch folder.

    Repeats are merged, or they would use up a query's neighbours. That is done within each block first, so that
    a row with millions of repeats does not overfill its cell.
    """
    shards = shards.on_host().map_on_threads(Rows.merge_repeats).cache()
    n_rows, scratch = shards.reduce(len), shards.runner.scratch
    n_cells = math.ceil(math.sqrt(n_rows / _LEAF_ROWS))
    centroids = _k_means(sample(shards, 256 * n_cells, seed).x, n_cells, rounds=6)
    by_cell = shards.partition(lambda rows: assign(rows.x, centroids, products.device), len(centroids))
    del shards
    outlines: list[_Outline] = []

    def packed() -> Iterable[Array]:
        for records, outline in filter(None, by_cell.map_on_threads(_divide, small=True)):
            outlines.append(outline)
            yield records

    shape = n_rows, record_words(centroids.shape[1])
    at_once = by_cell.runner.blocks_at_once
    records = _in_memory(packed(), shape, at_once) if scratch is None else _in_file(packed(), shape[1], Folder(scratch))
    cell_centroids, leaf_centroids, sizes, earliest = zip(*outlines, strict=True)
    leaves = _layer(np.concatenate(leaf_centroids), list(map(len, sizes)), np.concatenate(earliest))
    cells = _layer(np.stack(cell_centroids), [len(outlines)], np.array([each.min() for each in earliest]))
    return Neighbours(cells, leaves, _starts(np.concatenate(sizes)), records)


def assign(x: Tensor, centroids: Tensor, device: torch.device = HOST) -> Tensor:
    """The place of each row's nearest centroid. Rows on the host are compared on ``device``, others where they lie."""
    if (device := device if x.is_cpu else x.device) != HOST:
        return _assign_on_card(x, centroids.to(device, torch.float64))
    points, targets, labels = as_array(x.float()), as_array(centroids.float()), np.empty(len(x), np.int64)

    def label(part: slice) -> None:
        tiles = to_tiles(points[part])
        out = np.empty((len(tiles), tiles.shape[2]), np.float32)
        nearest(tiles, targets, out)
        labels[part] = out.ravel()[: part.stop - part.start]

    over_chunks(label, len(x), (1 << 20) // len(targets) + 1)
    return torch.from_numpy(labels)


def _assign_on_card(x: Tensor, centroids: Tensor) -> Tensor:
    def label(rows: slice) -> Tensor:
        return torch.cdist(x[rows].to(centroids.device).double(), centroids).argmin(1).to(x.device)

    row_bytes = 24 * sum(centroids.shape)
    return torch.cat(list(over_blocks(label, len(x), centroids.device, row_bytes, BLOCK_ROWS)))


def _divide(cell: Rows) -> tuple[Array, _Outline] | None:
    """A cell's merged rows, packed in order of leaf."""
    if not len(cell):
        return None
    cell = cell.merge_repeats()
    leaf = assign(cell.x, _k_means(cell.x[::4], math.ceil(len(cell) / _LEAF_ROWS), rounds=2))
    (centroids, sizes), cell = map(Tensor.numpy, _means(cell.x, leaf)), cell[leaf.argsort(stable=True)]
    earliest = np.minimum.reduceat(cell.time.numpy(), _starts(sizes)[:-1])
    return pack(cell).numpy(), _Outline(cell.x.numpy().mean(0), centroids, sizes, earliest)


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


def _in_memory(cells: Iterable[Array], most: tuple[int, int], at_once: int) -> Array:
    """Copied on threads, since the first touch of fresh memory is slow."""
    records, filled = np.empty(most, np.int64), 0

    def with_room(cell: Array) -> tuple[Array, Array]:
        nonlocal filled
        filled += len(cell)
        return records[filled - len(cell) : filled], cell

    list(map_together(lambda pair: np.copyto(*pair), map(with_room, cells), at_once, small=True))
    return records[:filled]


def _in_file(cells: Iterable[Array], words: int, folder: Folder) -> RecordFile:
    path, filled = folder.path / "index", 0
    for cell in cells:
        with naming_disk_errors(folder.path), path.open("ab") as file:
            file.write(cell.data)
        filled += len(cell)
    return RecordFile(path, 0, (filled, words), folder)


def _layer(x: Array, family_sizes: list[int], earliest: Array) -> Layer:
    return Layer(to_tiles(x), _starts(np.array(family_sizes)), earliest, np.empty(0, np.int64))


def _starts(sizes: Array) -> Array:
    return np.concatenate([[0], sizes.cumsum()])
