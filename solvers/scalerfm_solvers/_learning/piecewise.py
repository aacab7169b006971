"""Piecewise linear functions of some columns, differentiable in each piece's slope and intercept."""

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._machine import Array, as_array, compiled


def piecewise_linear(x: Tensor, columns: Tensor, knots: Tensor, lines: Tensor) -> Tensor:
    """x with each of these (w,) columns mapped through the line of the piece that its value falls in.

    ``knots`` is (w, K) and sorted, with K < 256. ``lines`` is (w, K + 1, 2): an intercept and a slope for each piece.
    """
    if not x.is_cpu or lines.requires_grad:
        return dense_piecewise_linear(x, columns, knots, lines)
    out, pieces = x.numpy().copy(), np.empty((len(x), len(columns)), np.uint8)
    evaluate_pieces(as_array(columns), as_array(knots), as_array(lines), pieces, out)
    return torch.from_numpy(out)


def dense_piecewise_linear(x: Tensor, columns: Tensor, knots: Tensor, lines: Tensor) -> Tensor:
    """Torch operations, on any device. A card adds the gradients of `embedding` in one order, unlike `gather`'s."""
    values = x.T.index_select(0, columns)
    firsts = torch.arange(0, lines.shape[:2].numel(), lines.shape[1], device=x.device)
    piece = torch.searchsorted(knots, values).add_(firsts[:, None])
    intercepts, slopes = torch.nn.functional.embedding(piece, lines.flatten(0, 1)).unbind(2)
    return x.index_copy(1, columns, torch.addcmul(intercepts, slopes, values).T)


@compiled
def evaluate_pieces(columns: Array, knots: Array, lines: Array, pieces: Array, x: Array) -> None:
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
