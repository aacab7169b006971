"""The layout in which vector loops read rows."""

import math

import numpy as np

from scalerfm_solvers._machine.compiling import Array, compiled
from scalerfm_solvers._machine.simd import BYTES
from scalerfm_solvers._machine.threads import over_chunks

_TILES_PER_TASK = 4_096  # arbitrary


def to_tiles(rows: Array, spare_columns: int = 0) -> Array:
    """Lay (n, d) rows out as (⌈n / lanes⌉, d + spare_columns, lanes) tiles, padded with zeros.

    ``tiles[t, c, lane] = rows[t * lanes + lane, c]``, so one load takes a column of a whole tile.
    """
    n, d = rows.shape
    lanes = BYTES // rows.itemsize
    tiles = _aligned_zeros((-(-n // lanes), d + spare_columns, lanes), rows)

    def fill(part: slice) -> None:
        _transpose_into(rows[part.start * lanes :], tiles[part])

    over_chunks(fill, len(tiles), _TILES_PER_TASK)
    return tiles


def _aligned_zeros(shape: tuple[int, ...], like: Array) -> Array:
    """A vector that straddles two cache lines costs two loads."""
    size = math.prod(shape)
    buffer = np.zeros(size + BYTES // like.itemsize, like.dtype)
    skip = -buffer.ctypes.data % BYTES // like.itemsize
    return buffer[skip : skip + size].reshape(shape)


@compiled
def _transpose_into(rows: Array, tiles: Array) -> None:
    lanes = tiles.shape[2]
    for t in range(len(tiles)):
        block = rows[t * lanes : (t + 1) * lanes]
        for c in range(rows.shape[1]):
            for lane in range(len(block)):
                tiles[t, c, lane] = block[lane, c]
