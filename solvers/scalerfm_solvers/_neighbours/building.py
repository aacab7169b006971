"""Building the neighbour index, by two levels of k-means.

n rows fall into √(n / 96) cells, and each cell into about as many leaves of 96 rows. So a row meets
some √n / 10 centroids at each level, and the whole costs O(n^1.5 d). Only the cells that are being
divided need be in memory.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, Array, map_together, to_tiles
from scalerfm_solvers._neighbours.beam_search import Layer
from scalerfm_solvers._neighbours.dense_search import DenseSearch
from scalerfm_solvers._neighbours.index import Neighbours
from scalerfm_solvers._neighbours.k_means import assign, cluster_means, k_means
from scalerfm_solvers._neighbours.records import RecordFile, StoredRecords, pack, record_words
from scalerfm_solvers._neighbours.sharded import SMALL_BYTES, ShardedRecords
from scalerfm_solvers._shards import (
    Chunks,
    Folder,
    Rows,
    Shards,
    in_host_blocks,
    naming_disk_errors,
    sample,
)

_LEAF_ROWS = 96  # on average: arbitrary
_SAMPLED_ROWS_PER_CELL = 256  # on which the cells' centroids are trained: arbitrary
_CELL_ROUNDS = 6  # of k-means: arbitrary
_LEAF_ROUNDS = 2  # likewise
_LEAF_STRIDE = 4  # the leaves' centroids are trained on one row in this many: arbitrary
_TIER_RATIO = 8  # arbitrary: a larger one makes queries quicker, and merges more frequent


class _Outline(NamedTuple):
    """A cell without its rows."""

    centroid: Array
    leaf_centroids: Array
    leaf_sizes: Array
    leaf_earliest: Array


def build_search(products: Products, shards: Shards[Rows], seed: int) -> Neighbours | DenseSearch:
    """For rows that are searched but never saved. On cards that hold them, they need no index."""
    on_cards = products.device != HOST and not shards.runner.remote
    dense = DenseSearch.of_shards(products, shards) if on_cards else None
    return build_index(products, shards, seed) if dense is None else dense


def build_index(products: Products, shards: Shards[Rows], seed: int) -> Neighbours:
    """Index every row, on disk if the runner has a scratch folder, and in shards if it has workers.

    Repeats are merged, or they would use up a query's neighbours. That is done within each block
    first, so that a row with millions of repeats does not overfill its cell.
    """
    shards = in_host_blocks(shards).map_on_threads(Rows.merge_repeats).cache()
    n_rows = shards.reduce(len)
    n_cells = math.ceil(math.sqrt(n_rows / _LEAF_ROWS))
    n_sampled = _SAMPLED_ROWS_PER_CELL * n_cells
    sampled = sample(shards, n_sampled, seed)
    centroids = k_means(sampled.x, n_cells, _CELL_ROUNDS)
    device = products.device
    cells = shards.partition(lambda rows: assign(rows.x, centroids, device), len(centroids))
    del shards  # the cells hold a copy of its rows
    words = record_words(sampled)
    if cells.runner.remote:
        return _in_shards(cells, words)
    outlines: list[_Outline] = []

    def packed_cells() -> Iterator[Array]:
        for records, outline in filter(None, cells.map_on_threads(_divide, small=True)):
            outlines.append(outline)
            yield records

    scratch = cells.runner.scratch
    records: Array | RecordFile
    if scratch is None:
        records = _in_memory(packed_cells(), n_rows, words, cells.runner.blocks_at_once)
    else:
        # A search makes dozens of small reads, which only a local file can serve.
        folder = Folder(scratch if isinstance(scratch, Folder) else None)
        records = _in_file(packed_cells(), words, folder)
    return _assemble(outlines, records)


def extend_index(
    products: Products, index: Neighbours, shards: Shards[Rows], seed: int
) -> Neighbours:
    """With these rows as a new tier, which takes in the older ones that are not much larger.

    This is the logarithmic method (Bentley and Saxe, 1980). Each tier is over 8 times the next, so
    there are O(log n) of them, and a row is indexed again O(log n) times in all.
    """
    n_rows = shards.reduce(len)
    older: Neighbours | None = index
    while older is not None and len(older.records) <= _TIER_RATIO * n_rows:
        if older.on_workers and not shards.runner.remote:  # it would all pass through here
            break
        n_rows += len(older.records)
        shards = shards.then(older.shards(shards.runner))
        older = older.older
    return replace(build_index(products, shards, seed), older=older)


def _divide(cell: Rows) -> tuple[Array, _Outline] | None:
    """A cell's merged rows, packed in order of leaf. None for an empty cell."""
    if not len(cell):
        return None
    cell = cell.merge_repeats()
    n_leaves = math.ceil(len(cell) / _LEAF_ROWS)
    leaf = assign(cell.x, k_means(cell.x[::_LEAF_STRIDE], n_leaves, _LEAF_ROUNDS))
    centroids, sizes = (each.numpy() for each in cluster_means(cell.x, leaf))
    cell = cell[leaf.argsort(stable=True)]
    earliest = np.minimum.reduceat(cell.time.numpy(), _starts(sizes)[:-1])
    return pack(cell).numpy(), _Outline(cell.x.numpy().mean(0), centroids, sizes, earliest)


def _in_memory(cells: Iterator[Array], most_rows: int, words: int, at_once: int) -> Array:
    """The cells end to end, copied on threads, since the first touch of fresh memory is slow."""
    records = np.empty((most_rows, words), np.int64)
    filled = 0

    def with_destination(cell: Array) -> tuple[Array, Array]:
        nonlocal filled
        filled += len(cell)
        return records[filled - len(cell) : filled], cell

    copies = map(with_destination, cells)
    list(map_together(lambda pair: np.copyto(*pair), copies, at_once, small=True))
    return records[:filled]


def _in_file(cells: Iterator[Array], words: int, folder: Folder) -> RecordFile:
    path = folder.path / "index"
    filled = 0
    for cell in cells:
        with naming_disk_errors(folder.path), path.open("ab") as file:
            file.write(cell.data)
        filled += len(cell)
    return RecordFile(path, 0, (filled, words), folder)


def _in_shards(cells: Shards[Rows], words: int) -> Neighbours:
    """Each task divides a range of cells and keeps their records. Only outlines come back."""
    runner = cells.runner

    def shard(_: int, own_cells: Iterator[Rows]) -> tuple[Chunks, list[_Outline]]:
        divided = map_together(_divide, own_cells, runner.blocks_at_once, small=True)
        filled = list(filter(None, divided))
        return [records for records, _ in filled], [outline for _, outline in filled]

    blobs, outlines = zip(*cells.map_parts(shard).keep(), strict=True)
    counts = [sum(int(cell.leaf_sizes.sum()) for cell in own) for own in outlines]
    records = ShardedRecords.joining(blobs, counts, words)
    everything = [cell for own in outlines for cell in own]
    return _assemble(everything, records[:] if records.nbytes <= SMALL_BYTES else records)


def _assemble(outlines: list[_Outline], records: Array | StoredRecords) -> Neighbours:
    """The cells are the children of one root, and the leaves are those of the cells."""
    cells = _layer(
        centroids=np.stack([cell.centroid for cell in outlines]),
        n_children=[len(outlines)],
        earliest=np.array([cell.leaf_earliest.min() for cell in outlines]),
    )
    leaves = _layer(
        centroids=np.concatenate([cell.leaf_centroids for cell in outlines]),
        n_children=[len(cell.leaf_sizes) for cell in outlines],
        earliest=np.concatenate([cell.leaf_earliest for cell in outlines]),
    )
    leaf_sizes = np.concatenate([cell.leaf_sizes for cell in outlines])
    return Neighbours(cells, leaves, _starts(leaf_sizes), records)


def _layer(centroids: Array, n_children: list[int], earliest: Array) -> Layer:
    no_groups = np.empty(0, np.int64)
    starts = _starts(np.array(n_children, dtype=np.int64))
    return Layer(to_tiles(centroids), starts, earliest, no_groups)


def _starts(sizes: Array) -> Array:
    return np.concatenate([[0], sizes.cumsum(dtype=np.int64)])
