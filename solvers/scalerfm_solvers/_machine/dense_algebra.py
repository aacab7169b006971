"""Dense float64 algebra on every core, in fixed strips, so that no bit depends on the number of threads.

On a card there are no strips, and torch does the work whole.
"""

import torch
from torch import Tensor

from scalerfm_solvers._machine.threads import over_chunks

_STRIP = 128  # rows of a task: wide enough for BLAS to near its peak, and 16 tasks at 2,000 rows
_PANEL = 256  # columns that a Cholesky factorisation eliminates at a time


def try_cholesky(matrix: Tensor) -> Tensor | None:
    """The lower factor, or None if the matrix is not positive definite. Left-looking, a panel at a time."""
    if not matrix.is_cpu or len(matrix) <= _PANEL:
        factor, failure = torch.linalg.cholesky_ex(matrix)
        return None if failure else torch.as_tensor(factor)
    factor = torch.zeros_like(matrix, memory_format=torch.contiguous_format)
    for first in range(0, len(matrix), _PANEL):
        panel = slice(first, first + _PANEL)
        done = factor[panel, :first]
        if (corner := try_cholesky(matrix[panel, panel].addmm(done, done.T, alpha=-1))) is None:
            return None
        factor[panel, panel] = corner
        _eliminate(matrix[panel.stop :, panel], done, corner, factor[panel.stop :, : panel.stop])
    return factor


def _eliminate(below: Tensor, done: Tensor, corner: Tensor, factor: Tensor) -> None:
    """Fill the last columns of these rows of the factor, which lie under ``corner``."""
    first = done.shape[1]

    def strip(rows: slice) -> None:
        remainder = below[rows].addmm(factor[rows, :first], done.T, alpha=-1)
        factor[rows, first:] = torch.linalg.solve_triangular(corner.T, remainder, upper=True, left=False)

    over_chunks(strip, len(below), _STRIP)


def solve_lower(factor: Tensor, b: Tensor, transpose: bool = False) -> Tensor:
    """L⁻¹ b, or L⁻ᵀ b, for a vector or a matrix b."""
    triangle, columns = factor.T if transpose else factor, b if b.ndim == 2 else b[:, None]

    def solve(part: Tensor) -> Tensor:
        return torch.as_tensor(torch.linalg.solve_triangular(triangle, part, upper=transpose))

    if not b.is_cpu or columns.shape[1] <= _STRIP:
        return solve(columns) if b.ndim == 2 else solve(columns)[:, 0]
    out = b.new_empty(b.shape[::-1]).T
    over_chunks(lambda part: out[:, part].copy_(solve(b[:, part])), b.shape[1], _STRIP)
    return out


def add_lower_gram(out: Tensor, a: Tensor, triangular: bool = False) -> None:
    """Add a'a to the lower triangle of ``out``, and anything to the rest. A lower ``triangular`` a saves two thirds."""
    if not out.is_cpu:
        out.addmm_(a.T, a)
        return

    def strip(part: slice) -> None:
        start, stop = len(out) - part.stop, len(out) - part.start  # the longest first
        nonzero = a[start:] if triangular else a
        out[start:stop, :stop].addmm_(nonzero[:, start:stop].T, nonzero[:, :stop])

    over_chunks(strip, len(out), _STRIP)


def mirrored(lower: Tensor) -> Tensor:
    """The symmetric matrix with this lower triangle, in place."""
    if not lower.is_cpu:
        return lower.tril_().add_(lower.tril(-1).T)

    def strip(rows: slice) -> None:
        lower[rows, rows.stop :] = lower[rows.stop :, rows].T
        corner = lower[rows, rows]
        corner.tril_().add_(corner.tril(-1).T)

    over_chunks(strip, len(lower), _STRIP)
    return lower


def triangle_gram(factor: Tensor) -> Tensor:
    """L'L."""
    add_lower_gram(out := factor.new_zeros(factor.shape), factor, triangular=True)
    return mirrored(out)


def cholesky_inverse(factor: Tensor) -> Tensor:
    """(L L')⁻¹."""
    if not factor.is_cpu:
        return torch.cholesky_inverse(factor)
    inverse = torch.eye(len(factor), dtype=factor.dtype)

    def strip(part: slice) -> None:
        nonzero = inverse[part.start :, part]
        nonzero.copy_(torch.linalg.solve_triangular(factor[part.start :, part.start :], nonzero, upper=False))

    over_chunks(strip, len(factor), _STRIP)
    return triangle_gram(inverse)
