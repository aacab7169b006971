"""Kernel products as fused SIMD loops.

Four rows of x meet the centres a tile at a time, so each loaded column feeds four accumulators.
Their four rows of K stay in cache just long enough to be used. Threads take chunks of rows whose
size does not depend on their number, so neither does any bit of a result.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._kernels.cpu.distances import fill_squared_distances, tiles_with_norms
from scalerfm_solvers._kernels.profiles import kernel_code, vector_slope, vector_value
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

_PAIRS_PER_TASK = 1 << 20  # about a millisecond of one core
_GRAM_ROWS = 4_096  # of K, held at a time: arbitrary
_PANEL = 256  # tiles summed in the input's precision before the sum moves to float64: arbitrary
_FLUSH = 256  # likewise for rows, in K'(K v)
_MANY_SIDES = 12  # from this many columns of v on, blocks of K go through BLAS: arbitrary
_BLAS_ROWS = 256  # of such a block: arbitrary
_BLAS_COLUMNS = 512  # likewise, but it must be whole tiles
_CACHED_ROWS = 48  # whole rows of K that stay in cache between two products: arbitrary
# What `_fill` writes. For Python's own True and False, Numba would compile it once each.
_VALUES, _SLOPES = np.False_, np.True_


@dataclass(frozen=True)
class CpuProducts:
    """A `Backend` for the host. The kernel is evaluated in the dtype of x."""

    kernel: str

    def matrix(self, x: Tensor, z: Tensor) -> Tensor:
        code, points, tiles = self._operands(x, z)
        out = np.empty((len(x), len(z)), points.dtype)

        def task(rows: slice) -> None:
            _matrix(code, points[rows], tiles, out[rows])

        over_chunks(task, len(x), _task_rows(8 * len(z)))
        return torch.from_numpy(out)

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        if v.shape[1] >= _MANY_SIDES:
            return self._matmul_by_blas(x, z, v)
        code, points, tiles = self._operands(x, z)
        v_tiles = to_tiles(as_array(v.to(x.dtype)))
        out = np.zeros((len(x), v.shape[1]))

        def task(rows: slice) -> None:
            _matmul(code, points[rows], tiles, v_tiles, out[rows])

        over_chunks(task, len(x), _task_rows(len(z)))
        return torch.from_numpy(out)

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        code, points, tiles = self._operands(x, z)
        v_tiles = to_tiles(as_array(v.to(x.dtype)[:, None]))
        targets = as_array(y.double())
        weights = as_array(weight.double())

        def task(rows: slice) -> Array:
            padded = _normal(code, points[rows], tiles, v_tiles, targets[rows], weights[rows])
            return padded[: len(z)]

        parts = over_chunks(task, len(x), _task_rows(len(z)))
        return torch.from_numpy(sum(parts, np.zeros(len(z))))

    def normal_of_several(
        self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor
    ) -> Tensor:
        """Each block of K serves both products, through BLAS."""
        code, points, tiles = self._operands(x, z)
        sides = as_array(v.to(x.dtype))
        targets = as_array(y.double())
        weights = as_array(weight.double())[:, None]

        def task(rows: slice) -> Array:
            out = np.zeros(sides.shape[::-1])
            for first in range(rows.start, rows.stop, _CACHED_ROWS):
                block = slice(first, min(first + _CACHED_ROWS, rows.stop))
                k = np.empty((block.stop - first, len(z)), points.dtype)
                _matrix(code, points[block], tiles, k)
                misfit = weights[block] * (k @ sides - targets[block])
                out += misfit.T.astype(k.dtype) @ k
            return out

        parts = over_chunks(task, len(x), _task_rows(len(z) // 4))
        return torch.from_numpy(sum(parts, np.zeros(sides.shape[::-1])).T.copy())

    def gram(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        out = torch.zeros(len(z), len(z), dtype=torch.float64)
        for rows, weights in zip(x.split(_GRAM_ROWS), weight.split(_GRAM_ROWS), strict=True):
            add_lower_gram(out, self._weighted_matrix(rows, z, weights))
        return mirrored(out)

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        code, points, tiles = self._operands(x, z)
        v_tiles = to_tiles(as_array(v.to(x.dtype)[:, None]))
        out = np.zeros(x.shape)

        def task(rows: slice) -> None:
            _gradient(code, points[rows], tiles, v_tiles, out[rows])

        over_chunks(task, len(x), _task_rows(len(z)))
        return torch.from_numpy(out)

    def _operands(self, x: Tensor, z: Tensor) -> tuple[int, Array, Array]:
        """The kernel, x and z as the compiled loops take them."""
        return kernel_code(self.kernel), as_array(x), tiles_with_norms(z)

    def _weighted_matrix(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        """diag(√weight) K, in float64."""
        return self.matrix(x.double(), z.double()).mul_(weight.sqrt()[:, None])

    def _matmul_by_blas(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        """A fused loop over many columns of v runs out of registers on AVX2."""
        code, points, tiles = self._operands(x, z)
        lanes = tiles.shape[2]
        sides = as_array(v.to(x.dtype))
        out = np.zeros((len(x), v.shape[1]))

        def task(rows: slice) -> None:
            for first in range(0, len(z), _BLAS_COLUMNS):
                last = first + _BLAS_COLUMNS
                values = sides[first:last]
                k = np.empty((rows.stop - rows.start, len(values)), points.dtype)
                _matrix(code, points[rows], tiles[first // lanes : last // lanes], k)
                out[rows] += k @ values

        over_chunks(task, len(x), _BLAS_ROWS)
        return torch.from_numpy(out)


def _task_rows(pairs_per_row: int) -> int:
    """A multiple of four, since the loops take four rows at a time."""
    return 4 * max(1, _PAIRS_PER_TASK // max(pairs_per_row, 1) // 4)


@compiled
def _fill(kernel: int, slopes: np.bool_, x: Array, i: int, tiles: Array, k: Array) -> None:
    """Put the kernel's values, or its slopes, for rows i to i + 3 into k (tiles, 4, lanes)."""
    fill_squared_distances(x, i, tiles, k)
    for t in range(len(tiles)):
        for row in range(4):
            s = load(k, (t, row, 0))
            store(k, (t, row, 0), vector_slope(kernel, s) if slopes else vector_value(kernel, s))


@inlined
def _dots(k: Array, v: Array, column: int) -> tuple[float, float, float, float]:
    """Each of the four rows in k, times one column of the tiled v."""
    s0 = s1 = s2 = s3 = zeros(k)
    for t in range(len(v)):
        side = load(v, (t, column, 0))
        s0 += side * load(k, (t, 0, 0))
        s1 += side * load(k, (t, 1, 0))
        s2 += side * load(k, (t, 2, 0))
        s3 += side * load(k, (t, 3, 0))
    return total(s0), total(s1), total(s2), total(s3)


@compiled
def _matrix(kernel: int, x: Array, tiles: Array, out: Array) -> None:
    """Write K to out (n, m)."""
    lanes = tiles.shape[2]
    whole = out.shape[1] // lanes
    k = np.empty((len(tiles), 4, lanes), x.dtype)
    for i in range(0, len(x), 4):
        _fill(kernel, _VALUES, x, i, tiles, k)
        for row in range(min(4, len(x) - i)):
            for t in range(whole):
                store(out, (i + row, t * lanes), load(k, (t, row, 0)))
            for j in range(whole * lanes, out.shape[1]):
                out[i + row, j] = k[whole, row, j % lanes]


@compiled
def _matmul(kernel: int, x: Array, tiles: Array, v: Array, out: Array) -> None:
    """Add K v to out (n, t). v is tiled as z is."""
    k = np.empty((_PANEL, 4, tiles.shape[2]), x.dtype)
    for first in range(0, len(tiles), _PANEL):
        panel = tiles[first : first + _PANEL]
        values = v[first : first + _PANEL]
        for i in range(0, len(x), 4):
            _fill(kernel, _VALUES, x, i, panel, k)
            for column in range(v.shape[1]):
                sums = _dots(k, values, column)
                for row in range(min(4, len(x) - i)):
                    out[i + row, column] += sums[row]


@compiled
def _normal(kernel: int, x: Array, tiles: Array, v: Array, y: Array, weight: Array) -> Array:
    """K'u for u = weight · (K v - y), padded to whole tiles. Each row of K serves both products."""
    lanes = tiles.shape[2]
    k = np.empty((len(tiles), 4, lanes), x.dtype)
    u = np.empty(4, x.dtype)
    out = np.zeros(len(tiles) * lanes)
    for first in range(0, len(x), _FLUSH):
        partial = np.zeros(len(out), x.dtype)
        for i in range(first, min(first + _FLUSH, len(x)), 4):
            _fill(kernel, _VALUES, x, i, tiles, k)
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
    """Add Σⱼ vⱼ slope(xᵢ, zⱼ) (xᵢ - zⱼ) to out (n, d)."""
    d = x.shape[1]
    lanes = tiles.shape[2]
    k = np.empty((_PANEL, 4, lanes), x.dtype)
    pull = np.empty((d, lanes), x.dtype)
    for first in range(0, len(tiles), _PANEL):
        panel = tiles[first : first + _PANEL]
        for i in range(0, len(x), 4):
            _fill(kernel, _SLOPES, x, i, panel, k)
            for row in range(min(4, len(x) - i)):
                pull[:] = 0
                for t in range(len(panel)):
                    force = load(k, (t, row, 0)) * load(v, (first + t, 0, 0))
                    for c in range(d):
                        step = force * (x[i + row, c] - load(panel, (t, c, 0)))
                        store(pull, (c, 0), load(pull, (c, 0)) + step)
                for c in range(d):
                    out[i + row, c] += total(load(pull, (c, 0)))
