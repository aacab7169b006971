"""Kernel products as fused SIMD loops.

Four rows of x meet the centres a tile at a time, so each loaded column feeds four accumulators. Their four
rows of K stay in cache just long enough to be used.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._kernels.cpu.distances import fill_squared_distances, tiles_with_norms
from scalerfm_solvers._kernels.profiles import KERNELS, vector_slope, vector_value
from scalerfm_solvers._machine import (
    Array,
    add_lower_gram,
    as_array,
    compiled,
    inlined,
    load,
    mirrored,
    over_chunks,
    store,
    to_tiles,
    total,
    zeros,
)

_PAIRS_PER_TASK = 1 << 20
_GRAM_ROWS = 4_096
_PANEL = 256  # tiles summed in the input's precision before the sum moves to float64
_FLUSH = 256  # likewise for rows, in K'(K v)
_WIDE = 12  # from this many columns of v on, blocks of K go through BLAS
_WIDE_ROWS, _WIDE_PANEL = 256, 512


@dataclass(frozen=True)
class CpuProducts:
    kernel: str

    def matrix(self, x: Tensor, z: Tensor) -> Tensor:
        xs, tiles, code = as_array(x), tiles_with_norms(z), KERNELS.index(self.kernel)
        out = np.empty((len(x), len(z)), xs.dtype)
        over_chunks(lambda rows: _matrix(code, xs[rows], tiles, out[rows]), len(x), _chunk(8 * len(z)))
        return torch.from_numpy(out)

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        xs, tiles, code = as_array(x), tiles_with_norms(z), KERNELS.index(self.kernel)
        if v.shape[1] < _WIDE:
            vs, out = to_tiles(as_array(v.to(x.dtype))), np.zeros((len(x), v.shape[1]))
            over_chunks(lambda rows: _matmul(code, xs[rows], tiles, vs, out[rows]), len(x), _chunk(len(z)))
            return torch.from_numpy(out)
        vs, out, lanes = as_array(v.to(x.dtype)), np.zeros((len(x), v.shape[1])), tiles.shape[2]

        def by_blas(rows: slice) -> None:
            for first in range(0, len(z), _WIDE_PANEL):
                values = vs[first : first + _WIDE_PANEL]
                k = np.empty((rows.stop - rows.start, len(values)), xs.dtype)
                _matrix(code, xs[rows], tiles[first // lanes : (first + _WIDE_PANEL) // lanes], k)
                out[rows] += k @ values

        over_chunks(by_blas, len(x), _WIDE_ROWS)
        return torch.from_numpy(out)

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        xs, tiles, code = as_array(x), tiles_with_norms(z), KERNELS.index(self.kernel)
        vs, ys, ws = (to_tiles(as_array(v.to(x.dtype)[:, None])), as_array(y.double()), as_array(weight.double()))
        parts = over_chunks(lambda rows: _normal(code, xs[rows], tiles, vs, ys[rows], ws[rows]), len(x), _chunk(len(z)))
        return torch.from_numpy(sum((part[: len(z)] for part in parts), np.zeros(len(z))))

    def gram(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        out = torch.zeros(len(z), len(z), dtype=torch.float64)
        for rows, weights in zip(x.split(_GRAM_ROWS), weight.split(_GRAM_ROWS), strict=True):
            add_lower_gram(out, self.matrix(rows.double(), z.double()).mul_(weights.sqrt()[:, None]))
        return mirrored(out)

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        xs, tiles, code = as_array(x), tiles_with_norms(z), KERNELS.index(self.kernel)
        vs, out = to_tiles(as_array(v.to(x.dtype)[:, None])), np.zeros(x.shape)
        over_chunks(lambda rows: _gradient(code, xs[rows], tiles, vs, out[rows]), len(x), _chunk(len(z)))
        return torch.from_numpy(out)


def _chunk(centres: int) -> int:
    return 4 * max(1, _PAIRS_PER_TASK // max(centres, 1) // 4)


@compiled
def _fill(kernel: int, slopes: bool, x: Array, i: int, tiles: Array, k: Array) -> None:
    """Put the kernel's values, or its slopes, for rows i to i + 3 into k, of shape (tiles, 4, lanes)."""
    fill_squared_distances(x, i, tiles, k)
    for t in range(len(tiles)):
        for row in range(4):
            s = load(k, (t, row, 0))
            store(k, (t, row, 0), vector_slope(kernel, s) if slopes else vector_value(kernel, s))


@inlined
def _dots(k: Array, v: Array, column: int) -> tuple[float, float, float, float]:
    s0 = s1 = s2 = s3 = zeros(k)
    for t in range(len(v)):
        a = load(v, (t, column, 0))
        s0, s1 = s0 + a * load(k, (t, 0, 0)), s1 + a * load(k, (t, 1, 0))
        s2, s3 = s2 + a * load(k, (t, 2, 0)), s3 + a * load(k, (t, 3, 0))
    return total(s0), total(s1), total(s2), total(s3)


@compiled
def _matrix(kernel: int, x: Array, tiles: Array, out: Array) -> None:
    lanes = tiles.shape[2]
    whole = out.shape[1] // lanes
    k = np.empty((len(tiles), 4, lanes), x.dtype)
    for i in range(0, len(x), 4):
        _fill(kernel, False, x, i, tiles, k)
        for row in range(min(4, len(x) - i)):
            for t in range(whole):
                store(out, (i + row, t * lanes), load(k, (t, row, 0)))
            for j in range(whole * lanes, out.shape[1]):
                out[i + row, j] = k[whole, row, j % lanes]


@compiled
def _matmul(kernel: int, x: Array, tiles: Array, v: Array, out: Array) -> None:
    k = np.empty((_PANEL, 4, tiles.shape[2]), x.dtype)
    for first in range(0, len(tiles), _PANEL):
        panel, values = tiles[first : first + _PANEL], v[first : first + _PANEL]
        for i in range(0, len(x), 4):
            _fill(kernel, False, x, i, panel, k)
            for column in range(v.shape[1]):
                sums = _dots(k, values, column)
                for row in range(min(4, len(x) - i)):
                    out[i + row, column] += sums[row]


@compiled
def _normal(kernel: int, x: Array, tiles: Array, v: Array, y: Array, weight: Array) -> Array:
    lanes = tiles.shape[2]
    k, u = np.empty((len(tiles), 4, lanes), x.dtype), np.empty(4, x.dtype)
    out = np.zeros(len(tiles) * lanes)
    for first in range(0, len(x), _FLUSH):
        partial = np.zeros(len(out), x.dtype)
        for i in range(first, min(first + _FLUSH, len(x)), 4):
            _fill(kernel, False, x, i, tiles, k)
            fitted = _dots(k, v, 0)
            for row in range(4):
                u[row] = weight[i + row] * (fitted[row] - y[i + row]) if i + row < len(x) else 0.0
            for t in range(len(tiles)):
                running = load(partial, (t * lanes,))
                for row in range(4):
                    running += u[row] * load(k, (t, row, 0))
                store(partial, (t * lanes,), running)
        for j in range(len(out)):
            out[j] += partial[j]
    return out


@compiled
def _gradient(kernel: int, x: Array, tiles: Array, v: Array, out: Array) -> None:
    d, lanes = x.shape[1], tiles.shape[2]
    k, pull = np.empty((_PANEL, 4, lanes), x.dtype), np.empty((d, lanes), x.dtype)
    for first in range(0, len(tiles), _PANEL):
        panel = tiles[first : first + _PANEL]
        for i in range(0, len(x), 4):
            _fill(kernel, True, x, i, panel, k)
            for row in range(min(4, len(x) - i)):
                pull[:] = 0
                for t in range(len(panel)):
                    force = load(k, (t, row, 0)) * load(v, (first + t, 0, 0))
                    for c in range(d):
                        step = force * (x[i + row, c] - load(panel, (t, c, 0)))
                        store(pull, (c, 0), load(pull, (c, 0)) + step)
                for c in range(d):
                    out[i + row, c] += total(load(pull, (c, 0)))
