"""Exact order statistics of more numbers than memory holds, by an external merge sort.

A record is a complex number, series + i · value, because NumPy sorts and searches those lexicographically.
"""

from typing import IO

import numpy as np

from scalerfm_solvers._machine import Array

_MERGE_RECORDS = 1 << 18
_RECORD_BYTES = 16


class SortedRuns:
    """Values from several numbered series, kept in a scratch file as sorted runs."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch, self._edges = scratch, [0]

    def add(self, series: Array, values: Array) -> None:
        records = np.empty(len(values), np.complex128)
        records.real, records.imag = series, values
        self._scratch.write(np.sort(records).tobytes())
        self._edges.append(self._edges[-1] + len(records))

    def select(self, places: Array) -> Array:
        """The values at these increasing places, from 0, in the order of (series, value)."""
        starts, ends = np.array(self._edges[:-1]), np.array(self._edges[1:])
        step, passed, out = max(_MERGE_RECORDS // len(starts), 64), 0, np.empty(len(places))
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
