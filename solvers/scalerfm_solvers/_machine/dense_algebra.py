"""Dense float64 algebra on every core.

On the host, each task takes a strip of fixed size, so that no bit depends on the number of threads.
On a card there are no strips, and torch does the work whole. Costs count multiplications and
additions, and L is an (n, n) lower triangle.
"""

import torch
from torch import Tensor

from scalerfm_solvers._machine import lapack
from scalerfm_solvers._machine.threads import over_chunks

_STRIP = 128  # rows of a task: wide enough for BLAS to near its peak, and 16 tasks at 2,000 rows
_PANEL = 256  # columns that a Cholesky factorisation eliminates at a time; arbitrary
_WHOLE_ROWS = 1_024  # up to here, LAPACK on one thread is about as quick as strips on two


def try_cholesky(matrix: Tensor) -> Tensor | None:
    """L with L L' = A, or None if A is not positive definite. Costs n³ / 3.

    Blocked and left-looking. With p a panel's rows, b the rows below it, and e the earlier columns:

        L[p, p] = cholesky(A[p, p] - L[p, e] L[p, e]')
        L[b, p] = (A[b, p] - L[b, e] L[p, e]') L[p, p]⁻ᵀ
    """
    if not matrix.is_cpu:
        factor, failure = torch.linalg.cholesky_ex(matrix)
        return None if failure else torch.as_tensor(factor)
    if len(matrix) <= _WHOLE_ROWS:
        return lapack.factorise(matrix)
    factor = torch.zeros_like(matrix, memory_format=torch.contiguous_format)
    for first in range(0, len(matrix), _PANEL):
        panel = slice(first, first + _PANEL)
        done = factor[panel, :first]
        corner = try_cholesky(matrix[panel, panel].addmm(done, done.T, alpha=-1))
        if corner is None:
            return None
        factor[panel, panel] = corner
        _eliminate(matrix[panel.stop :, panel], done, corner, factor[panel.stop :, : panel.stop])
    return factor


def _eliminate(below: Tensor, done: Tensor, corner: Tensor, factor: Tensor) -> None:
    """Fill L[b, p], the last columns of ``factor``, from A[b, p], L[p, e] and L[p, p]."""
    first = done.shape[1]

    def strip(rows: slice) -> None:
        remainder = below[rows].addmm(factor[rows, :first], done.T, alpha=-1)
        solved = torch.linalg.solve_triangular(corner.T, remainder, upper=True, left=False)
        factor[rows, first:] = solved

    over_chunks(strip, len(below), _STRIP)


def solve_lower(factor: Tensor, b: Tensor, transpose: bool = False) -> Tensor:
    """L⁻¹ b, or L⁻ᵀ b, for b of shape (n,) or (n, t). Costs n² t."""
    triangle = factor.T if transpose else factor

    def solve(part: Tensor) -> Tensor:
        return torch.as_tensor(torch.linalg.solve_triangular(triangle, part, upper=transpose))

    if b.ndim == 1:
        return solve(b[:, None])[:, 0]
    if not b.is_cpu or b.shape[1] <= _STRIP:
        return solve(b)
    out = b.new_empty(b.shape[::-1]).T  # by columns, as LAPACK returns it
    over_chunks(lambda part: out[:, part].copy_(solve(b[:, part])), b.shape[1], _STRIP)
    return out


def add_lower_gram(out: Tensor, a: Tensor, triangular: bool = False) -> None:
    """Add a'a to the lower triangle of the (n, n) ``out``, and anything to the rest.

    Costs m n² for a of shape (m, n), or n³ / 3 if a is lower ``triangular``.
    """
    if not out.is_cpu:
        out.addmm_(a.T, a)
        return

    def strip(part: slice) -> None:
        # From the bottom up, so that the longest strips start first.
        start = len(out) - part.stop
        stop = len(out) - part.start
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
    """L'L. Costs n³ / 3."""
    out = factor.new_zeros(factor.shape)
    add_lower_gram(out, factor, triangular=True)
    return mirrored(out)


def cholesky_inverse(factor: Tensor) -> Tensor:
    """(L L')⁻¹, as L⁻ᵀ L⁻¹. Costs 2 n³ / 3."""
    if not factor.is_cpu:
        return torch.cholesky_inverse(factor)
    if len(factor) <= _WHOLE_ROWS:
        return mirrored(lapack.lower_inverse(factor))
    inverse = torch.eye(len(factor), dtype=factor.dtype)

    def strip(part: slice) -> None:
        nonzero = inverse[part.start :, part]
        trailing = factor[part.start :, part.start :]
        nonzero.copy_(torch.linalg.solve_triangular(trailing, nonzero, upper=False))

    over_chunks(strip, len(factor), _STRIP)
    return triangle_gram(inverse)
