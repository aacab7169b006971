"""The last step of a search: among the rows of each query's leaves, wherever their records lie.

Queries go to the shards, and only the nearest rows come back. Ties are broken as in one array, so
the answer does not depend on how the records are divided.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from scalerfm_solvers._machine import Array, as_array, over_chunks, to_tiles
from scalerfm_solvers._neighbours.beam_search import Layer, children
from scalerfm_solvers._neighbours.records import StoredRecords, unpack
from scalerfm_solvers._neighbours.sharded import Shard, ShardedRecords
from scalerfm_solvers._shards import Blob

LEAVES_FROM_DISK = 1 << 10  # visited by one task, which holds a copy of them: arbitrary
_RECORD_BITS = 44  # that number a record, which leaves 19 for its leaf's place in a beam


class Queries(NamedTuple):
    z: Array  # (q, d) float32
    cutoff: Array  # (q,) times that the neighbours must precede, or infinity
    own: Array | None  # (q,) groups that they may not be in

    @classmethod
    def of(cls, z: Tensor, outside: Tensor | None, before: Tensor | None) -> "Queries":
        cutoff = np.full(len(z), np.inf) if before is None else as_array(before)
        own = None if outside is None else as_array(outside)
        return cls(as_array(z.float()), cutoff, own)

    def part(self, rows: Array | slice) -> "Queries":
        own = None if self.own is None else self.own[rows]
        return Queries(self.z[rows], self.cutoff[rows], own)


class Found(NamedTuple):
    """Nearest first. Past the eligible rows, the distance is infinite and the record is zeros."""

    squared: Array  # (q, k)
    records: Array  # (q, k, words)

    @classmethod
    def at(cls, records: Array, places: Array, squared: Array) -> "Found":
        found = records.take(places, 0, mode="clip")
        if (places[:, -1] < 0).any():
            found *= places[..., None] >= 0  # a record of zeros has no weight
        return cls(squared, found)


def nearest_children(
    layer: Layer, parents: Array, queries: Queries, count: int
) -> tuple[Array, Array]:
    """The nodes and the squared distances that `children` finds, each of shape (q, count)."""
    own = queries.own
    if own is None:  # arrays stand in for None, so that the loop is compiled once
        own = np.zeros(len(parents), np.int64)
        layer = layer._replace(groups=layer.groups[:0])
    nodes = np.empty((len(parents), count), np.int64)
    squared = np.full((len(parents), count), np.inf, np.float32)
    children(layer, parents, queries.z, queries.cutoff, own, nodes, squared)
    return nodes, squared


def row_layer(records: Array, starts: Array, width: int) -> Layer:
    rows = unpack(records, width)
    return Layer(to_tiles(rows.x.numpy()), starts, as_array(rows.time), as_array(rows.group))


def search_stored(
    records: StoredRecords, queries: Queries, starts: Array, ends: Array, k: int
) -> Found:
    """The k nearest in each query's (q, beam) runs of records. An empty run stands for no leaf."""
    if not isinstance(records, ShardedRecords):
        return _Scan.of(records, queries, starts, ends, k).found
    visited = records.overlapping(starts, ends) or list(records.shards[:1])
    search = partial(_search_shards, visited, queries, starts, ends, k)
    return visited[0].blob.beside(search)


@dataclass(frozen=True)
class _Scan:
    """A search of a copy of just the leaves that some queries visit."""

    found: Found
    places: Array  # (q, k) in the copy
    leaves: Array  # (q, beam) as they are numbered in the copy
    in_copy: Array  # where each leaf starts there,
    in_records: Array  # and where in the records

    @classmethod
    def of(
        cls, records: StoredRecords, queries: Queries, starts: Array, ends: Array, k: int
    ) -> "_Scan":
        filled = ends > starts
        firsts, where = np.unique(starts[filled], return_index=True)
        lasts = ends[filled][where]
        if not len(firsts):
            firsts, lasts = np.array([[0], [1]])
        # Adjacent leaves are read as one run.
        breaks = np.flatnonzero(firsts[1:] != lasts[:-1])
        copy = records.runs(firsts[np.append(0, breaks + 1)], lasts[np.append(breaks, -1)])
        in_copy = np.append(0, (lasts - firsts).cumsum(dtype=np.int64))
        leaves = np.where(filled, firsts.searchsorted(starts), -1)
        layer = row_layer(copy, in_copy, queries.z.shape[1])
        places, squared = nearest_children(layer, leaves, queries, k)
        return cls(Found.at(copy, places, squared), places, leaves, in_copy, firsts)

    def origins(self) -> tuple[Array, Array]:
        """Of each row that was found: its leaf's place in the beam, and its record's number."""
        places = self.places.clip(min=0)
        leaf = self.in_copy.searchsorted(places, "right") - 1
        in_beam = (self.leaves[:, None] == leaf[..., None]).argmax(2)
        return in_beam, places - self.in_copy[leaf] + self.in_records[leaf]


class _Answer(NamedTuple):
    """From one holder of shards."""

    visitors: Array  # the places of the queries that have a leaf there
    found: Found
    order: Array  # (q, k) in which a search of one array would have met the rows


def _search_shards(
    shards: list[Shard], queries: Queries, starts: Array, ends: Array, k: int
) -> Found:
    def request(numbers: list[int]) -> Callable[[list[Blob]], _Answer]:
        own = ShardedRecords([shards[number] for number in numbers])
        own_starts, own_ends = own.count_before(starts), own.count_before(ends)
        visitors = np.flatnonzero((own_ends > own_starts).any(1))
        runs = own_starts[visitors], own_ends[visitors]
        return partial(_answer, own.shards, visitors, queries.part(visitors), *runs, k)

    blobs = [shard.blob for shard in shards]
    answers = type(blobs[0]).visit(blobs, request)
    return _merged(answers, len(starts), k, shards[0].words)


def _answer(
    shards: tuple[Shard, ...],
    visitors: Array,
    queries: Queries,
    starts: Array,
    ends: Array,
    k: int,
    blobs: list[Blob],
) -> _Answer:
    records = ShardedRecords(
        [shard._replace(blob=blob) for shard, blob in zip(shards, blobs, strict=True)]
    )
    squared = np.empty((len(starts), k), np.float32)
    found = np.empty((len(starts), k, records.shape[1]), np.int64)
    order = np.empty((len(starts), k), np.int64)

    def scan(part: slice) -> None:
        done = _Scan.of(records, queries.part(part), starts[part], ends[part], k)
        squared[part], found[part] = done.found
        in_beam, numbers = done.origins()
        order[part] = in_beam << _RECORD_BITS | records.in_whole(numbers)

    over_chunks(scan, len(starts), max(1, LEAVES_FROM_DISK // starts.shape[1]))
    return _Answer(visitors, Found(squared, found), order)


def _merged(answers: list[_Answer], n_queries: int, k: int, words: int) -> Found:
    """The records are copied once, when it is known which of them are the nearest."""
    if len(answers) == 1 and len(answers[0].visitors) == n_queries:
        return answers[0].found
    squared = np.full((n_queries, k), np.inf, np.float32)
    order = np.zeros((n_queries, k), np.int64)
    sources = np.zeros((n_queries, k), np.int64)  # among all the records below
    records = [np.zeros((1, words), np.int64)]
    for visitors, found, own_order in answers:
        own_sources = sum(map(len, records)) + np.arange(own_order.size).reshape(-1, k)
        records.append(found.records.reshape(-1, words))
        pairs: list[tuple[Array, Array]] = [
            (squared, found.squared),
            (order, own_order),
            (sources, own_sources),
        ]
        both = [np.concatenate([so_far[visitors], own], 1) for so_far, own in pairs]
        nearest = np.lexsort((both[1], both[0]))[:, :k]
        for (so_far, _), candidates in zip(pairs, both, strict=True):
            so_far[visitors] = np.take_along_axis(candidates, nearest, 1)
    return Found(squared, np.concatenate(records).take(sources, 0))
