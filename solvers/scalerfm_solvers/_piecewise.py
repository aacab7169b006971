"""Piecewise linear functions of some columns, differentiable in each piece's slope and intercept."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._simd import Array, as_array, compiled


def piecewise_linear(x: Tensor, columns: Tensor, knots: Tensor, lines: Tensor) -> Tensor:
    """x with each of these (w,) columns mapped through the line of the piece that its value falls in.

    ``knots`` is (w, K) and sorted, with K < 256. ``lines`` is (w, K + 1, 2): an intercept and a slope for each piece.
    """
    if x.is_cpu:
        return torch.as_tensor(_Compiled.apply(x, columns, knots, lines))  # type: ignore[no-untyped-call]
    return dense_piecewise_linear(x, columns, knots, lines)


def dense_piecewise_linear(x: Tensor, columns: Tensor, knots: Tensor, lines: Tensor) -> Tensor:
    """Ordinary torch operations, on any device."""
    values = x[:, columns].T.contiguous()
    piece = torch.searchsorted(knots, values)
    intercepts, slopes = (each.gather(1, piece) for each in lines.unbind(2))
    return x.index_copy(1, columns, torch.addcmul(intercepts, slopes, values).T)


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, columns: Tensor, knots: Tensor, lines: Tensor) -> Tensor:
        out, pieces = x.numpy().copy(), np.empty((len(x), len(columns)), np.uint8)
        _evaluate(as_array(columns), as_array(knots), as_array(lines), pieces, out)
        context.saved = as_array(x), as_array(columns), pieces, lines.shape
        return torch.from_numpy(out)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, columns, pieces, shape = context.saved
        _tally(x, columns, pieces, as_array(upstream[0]), out := np.zeros(shape, x.dtype))
        return None, None, None, torch.from_numpy(out)


@compiled
def _evaluate(columns: Array, knots: Array, lines: Array, pieces: Array, x: Array) -> None:
    """In place. A column at a time, counting the knots below each value is a loop that vectorises."""
    values, counts = np.empty(256, x.dtype), np.empty(256, np.int32)
    for first in range(0, len(x), len(values)):
        block = x[first : first + len(values)]
        for j, column in enumerate(columns):
            for i in range(len(block)):
                values[i], counts[i] = block[i, column], 0
            for knot in knots[j]:
                for i in range(len(block)):
                    counts[i] += values[i] > knot
            for i in range(len(block)):
                pieces[first + i, j] = piece = np.uint8(counts[i])
                block[i, column] = lines[j, piece, 0] + lines[j, piece, 1] * values[i]


@compiled
def _tally(x: Array, columns: Array, pieces: Array, upstream: Array, out: Array) -> None:
    for i in range(len(x)):
        for j, column in enumerate(columns):
            out[j, pieces[i, j], 0] += upstream[i, column]
            out[j, pieces[i, j], 1] += upstream[i, column] * x[i, column]
