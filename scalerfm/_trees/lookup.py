"""Finding many keys among sorted ones. Each query's neighbours need their out-of-fold values."""

from typing import NamedTuple, Self

import numpy as np

from scalerfm_solvers._machine import Array, compiled


class Lookup(NamedTuple):
    """The keys' range is cut into equal buckets, of about one key each if they are hashes.

    A key then costs two or three reads from memory, where a binary search costs twenty.
    """

    keys: Array  # (n,) sorted int64
    starts: Array  # bucket b has the keys from starts[b] to starts[b + 1]
    shift: int  # of a key's distance from the first, which gives its bucket

    @classmethod
    def of(cls, keys: Array) -> Self:
        distances = (keys - keys[0]).view(np.uint64)
        shift = max(int(distances[-1]).bit_length() - len(keys).bit_length(), 0)
        sizes = np.bincount((distances >> np.uint64(shift)).astype(np.int64))
        return cls(
            np.require(keys, requirements="W"), np.r_[0, sizes.cumsum()].astype(np.uint32), shift
        )

    def places(self, wanted: Array) -> Array:
        """Of each of these among the keys. One that is absent gets the place of some other."""
        return _places(wanted.ravel(), *self).reshape(wanted.shape)


@compiled
def _places(wanted: Array, keys: Array, starts: Array, shift: int) -> Array:
    """In two loops, so that the first one's reads from memory overlap."""
    places = np.empty(len(wanted), np.int64)
    last_bucket = np.uint64(len(starts) - 2)
    for i, key in enumerate(wanted):
        places[i] = starts[min(np.uint64(key - keys[0]) >> np.uint64(shift), last_bucket)]
    for i, key in enumerate(wanted):
        while keys[places[i]] < key and places[i] < len(keys) - 1:
            places[i] += 1
    return places
