"""The local GP's steps as SIMD loops.

One k × k factorisation is too small to vectorise well, so each lane takes a query of its own. The
loops then read as the scalar algorithm, and a query's answer does not depend on its batch.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._kernels import KernelSum, kernel_code, vector_slope, vector_value
from scalerfm_solvers._machine import (
    BYTES,
    Array,
    Vector,
    as_array,
    available_threads,
    compiled,
    inlined,
    load,
    over_chunks,
    sqrt,
    store,
    zeros,
)

_LANES = BYTES // 8  # of float64
_QUERIES_PER_TASK = 24  # a batch of refinement then has a task for each of 16 threads


class SimdSteps:
    """`LocalSteps` on the host."""

    def __init__(self, kernel: KernelSum, offsets: Tensor) -> None:
        self._kernel = *_codes_and_edges(kernel.names, kernel.widths), as_array(kernel.shares)
        self._offsets = as_array(offsets)

    def solve(self, noise: Tensor, y: Tensor) -> Tensor:
        sides = np.concatenate([as_array(noise)[..., None], as_array(y)], 2)
        out = np.empty((*noise.shape, 2 * sides.shape[2]))
        self._run(_solve, sides, out)
        return torch.from_numpy(out)

    def pull(self, terms: Tensor) -> tuple[Tensor, Tensor]:
        at_offsets = np.empty_like(self._offsets)
        at_shares = np.empty((len(terms), 1, len(self._kernel[0])))
        self._run(_pull, as_array(terms), at_offsets, at_shares)
        return torch.from_numpy(at_offsets), torch.from_numpy(at_shares.sum((0, 1)))

    def _run(self, loop: Callable[..., None], *arrays: Array) -> None:
        def task(rows: slice) -> None:
            loop(*self._kernel, self._offsets[rows], *(each[rows] for each in arrays))

        q = len(self._offsets)
        over_chunks(task, q, _QUERIES_PER_TASK if available_threads() > 1 else max(q, 1))


@functools.cache
def _codes_and_edges(names: tuple[str, ...], widths: tuple[int, ...]) -> tuple[Array, Array]:
    return np.array([kernel_code(name) for name in names]), np.cumsum([0, *widths])


@inlined
def _interleave(batch: Array, first: int, lanes: Array) -> None:
    """Copy (k, c) matrices from ``batch[first]`` on to (k, c, lanes). Spare lanes repeat one."""
    for i in range(batch.shape[1]):
        for lane in range(_LANES):
            query = min(first + lane, len(batch) - 1)
            for c in range(batch.shape[2]):
                lanes[i, c, lane] = batch[query, i, c]


@inlined
def _deinterleave(lanes: Array, first: int, batch: Array) -> None:
    """The inverse of `_interleave`."""
    for i in range(batch.shape[1]):
        for lane in range(min(_LANES, len(batch) - first)):
            for c in range(batch.shape[2]):
                batch[first + lane, i, c] = lanes[i, c, lane]


@inlined
def _squared_distances(points: Array, i: int, low: int, high: int, out: Array) -> None:
    """From point i to each earlier one, in the columns from low to high.

    They go four at a time, so up to three more places are written.
    """
    for j in range(0, i, 4):
        s0 = s1 = s2 = s3 = zeros(points)
        for c in range(low, high):
            own = load(points, (i, c, 0))
            d0 = own - load(points, (j, c, 0))
            d1 = own - load(points, (j + 1, c, 0))
            d2 = own - load(points, (j + 2, c, 0))
            d3 = own - load(points, (j + 3, c, 0))
            s0 += d0 * d0
            s1 += d1 * d1
            s2 += d2 * d2
            s3 += d3 * d3
        for step, s in enumerate((s0, s1, s2, s3)):
            store(out, (j + step, 0), s)


@compiled
def _solve(
    codes: Array, edges: Array, shares: Array, offsets: Array, sides: Array, out: Array
) -> None:
    """From sides = (noise, y), write out = (L⁻¹k, L⁻¹y, A⁻¹k, A⁻¹y). y has t columns.

    Each kernel of the sum has a code and a share, and reads the columns between two edges.
    """
    k, d = offsets.shape[1:]
    n_sides = sides.shape[2]  # k, and each column of y
    points = np.zeros((k + 4, d, _LANES))  # number k is the query, at the origin
    given = np.empty((k, n_sides, _LANES))
    solved = np.empty((k, 2 * n_sides, _LANES))
    # The rows from k on hold k' and y', so the factorisation does their forward substitution too.
    # The odd width keeps a column from falling into one cache set.
    a = np.zeros((k + n_sides + 3, (k + 3) | 1, _LANES))
    squared = np.empty((k + 3, _LANES))
    for first in range(0, len(offsets), _LANES):
        _interleave(offsets, first, points)
        _interleave(sides, first, given)
        for i in range(k + 1):
            for term, kernel in enumerate(codes):
                _squared_distances(points, i, edges[term], edges[term + 1], squared)
                share = shares[term]
                for j in range(i):
                    entry = share * vector_value(kernel, load(squared, (j, 0)))
                    if term:
                        entry += load(a, (i, j, 0))
                    store(a, (i, j, 0), entry)
        for j in range(k):
            store(a, (j, j, 0), 1.0 + load(given, (j, 0, 0)))
            for side in range(1, n_sides):
                store(a, (k + side, j, 0), load(given, (j, side, 0)))
        _factorise(a, k, k + n_sides)
        for side in range(0, n_sides, 2):
            _substitute_back(a, side, min(side + 1, n_sides - 1), solved)
        _deinterleave(solved, first, out)


@inlined
def _substitute_back(a: Array, one: int, other: int, solved: Array) -> None:
    """Two sides at a time, since each step of one waits for the step before."""
    k = len(solved)
    n_sides = solved.shape[1] // 2
    for j in range(k - 1, -1, -1):
        first = load(a, (k + one, j, 0))
        second = load(a, (k + other, j, 0))
        store(solved, (j, one, 0), first)
        store(solved, (j, other, 0), second)
        for i in range(j + 1, k):
            first -= load(a, (i, j, 0)) * load(solved, (i, n_sides + one, 0))
            second -= load(a, (i, j, 0)) * load(solved, (i, n_sides + other, 0))
        store(solved, (j, n_sides + one, 0), first / load(a, (j, j, 0)))
        store(solved, (j, n_sides + other, 0), second / load(a, (j, j, 0)))


@inlined
def _factorise(a: Array, k: int, n_rows: int) -> None:
    """Cholesky by columns, in place, four rows at a time. The three spare rows stay zero."""
    for j in range(k):
        pivot = load(a, (j, j, 0))
        for c in range(j):
            pivot -= load(a, (j, c, 0)) * load(a, (j, c, 0))
        store(a, (j, j, 0), sqrt(pivot))
        reciprocal = 1.0 / sqrt(pivot)
        for i in range(j + 1, n_rows, 4):
            s0 = load(a, (i, j, 0))
            s1 = load(a, (i + 1, j, 0))
            s2 = load(a, (i + 2, j, 0))
            s3 = load(a, (i + 3, j, 0))
            for c in range(j):
                top = load(a, (j, c, 0))
                s0 -= top * load(a, (i, c, 0))
                s1 -= top * load(a, (i + 1, c, 0))
                s2 -= top * load(a, (i + 2, c, 0))
                s3 -= top * load(a, (i + 3, c, 0))
            store(a, (i, j, 0), s0 * reciprocal)
            store(a, (i + 1, j, 0), s1 * reciprocal)
            store(a, (i + 2, j, 0), s2 * reciprocal)
            store(a, (i + 3, j, 0), s3 * reciprocal)


@inlined
def _symmetric_entry(terms: Array, left: int, right: int, i: int, j: int) -> Vector:
    """Entry (i, j) of a b' + b a', where a and b are these columns of the terms."""
    a_i = load(terms, (i, left, 0))
    b_j = load(terms, (j, right, 0))
    return a_i * b_j + load(terms, (j, left, 0)) * load(terms, (i, right, 0))


@compiled
def _pull(
    codes: Array,
    edges: Array,
    shares: Array,
    offsets: Array,
    terms: Array,
    at_offsets: Array,
    at_shares: Array,
) -> None:
    """The gradients in the offsets and the shares, from terms = (the gradient in k, u, p, w, α).

    Each pair of points adds its entry's gradient · slope · (xᵢ - xⱼ) to i, and takes it from j. It
    adds its entry's gradient · value to each share, unless a lone kernel has it all.
    """
    k, d = offsets.shape[1:]
    points = np.zeros((k + 4, d, _LANES))  # number k is the query, at the origin
    pulls = np.empty((k + 1, d, _LANES))
    sums = np.empty((1, len(codes), _LANES))
    given = np.empty((k, terms.shape[2], _LANES))
    at_entries = np.empty((k, _LANES))
    force = np.empty((k + 3, _LANES))
    for first in range(0, len(offsets), _LANES):
        _interleave(offsets, first, points)
        _interleave(terms, first, given)
        pulls[:] = 0
        sums[:] = 0
        for i in range(k + 1):
            _entry_gradients(given, i, at_entries)
            for term, kernel in enumerate(codes):
                low, high = edges[term], edges[term + 1]
                _squared_distances(points, i, low, high, force)
                if len(codes) > 1:
                    at_share = load(sums, (0, term, 0))
                    for j in range(i):
                        value = vector_value(kernel, load(force, (j, 0)))
                        at_share += load(at_entries, (j, 0)) * value
                    store(sums, (0, term, 0), at_share)
                for j in range(i):
                    slope = shares[term] * vector_slope(kernel, load(force, (j, 0)))
                    store(force, (j, 0), load(at_entries, (j, 0)) * slope)
                for j in range(i):
                    strength = load(force, (j, 0))
                    for c in range(low, high):
                        step = strength * (load(points, (i, c, 0)) - load(points, (j, c, 0)))
                        store(pulls, (i, c, 0), load(pulls, (i, c, 0)) + step)
                        store(pulls, (j, c, 0), load(pulls, (j, c, 0)) - step)
        _deinterleave(pulls, first, at_offsets)
        _deinterleave(sums, first, at_shares)


@inlined
def _entry_gradients(terms: Array, i: int, out: Array) -> None:
    """The gradient in the kernel's entry between point i and each earlier one."""
    n_sides = terms.shape[1] // 2
    for j in range(i):
        if i == len(terms):
            pair = load(terms, (j, 0, 0))
        else:
            pair = _symmetric_entry(terms, 1, n_sides + 1, i, j)  # u and w
            pair += _symmetric_entry(terms, 2, n_sides + 2, i, j)  # p and α
            for side in range(3, n_sides + 1):  # those of any further outputs
                pair += _symmetric_entry(terms, side, n_sides + side, i, j)
        store(out, (j, 0), pair)
