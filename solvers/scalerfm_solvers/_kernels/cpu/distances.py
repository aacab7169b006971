"""Squared distances as SIMD loops, from four rows to a tile of points at a time.

A tile holds one point in each lane of a vector: see `to_tiles`. On wide inputs the distances take
the form |x|² - 2x'z + |z|², which is half the work of direct differences. That form loses the
digits of close pairs, and would leave repeated rows a spurious distance apart, so a tile with such
a pair is done again by differences.
"""

from torch import Tensor

from scalerfm_solvers._machine import (
    Array,
    Vector,
    any_at_most,
    as_array,
    compiled,
    inlined,
    load,
    store,
    to_tiles,
    zeros,
)

_WIDE = 8  # columns from which inner products are used: arbitrary
# A pair is close if r² is at most this share of |x|². Cancellation then costs the others at most
# 6 bits in float32, and 10 in float64.
_CLOSE_IN_FLOAT32 = 1 / 64  # 2⁻⁶
_CLOSE_IN_FLOAT64 = 1e-3  # about 2⁻¹⁰


def tiles_with_norms(z: Tensor) -> Array:
    """The tiles of z, with |z|² as a last column."""
    tiles = to_tiles(as_array(z), spare_columns=1)
    _add_norms(tiles)
    return tiles


@compiled
def _add_norms(tiles: Array) -> None:
    for t in range(len(tiles)):
        s = zeros(tiles)
        for c in range(tiles.shape[1] - 1):
            s += load(tiles, (t, c, 0)) * load(tiles, (t, c, 0))
        store(tiles, (t, tiles.shape[1] - 1, 0), s)


@inlined
def fill_squared_distances(x: Array, i: int, tiles: Array, k: Array) -> None:
    """From rows i to i + 3 to every point of `tiles_with_norms`, into k (tiles, 4, lanes)."""
    if x.shape[1] >= _WIDE:
        _by_inner_products(x, i, tiles, k)
        return
    for t in range(len(tiles)):
        for row, s in enumerate(squared_distances(x, i, tiles, t)):
            store(k, (t, row, 0), s)


@inlined
def squared_distances(
    x: Array,
    i: int,
    tiles: Array,
    t: int,
) -> tuple[Vector, Vector, Vector, Vector]:
    """From rows i to i + 3 to the points of tile t. Past the end of x, its last row repeats."""
    last = len(x) - 1
    i1 = min(i + 1, last)
    i2 = min(i + 2, last)
    i3 = min(i + 3, last)
    s0 = s1 = s2 = s3 = zeros(x)
    for c in range(x.shape[1]):
        z = load(tiles, (t, c, 0))
        d0 = z - x[i, c]
        d1 = z - x[i1, c]
        d2 = z - x[i2, c]
        d3 = z - x[i3, c]
        s0 += d0 * d0
        s1 += d1 * d1
        s2 += d2 * d2
        s3 += d3 * d3
    return s0, s1, s2, s3


@inlined
def _by_inner_products(x: Array, i: int, tiles: Array, k: Array) -> None:
    """Each row is judged by itself, so its values do not depend on the other three."""
    d = x.shape[1]
    last = len(x) - 1
    share = _CLOSE_IN_FLOAT32 if x.itemsize == 4 else _CLOSE_IN_FLOAT64
    x0 = x[i]
    x1 = x[min(i + 1, last)]
    x2 = x[min(i + 2, last)]
    x3 = x[min(i + 3, last)]
    n0 = _squared_norm(x0)
    n1 = _squared_norm(x1)
    n2 = _squared_norm(x2)
    n3 = _squared_norm(x3)
    for t in range(len(tiles)):
        s0 = s1 = s2 = s3 = zeros(x)
        for c in range(d):
            z = load(tiles, (t, c, 0))
            s0 += z * x0[c]
            s1 += z * x1[c]
            s2 += z * x2[c]
            s3 += z * x3[c]
        z_norms = load(tiles, (t, d, 0))
        s0 = z_norms + n0 - 2.0 * s0
        s1 = z_norms + n1 - 2.0 * s1
        s2 = z_norms + n2 - 2.0 * s2
        s3 = z_norms + n3 - 2.0 * s3
        store(k, (t, 0, 0), s0)
        store(k, (t, 1, 0), s1)
        store(k, (t, 2, 0), s2)
        store(k, (t, 3, 0), s3)
        close = any_at_most(s0, share * n0) | any_at_most(s1, share * n1)
        if close | any_at_most(s2, share * n2) | any_at_most(s3, share * n3):
            for row, norm in enumerate((n0, n1, n2, n3)):
                if any_at_most(load(k, (t, row, 0)), share * norm):
                    store(k, (t, row, 0), _by_differences(x, min(i + row, last), tiles, t))


@inlined
def _by_differences(x: Array, i: int, tiles: Array, t: int) -> Vector:
    s = zeros(tiles)
    for c in range(x.shape[1]):
        difference = load(tiles, (t, c, 0)) - x[i, c]
        s += difference * difference
    return s


@inlined
def _squared_norm(row: Array) -> float:
    norm = 0.0
    for c in range(len(row)):
        norm += row[c] * row[c]
    return norm
