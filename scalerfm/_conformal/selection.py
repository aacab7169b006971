"""Exact weighted quantiles of more numbers than memory holds, by an external merge sort.

Each block is sorted and written as a run, and one merge of the runs picks out the wanted places:
about N log N time, and 24 bytes of disk a value. A record's key is the complex number
series + i · value, because NumPy sorts and searches those lexicographically.
"""

from collections.abc import Iterator
from typing import IO

import numpy as np

from scalerfm_solvers._machine import Array

_MERGE_RECORDS = 1 << 18  # read at a time from all the runs together: 6 MB, which is arbitrary
_LEAST_READ = 64  # records from one run, however many runs there are. Arbitrary
_RECORD = np.dtype([("key", np.complex128), ("weight", np.float64)])


class SortedRuns:
    """Weighted values from several numbered series, kept in a scratch file as sorted runs."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._edges = [0]  # where each run starts, and the last one ends, in records

    def add(self, series: Array, values: Array, weights: Array) -> None:
        """Write one run. ``series`` has the number of each value's series."""
        records = np.empty(len(values), _RECORD)
        records["key"].real = series
        records["key"].imag = values
        records["weight"] = weights
        self._scratch.write(_sorted(records).tobytes())
        self._edges.append(self._edges[-1] + len(records))

    def select(self, places: list[Array]) -> list[Array]:
        """For each series, the first values at which its running weight reaches its increasing places.

        A place beyond a series' whole weight gets its last value.
        """
        selected = [np.empty(len(own)) for own in places]
        found = np.zeros(len(places), np.int64)  # places so far, in each series
        passed = np.zeros(len(places))  # weight so far
        for merged in self._merged():
            numbers, firsts = np.unique(merged["key"].real.astype(np.int64), return_index=True)
            for number, records in zip(numbers, np.split(merged, firsts[1:]), strict=True):
                running = passed[number] + records["weight"].cumsum()
                reached = running.searchsorted(places[number][found[number] :])
                values = records["key"].imag[reached.clip(max=len(records) - 1)]
                selected[number][found[number] :] = values
                found[number] += (reached < len(records)).sum()
                passed[number] = running[-1]
        return selected

    def _merged(self) -> Iterator[Array]:
        """All the records in order, some at a time."""
        starts, ends = np.array(self._edges[:-1]), np.array(self._edges[1:])
        step = max(_MERGE_RECORDS // len(starts), _LEAST_READ)
        while len(live := np.flatnonzero(starts < ends)):
            heads = [self._read(starts[run], min(step, ends[run] - starts[run])) for run in live]
            # Nothing unread can come before the smallest of the heads' last records.
            bound = np.min([head["key"][-1] for head in heads])
            ready = [head[: head["key"].searchsorted(bound, "right")] for head in heads]
            starts[live] += [len(part) for part in ready]
            yield _sorted(np.concatenate(ready))

    def _read(self, start: int, count: int) -> Array:
        self._scratch.seek(start * _RECORD.itemsize)
        return np.frombuffer(self._scratch.read(count * _RECORD.itemsize), _RECORD)


def _sorted(records: Array) -> Array:
    return records[records["key"].argsort(kind="stable")]
