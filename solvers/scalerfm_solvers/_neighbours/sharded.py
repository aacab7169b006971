"""An index's records, divided between blobs: files, objects in a store, or workers' memory."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from scalerfm_solvers._machine import Array
from scalerfm_solvers._neighbours.records import WORD_BYTES, RecordFile, StoredRecords
from scalerfm_solvers._shards import Blob, Part, Runner, Shards, as_bytes

SHARD_BYTES = 1 << 26  # into which records are cut, to be sent or saved: arbitrary
SMALL_BYTES = 1 << 25  # of records that each process may as well hold whole: arbitrary


class Shard(NamedTuple):
    """Consecutive records, which are the last bytes of a blob."""

    blob: Blob
    first: int  # among all the index's records
    n_rows: int
    words: int
    offset: int = 0  # the bytes before them

    def read(self, start: int, end: int) -> Array:
        """By their numbers within the shard."""
        size = WORD_BYTES * self.words
        content = self.blob.read(self.offset + size * start, self.offset + size * end)
        return self._checked(content, end - start)

    def runs(self, starts: Array, ends: Array) -> Array:
        content = self.blob.at_hand()
        if isinstance(content, Path):
            return RecordFile(content, self.offset, (self.n_rows, self.words)).runs(starts, ends)
        lengths = ends - starts
        places = np.repeat(ends - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        # Not `take`, which copies the whole shard first if the network has left it unaligned.
        return np.asarray(self._checked(content[self.offset :], self.n_rows)[places])

    def _checked(self, content: Array, n_rows: int) -> Array:
        if len(content) != n_rows * self.words * WORD_BYTES:
            raise OSError(
                "A shard of the index has changed in size. It has been damaged, or was computed "
                "again by a worker whose hardware rounds differently. Load or fit the model again."
            )
        return content.view(np.int64).reshape(n_rows, self.words)


class ShardedRecords(StoredRecords):
    """The shards end to end. Where one worker holds only some of them, those are numbered so too.

    Args:
        shards: In order.
        replica: The same records on the workers that built them, for as long as those last.
    """

    def __init__(self, shards: Sequence[Shard], replica: "ShardedRecords | None" = None) -> None:
        self.shards = tuple(shards)
        self._replica = replica
        self._firsts = np.array([shard.first for shard in shards], np.int64)
        self._edges = np.cumsum([0, *(shard.n_rows for shard in shards)], dtype=np.int64)
        self.shape = int(self._edges[-1]), shards[0].words

    @classmethod
    def joining(cls, blobs: Sequence[Blob], counts: Sequence[int], words: int) -> Self:
        """Of blobs that each end with so many records."""
        firsts = itertools.accumulate(counts, initial=0)
        shards = [
            Shard(blob, first, n_rows, words, blob.size - n_rows * words * WORD_BYTES)
            for blob, n_rows, first in zip(blobs, counts, firsts, strict=False)
        ]
        return cls([shard for shard in shards if shard.n_rows])

    @classmethod
    def of(cls, records: Array | StoredRecords) -> "ShardedRecords":
        """A view of any records."""
        if isinstance(records, ShardedRecords):
            return records
        step = rows_in(SHARD_BYTES, records.shape[1])
        spans = [
            range(len(records))[start : start + step] for start in range(0, len(records), step)
        ]
        blobs = [_Span(records, span) for span in spans]
        return cls.joining(blobs, list(map(len, spans)), records.shape[1])

    @property
    def blobs(self) -> list[Blob]:
        return [shard.blob for shard in self.shards]

    def in_blobs(
        self, copies: Sequence[Blob], replica: "ShardedRecords | None" = None
    ) -> "ShardedRecords":
        """The same records, read from a copy of each shard's blob."""
        pairs = zip(self.shards, copies, strict=True)
        return ShardedRecords([shard._replace(blob=blob) for shard, blob in pairs], replica)

    def nearest_to(self, runner: Runner) -> "ShardedRecords":
        """The replica, if this runner's workers hold it, and otherwise these records."""
        replica = self._replica
        if runner.remote and replica is not None and all(map(runner.reaches, replica.blobs)):
            return replica
        return self

    def __getitem__(self, rows: slice) -> Array:
        start, end, _ = rows.indices(len(self))
        records = np.empty((end - start, self.shape[1]), np.int64)
        for shard, edge in zip(self.shards, self._edges.tolist(), strict=False):
            first, last = max(start, edge), min(end, edge + shard.n_rows)
            if first < last:
                records[first - start : last - start] = shard.read(first - edge, last - edge)
        return records

    def runs(self, starts: Array, ends: Array) -> Array:
        edges = self._edges
        lows = ends.searchsorted(edges[:-1], "right")
        highs = starts.searchsorted(edges[1:])
        pieces = []
        for number in np.flatnonzero(highs > lows):
            own = slice(lows[number], highs[number])
            edge = edges[number]
            clipped = np.maximum(starts[own], edge), np.minimum(ends[own], edges[number + 1])
            pieces.append(self.shards[number].runs(clipped[0] - edge, clipped[1] - edge))
        return np.concatenate(pieces)

    def overlapping(self, starts: Array, ends: Array) -> list[Shard]:
        """The shards that hold any part of these runs."""
        filled = ends > starts
        lows = self._edges.searchsorted(starts[filled], "right") - 1
        highs = self._edges.searchsorted(ends[filled])
        size = len(self._edges)
        depth = (np.bincount(lows, minlength=size) - np.bincount(highs, minlength=size)).cumsum()
        return [self.shards[number] for number in np.flatnonzero(depth)]

    def count_before(self, numbers: Array) -> Array:
        """How many of these shards' records precede each of those numbers in the whole index."""
        shard = (self._firsts.searchsorted(numbers, "right") - 1).clip(min=0)
        within = (numbers - self._firsts[shard]).clip(min=0)
        return np.asarray(np.minimum(self._edges[shard] + within, self._edges[shard + 1]))

    def in_whole(self, numbers: Array) -> Array:
        """The inverse of `count_before`."""
        shard = self._edges.searchsorted(numbers, "right") - 1
        return np.asarray(numbers - self._edges[shard] + self._firsts[shard])

    def blocks(self, block_rows: int, runner: Runner) -> Shards[Array]:
        """Each is read by the worker that holds it, or else by this process."""

        def part(shard: Shard) -> Part:
            starts = range(0, shard.n_rows, block_rows)
            return Part(partial(_blocks, shard, starts), len(starts), (shard.blob,))

        records = self.nearest_to(runner)
        parts = tuple(map(part, records.shards))
        if all(map(runner.reaches, records.blobs)):
            return Shards(parts, runner)
        return Shards(parts).on(runner)

    def _by_reference(self) -> tuple[Any, ...]:
        return ShardedRecords, (self.shards,)


def rows_in(n_bytes: int, words: int) -> int:
    return max(1, n_bytes // (WORD_BYTES * words))


def _blocks(shard: Shard, starts: range) -> Iterator[Array]:
    for start in starts:
        yield shard.read(start, min(start + starts.step, shard.n_rows))


class _Span(Blob):
    """Some of the records of an array or of an open file."""

    def __init__(self, records: Array | StoredRecords, rows: range) -> None:
        self._records = records
        self._first = rows.start
        self._record_bytes = WORD_BYTES * records.shape[1]
        self.size = len(rows) * self._record_bytes

    def read(self, start: int = 0, end: int | None = None) -> Array:
        end = self.size if end is None else end
        first, skipped = divmod(start, self._record_bytes)
        last = -(-end // self._record_bytes)
        content = as_bytes(self._records[self._first + first : self._first + last])
        return content[skipped : skipped + end - start]
