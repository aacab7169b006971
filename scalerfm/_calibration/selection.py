"""Exact order statistics of more numbers than memory holds, by an external merge sort.

Each block is sorted and written as a run, and one merge of the runs picks out the wanted ranks:
about N log N time, and 16 bytes of disk a value. A record is the complex number series + i · value,
because NumPy sorts and searches those lexicographically.
"""

from typing import IO

import numpy as np

from scalerfm_solvers._machine import Array

_MERGE_RECORDS = 1 << 18  # read at a time from all the runs together: 4 MB, which is arbitrary
_LEAST_READ = 64  # records from one run, however many runs there are. Arbitrary
_RECORD_BYTES = np.dtype(np.complex128).itemsize


class SortedRuns:
    """Values from several numbered series, kept in a scratch file as sorted runs."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._edges = [0]  # where each run starts, and the last one ends, in records

    def add(self, series: Array, values: Array) -> None:
        """Write one run. ``series`` has the number of each value's series."""
        records = np.empty(len(values), np.complex128)
        records.real = series
        records.imag = values
        self._scratch.write(np.sort(records).tobytes())
        self._edges.append(self._edges[-1] + len(records))

    def select(self, places: Array) -> Array:
        """The values at these increasing places, from 0, in the order of (series, value)."""
        starts, ends = np.array(self._edges[:-1]), np.array(self._edges[1:])
        step = max(_MERGE_RECORDS // len(starts), _LEAST_READ)
        out = np.empty(len(places))
        passed = 0  # records merged so far
        while len(live := np.flatnonzero(starts < ends)):
            heads = [self._read(starts[run], min(step, ends[run] - starts[run])) for run in live]
            # Nothing unread can come before the smallest of the heads' last records.
            bound = np.min([head[-1] for head in heads])
            ready = [head[: head.searchsorted(bound, "right")] for head in heads]
            starts[live] += [len(part) for part in ready]

            merged = np.sort(np.concatenate(ready))
            first, last = places.searchsorted([passed, passed + len(merged)])
            out[first:last] = merged.imag[places[first:last] - passed]
            passed += len(merged)
        return out

    def _read(self, start: int, count: int) -> Array:
        self._scratch.seek(start * _RECORD_BYTES)
        return np.frombuffer(self._scratch.read(count * _RECORD_BYTES), np.complex128)
