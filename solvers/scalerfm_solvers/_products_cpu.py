"""Kernel products as fused SIMD loops.

Four rows of x meet the centres a tile at a time, so each loaded column feeds four accumulators. Their four
rows of K stay in cache just long enough to be used.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._distances import fill_squared_distances, tiles_with_norms
from scalerfm_solvers._kernels import KERNELS, vector_slope, vector_value
from scalerfm_solvers._local import Local
from scalerfm_solvers._local_cpu import simd_local
from scalerfm_solvers._simd import (
    Array,
    as_array,
    compiled,
    inlined,
    load,
    store,
    to_tiles,
    total,
    zeros,
)
from scalerfm_solvers._threads import over_chunks

_PAIRS_PER_TASK = 1 << 20
_GRAM_ROWS, _GRAM_PANEL = 4096, 512
_PANEL = 256  # tiles summed in the input's precision before the sum moves to float64
_FLUSH = 256  # likewise for rows, in K'(K v)
_WIDE, _WIDE_PANEL = 12, 32  # from this many columns of v on, the lanes take columns and not centres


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
        strips = _strips(v.to(x.dtype), tiles)
        out = np.zeros((len(x), len(strips) * strips.shape[2]))
        chunk = max(_chunk(len(z)), 128)  # enough rows to repay fetching each panel of v
        over_chunks(lambda rows: _matmul_wide(code, xs[rows], tiles, strips, out[rows]), len(x), chunk)
        return torch.from_numpy(out)[:, : v.shape[1]]

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        xs, tiles, code = as_array(x), tiles_with_norms(z), KERNELS.index(self.kernel)
        vs, ys, ws = (to_tiles(as_array(v.to(x.dtype)[:, None])), as_array(y.double()), as_array(weight.double()))
        parts = over_chunks(lambda rows: _normal(code, xs[rows], tiles, vs, ys[rows], ws[rows]), len(x), _chunk(len(z)))
        return torch.from_numpy(sum((part[: len(z)] for part in parts), np.zeros(len(z))))

    def gram(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        out, panels = np.zeros((len(z), len(z))), [slice(j, j + _GRAM_PANEL) for j in range(0, len(z), _GRAM_PANEL)]
        blocks = [(a, b) for a in panels for b in panels if b.start <= a.start]  # the lower triangle is enough

        def add(k: Array, task: slice) -> None:
            a, b = blocks[task.start]
            out[a, b] += k[:, a].T @ k[:, b]

        for rows, weights in zip(x.split(_GRAM_ROWS), weight.split(_GRAM_ROWS), strict=True):
            k = self.matrix(rows.double(), z.double()).numpy()
            k *= np.sqrt(as_array(weights))[:, None]
            over_chunks(functools.partial(add, k), len(blocks), 1)
        return torch.from_numpy(np.tril(out) + np.tril(out, -1).T)

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        xs, tiles, code = as_array(x), tiles_with_norms(z), KERNELS.index(self.kernel)
        vs, out = to_tiles(as_array(v.to(x.dtype)[:, None])), np.zeros(x.shape)
        over_chunks(lambda rows: _gradient(code, xs[rows], tiles, vs, out[rows]), len(x), _chunk(len(z)))
        return torch.from_numpy(out)

    def local(self, offsets: Tensor, noise: Tensor, y: Tensor) -> Local:
        return simd_local(self.kernel, offsets, noise, y)


def _chunk(centres: int) -> int:
    return 4 * max(1, _PAIRS_PER_TASK // max(centres, 1) // 4)


def _strips(v: Tensor, tiles: Array) -> Array:
    """The columns of v in zero-padded strips, two vectors wide: (strips, centres, 2 · lanes)."""
    rows, width = tiles.shape[0] * tiles.shape[2], 2 * tiles.shape[2]
    padded = torch.nn.functional.pad(v, (0, -v.shape[1] % width, 0, rows - len(v)))
    return as_array(padded.reshape(rows, padded.shape[1] // width, width).transpose(0, 1).contiguous())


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
def _matmul_wide(kernel: int, x: Array, tiles: Array, strips: Array, out: Array) -> None:
    lanes = tiles.shape[2]
    k, sums = np.empty((_WIDE_PANEL, 4, lanes), x.dtype), np.empty((4, 2 * lanes), x.dtype)
    for first in range(0, len(tiles), _WIDE_PANEL):
        panel = tiles[first : first + _WIDE_PANEL]
        for i in range(0, len(x), 4):
            _fill(kernel, False, x, i, panel, k)
            for strip in range(len(strips)):
                _strip_dots(k[: len(panel)], strips[strip, first * lanes :], sums)
                for row in range(min(4, len(x) - i)):
                    for column in range(2 * lanes):
                        out[i + row, 2 * lanes * strip + column] += sums[row, column]


@inlined
def _strip_dots(k: Array, strip: Array, sums: Array) -> None:
    """Four rows of K times a strip of v, in eight accumulators."""
    lanes = k.shape[2]
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zeros(k)
    for t in range(len(k)):
        for lane in range(lanes):
            a, b = load(strip, (t * lanes + lane, 0)), load(strip, (t * lanes + lane, lanes))
            k0, k1, k2, k3 = k[t, 0, lane], k[t, 1, lane], k[t, 2, lane], k[t, 3, lane]
            a0, a1, a2, a3 = a0 + k0 * a, a1 + k1 * a, a2 + k2 * a, a3 + k3 * a
            b0, b1, b2, b3 = b0 + k0 * b, b1 + k1 * b, b2 + k2 * b, b3 + k3 * b
    for row, (left, right) in enumerate(((a0, b0), (a1, b1), (a2, b2), (a3, b3))):
        store(sums, (row, 0), left)
        store(sums, (row, lanes), right)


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
