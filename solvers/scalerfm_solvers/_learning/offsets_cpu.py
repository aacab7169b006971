"""The embedded offsets of a batch's neighbours from their queries, and their gradient, compiled.

    z = warps(x) A + Σ table[level],    offsets = z[neighbours] - z[query]

This is half the work of a step of refinement. Each thread takes a fixed chunk of the queries, and
the chunks' gradients are added in order, so the result does not depend on the number of threads.
``d_x`` is the gradient in x.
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
    """(q, k, r) in float32, differentiable in the warps' lines, the factor and the tables.

    Costs q k d r.

    Args:
        x: (n, d) rows.
        levels: (n, c) their levels of c categories.
        members: (q, 1 + k) the places in x of each query, and then of its neighbours.
        warps: The columns, knots and lines of `piecewise_linear`.
        factor: (d, r) A.
        tables: (levels, r) for each of those categories, or for none.
    """
    columns, knots, lines = warps
    # The tables become one, and a level becomes its place there.
    table = torch.cat([factor[:0], *tables])
    firsts = np.array([0, *itertools.accumulate(map(len, tables))][:-1], np.int64)
    places = as_array(levels).take(as_array(members), 0)[..., : len(tables)] + firsts
    fixed = as_array(x), as_array(members), places, as_array(columns), as_array(knots)
    offsets = _Offsets.apply(fixed, lines, factor, table)  # type: ignore[no-untyped-call]
    return torch.as_tensor(offsets)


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
        context.fixed = fixed
        context.trained = lines, factor, table
        context.intermediate = warped, pieces
        return torch.from_numpy(out)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, members, levels, columns, _ = context.fixed
        lines, factor, table = context.trained
        warped, pieces = context.intermediate
        d_offsets = as_array(upstream[0])
        d_z = np.empty((*members.shape, factor.shape[1]), np.float32)
        from_z = np.ascontiguousarray(factor[columns].T)  # takes d_z to the warped columns

        def task(part: slice) -> tuple[Array, Array]:
            d_lines = np.zeros_like(lines)
            d_factor = _backpropagate(
                x,
                members[part],
                columns,
                from_z,
                warped[part],
                pieces[part],
                d_offsets[part],
                d_z[part],
                d_lines,
            )
            return d_lines, d_factor

        by_chunk = over_chunks(task, len(members), _QUERIES_PER_TASK)
        d_lines, d_factor = (sum(parts) for parts in zip(*by_chunk, strict=True))

        # The table can be far larger than a chunk's work, so no chunk has a copy. Instead each
        # thread takes a category, whose rows of the table are its own.
        d_table = np.zeros_like(table)
        over_chunks(lambda part: _scatter(levels, part.start, d_z, d_table), levels.shape[2], 1)
        return None, *map(torch.from_numpy, (d_lines, d_factor, d_table))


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
    """Write the offsets to ``out``. ``warped`` and ``pieces`` are written for the gradient."""
    places = members.ravel()
    size = members.shape[1]  # 1 + k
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
def _backpropagate(
    x: Array,
    members: Array,
    columns: Array,
    from_z: Array,
    warped: Array,
    pieces: Array,
    d_offsets: Array,
    d_z: Array,
    d_lines: Array,
) -> Array:
    """Write the gradients in z and in the lines, and return that in the factor."""
    q, size, r = d_z.shape
    for i in range(q):
        d_z[i, 0] = 0
        for j in range(1, size):
            for c in range(r):
                d_z[i, j, c] = d_offsets[i, j - 1, c]
                d_z[i, 0, c] -= d_offsets[i, j - 1, c]
    flat = d_z.reshape(q * size, r)
    if len(columns):
        d_warped = np.dot(flat, from_z)
        for i, place in enumerate(members.ravel()):
            own = pieces[i // size, i % size]
            for j, column in enumerate(columns):
                d_lines[j, own[j], 0] += d_warped[i, j]
                d_lines[j, own[j], 1] += d_warped[i, j] * x[place, column]
    return np.dot(warped.reshape(q * size, x.shape[1]).T, flat)  # type: ignore[no-any-return]


@compiled
def _scatter(levels: Array, category: int, d_z: Array, d_table: Array) -> None:
    """Add each member's gradient in z to the row of its level of one category."""
    for i in range(d_z.shape[0]):
        for j in range(d_z.shape[1]):
            level = levels[i, j, category]
            for c in range(d_z.shape[2]):
                d_table[level, c] += d_z[i, j, c]
