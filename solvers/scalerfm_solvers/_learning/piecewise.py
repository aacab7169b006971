"""Piecewise linear functions of some columns, differentiable in the slopes and intercepts."""

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._machine import Array, as_array, compiled

_BLOCK_ROWS = 256  # of one column at a time. Arbitrary, but small enough to stay in cache


def piecewise_linear(x: Tensor, columns: Tensor, knots: Tensor, lines: Tensor) -> Tensor:
    """The (n, d) x, with each of these (w,) columns mapped through the line of its value's piece.

    ``knots`` is (w, K) and sorted, with K < 256 so that a piece's number fits a byte. ``lines`` is
    (w, K + 1, 2): an intercept and a slope for each piece. Costs n w K.
    """
    if not x.is_cpu or x.requires_grad or lines.requires_grad:
        return dense_piecewise_linear(x, columns, knots, lines)
    out = x.numpy().copy()
    pieces = np.empty((len(x), len(columns)), np.uint8)
    evaluate_pieces(as_array(columns), as_array(knots), as_array(lines), pieces, out)
    return torch.from_numpy(out)


def dense_piecewise_linear(x: Tensor, columns: Tensor, knots: Tensor, lines: Tensor) -> Tensor:
    """The same in torch operations, on any device."""
    values = x.T.index_select(0, columns)
    n_columns, n_pieces, _ = lines.shape
    firsts = torch.arange(0, n_columns * n_pieces, n_pieces, device=x.device)
    piece = torch.searchsorted(knots, values).add_(firsts[:, None])
    # A card adds the gradients of `embedding` in one order, unlike those of `gather`.
    intercepts, slopes = torch.nn.functional.embedding(piece, lines.flatten(0, 1)).unbind(2)
    return x.index_copy(1, columns, torch.addcmul(intercepts, slopes, values).T)


@compiled
def evaluate_pieces(columns: Array, knots: Array, lines: Array, pieces: Array, x: Array) -> None:
    """The same in place, with each value's piece written to the (n, w) ``pieces``.

    A column at a time, counting the knots below each value is a loop that vectorises.
    """
    values = np.empty(_BLOCK_ROWS, x.dtype)
    counts = np.empty(_BLOCK_ROWS, np.int32)
    for first in range(0, len(x), _BLOCK_ROWS):
        block = x[first : first + _BLOCK_ROWS]
        for j, column in enumerate(columns):
            for i in range(len(block)):
                values[i] = block[i, column]
                counts[i] = 0
            for knot in knots[j]:
                for i in range(len(block)):
                    counts[i] += values[i] > knot
            for i in range(len(block)):
                piece = np.uint8(counts[i])
                pieces[first + i, j] = piece
                block[i, column] = lines[j, piece, 0] + lines[j, piece, 1] * values[i]
