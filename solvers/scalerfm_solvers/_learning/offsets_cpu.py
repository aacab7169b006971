"""The embedded offsets of a batch's neighbours from their queries, with their gradient, on every core.

    z = warps(x) A + Σ table[level],    offsets = z[neighbours] - z[query]

This is half the work of a step of refinement. Each thread takes a fixed chunk of the queries, and the chunks'
gradients are added in order, so the result does not depend on the number of threads.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._learning.piecewise import evaluate_pieces
from scalerfm_solvers._machine import Array, as_array, compiled, over_chunks

_QUERIES_PER_TASK = 24  # a batch of refinement then has a task for each of 16 threads


def embedded_offsets(
    x: Tensor,
    levels: Tensor,
    members: Tensor,
    warps: tuple[Tensor, Tensor, Tensor],
    factor: Tensor,
    tables: Sequence[Tensor],
) -> Tensor:
    """(q, k, r) in float32, and differentiable in the warps' lines, the factor and the tables. Costs q k d r.

    Args:
        x: (n, d) rows.
        levels: (n, c) their levels of c categories.
        members: (q, 1 + k) the places in x of each query, and then of its neighbours.
        warps: The columns, knots and lines of `piecewise_linear`.
        factor: (d, r) A.
        tables: (levels, r) for each of those categories, or for none.
    """
    columns, knots, lines = warps
    table = torch.cat([factor[:0], *tables])
    firsts = np.array([0, *itertools.accumulate(map(len, tables))][:-1], np.int64)
    places = as_array(levels).take(as_array(members), 0)[..., : len(tables)] + firsts  # (q, 1 + k, c) in the one table
    fixed = as_array(x), as_array(members), places, as_array(columns), as_array(knots)
    return torch.as_tensor(_Offsets.apply(fixed, lines, factor, table))  # type: ignore[no-untyped-call]


class _Offsets(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, fixed: tuple[Array, ...], *trained: Tensor) -> Tensor:
        x, members, levels, columns, knots = fixed
        lines, factor, table = map(as_array, trained)
        warped = np.empty((*members.shape, x.shape[1]), np.float32)
        pieces = np.empty((*members.shape, len(columns)), np.uint8)
        out = np.empty((len(members), members.shape[1] - 1, factor.shape[1]), np.float32)

        def task(part: slice) -> None:
            _embed(
                x,
                levels[part],
                members[part],
                columns,
                knots,
                lines,
                factor,
                table,
                warped[part],
                pieces[part],
                out[part],
            )

        over_chunks(task, len(members), _QUERIES_PER_TASK)
        context.saved = fixed, (lines, factor, table), warped, pieces
        return torch.from_numpy(out)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, members, levels, columns, _), (lines, factor, table), warped, pieces = context.saved
        at_offsets, at_table = as_array(upstream[0]), np.zeros_like(table)
        at_z = np.empty((*members.shape, factor.shape[1]), np.float32)
        of_columns = np.ascontiguousarray(factor[columns].T)

        def task(part: slice) -> tuple[Array, Array]:
            at_lines = np.zeros_like(lines)
            saved = warped[part], pieces[part]
            return at_lines, _pull(
                x, members[part], columns, of_columns, *saved, at_offsets[part], at_z[part], at_lines
            )

        at_lines, at_factor = (
            sum(parts) for parts in zip(*over_chunks(task, len(members), _QUERIES_PER_TASK), strict=True)
        )
        # The table can be far larger than a chunk's work, so it is shared by categories, whose places differ.
        over_chunks(lambda part: _scatter(levels, part.start, at_z, at_table), levels.shape[2], 1)
        return None, *map(torch.from_numpy, (at_lines, at_factor, at_table))


@compiled
def _embed(
    x: Array,
    levels: Array,
    members: Array,
    columns: Array,
    knots: Array,
    lines: Array,
    factor: Array,
    table: Array,
    warped: Array,
    pieces: Array,
    out: Array,
) -> None:
    places, size = members.ravel(), members.shape[1]
    flat = warped.reshape(len(places), x.shape[1])
    for i, place in enumerate(places):
        for c in range(x.shape[1]):
            flat[i, c] = x[place, c]
    evaluate_pieces(columns, knots, lines, pieces.reshape(len(places), len(columns)), flat)
    z = np.dot(flat, factor)
    for i in range(len(places)):
        for level in levels[i // size, i % size]:
            for c in range(z.shape[1]):
                z[i, c] += table[level, c]
    for q in range(len(out)):
        for j in range(1, size):
            for c in range(z.shape[1]):
                out[q, j - 1, c] = z[q * size + j, c] - z[q * size, c]


@compiled
def _pull(
    x: Array,
    members: Array,
    columns: Array,
    of_columns: Array,
    warped: Array,
    pieces: Array,
    at_offsets: Array,
    at_z: Array,
    at_lines: Array,
) -> Array:
    """Write the gradients in z and in the lines, and return that in the factor."""
    q, size, r = at_z.shape
    for i in range(q):
        at_z[i, 0] = 0
        for j in range(1, size):
            for c in range(r):
                at_z[i, j, c] = at_offsets[i, j - 1, c]
                at_z[i, 0, c] -= at_offsets[i, j - 1, c]
    flat = at_z.reshape(q * size, r)
    if len(columns):
        at_warped = np.dot(flat, of_columns)
        for i, place in enumerate(members.ravel()):
            own = pieces[i // size, i % size]
            for j, column in enumerate(columns):
                at_lines[j, own[j], 0] += at_warped[i, j]
                at_lines[j, own[j], 1] += at_warped[i, j] * x[place, column]
    return np.dot(warped.reshape(q * size, x.shape[1]).T, flat)  # type: ignore[no-any-return]


@compiled
def _scatter(levels: Array, category: int, at_z: Array, at_table: Array) -> None:
    for i in range(at_z.shape[0]):
        for j in range(at_z.shape[1]):
            level = levels[i, j, category]
            for c in range(at_z.shape[2]):
                at_table[level, c] += at_z[i, j, c]
