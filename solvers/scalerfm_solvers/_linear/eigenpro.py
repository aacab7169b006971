"""EigenPro (Ma and Belkin, 2019): minibatch steps on (K + N) α = y, with a flattened spectrum.

The system A is first scaled to a unit diagonal. The top q eigenpairs (λ, V) of a subsample S of s
rows then give the step for a batch B with residual g:

    α_B += η g,    α_S -= V diag((1 - λ_q₊₁ / λ) / λ) V' A(S, B) η g.

What remains of A has diagonal β and top eigenvalue λ_q₊₁ / s a row. Batches of m = β s / λ_q₊₁ rows
are then the largest that lose nothing, and η = 1 / (β + (m - 1) λ_q₊₁ / s). Here each row has its
own β, so that one outlier does not slow all the others.

An epoch costs n² kernel evaluations, and counts as one step.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from scalerfm_solvers._linear.solution import LEAST_NORM, Solution, Status, require_finite
from scalerfm_solvers._linear.system import KernelSystem, in_enough_precision

# These values are arbitrary. They change the steps of a solve, and not its answer.
_SAMPLE_ROWS = 2_000  # s
_MOST_RANK = 400  # q, which is also at most s / 4
_LEAST_EIGENVALUE = 1e-6  # that is flattened, as a share of the largest
_LEAST_BATCH = 16  # rows
_ROWS_AT_ONCE = 2_048  # of A(·, S)
_POWER_STEPS = 20  # towards the top eigenvalue of what remains
_MEMORY = 20  # earlier epochs that Anderson's extrapolation draws on
_PATIENCE = 2 * _MEMORY  # epochs in which the residual must fall by a tenth, or the solve stalls
_MOST_OPTIMISM = 100  # so does a true residual of this many times the epochs' estimate


@dataclass(frozen=True)
class _Preconditioner:
    scale: Tensor  # (n,) takes A to a unit diagonal
    sample: Tensor  # (s,) S
    vectors: Tensor  # (s, q) V
    damping: Tensor  # (q,) (1 - λ_q₊₁ / λ) / λ
    features: Tensor  # (n, q) A(·, S) V
    batch_rows: int  # m
    rates: Tensor  # (n,) η

    @classmethod
    def build(cls, system: KernelSystem, generator: torch.Generator) -> Self:
        """Costs s³ + n s q."""
        n = len(system)
        z = system.z.double()
        scale = (1 + system.noise).rsqrt()
        order = torch.randperm(n, generator=generator).to(z.device)
        sample = order[:_SAMPLE_ROWS]

        def block(rows: Tensor, columns: Tensor) -> Tensor:
            """Of the scaled A."""
            noise = (rows[:, None] == columns) * system.noise[columns]
            entries = system.products.matrix(z[rows], z[columns]).add_(noise)
            return scale[rows, None] * entries * scale[columns]

        vectors, damping = _top_of_spectrum(block(sample, sample))
        row_blocks = torch.arange(n, device=z.device).split(_ROWS_AT_ONCE)
        features = torch.cat([block(rows, sample) @ vectors for rows in row_blocks])
        diagonal = (1 - features.square() @ damping).clamp_min(1e-12)  # β

        # The sample flatters its own eigenvectors, so what remains is measured on other rows.
        others = order[-_SAMPLE_ROWS:]
        remainder = block(others, others)
        remainder.addmm_(features[others] * damping, features[others].T, alpha=-1)
        top = _top_eigenvalue(remainder, generator) / len(others)

        batch_rows = min(n, max(_LEAST_BATCH, int(diagonal.mean() / top)))
        rates = 1 / (diagonal + (batch_rows - 1) * top)
        return cls(scale, sample, vectors, damping, features, batch_rows, rates)


def solve_eigenpro(
    system: KernelSystem,
    y: Tensor,
    tolerance: float,
    max_steps: int,
    start: Tensor | None,
    seed: int,
) -> Solution:
    """For y of shape (n, 1), to |y - A α| ≤ tolerance · |y|.

    The batches are the same in every epoch. That makes an epoch one fixed affine map, whose slow
    directions Anderson's (1965) extrapolation removes.
    """
    generator = torch.Generator().manual_seed(seed)
    preconditioner = _Preconditioner.build(system, generator)
    order = torch.randperm(len(system), generator=generator).to(y.device)
    batches = order.split(preconditioner.batch_rows)
    norm = max(float(y.norm()), LEAST_NORM)

    def attempt(system: KernelSystem, steps: int, start: Tensor | None) -> Solution:
        def true_residual(alpha: Tensor) -> float:
            return require_finite(float((y - system.multiply(alpha)).norm()) / norm)

        alpha = y * 0 if start is None or true_residual(start) > 1 else start
        ends: list[Tensor] = []
        residuals: list[Tensor] = []
        history: list[float] = []
        target = tolerance  # for the estimate, which is free. The true residual costs an epoch
        while len(history) < steps:
            end, residual = _epoch(system, preconditioner, batches, y, alpha)
            ends = [*ends[-_MEMORY:], end]
            residuals = [*residuals[-_MEMORY:], residual]
            alpha, estimate = _extrapolate(torch.cat(ends, 1), torch.cat(residuals, 1))
            history.append(require_finite(estimate / norm))

            if history[-1] <= target:
                error = true_residual(alpha)
                if error <= tolerance:
                    return Solution(alpha, "converged", len(history), error, tuple(history))
                target = history[-1] * tolerance / error
            no_progress = len(history) > _PATIENCE and history[-1] > 0.9 * history[-_PATIENCE]
            if no_progress or target < tolerance / _MOST_OPTIMISM:
                break
        status: Status = "max_steps" if len(history) == steps else "stalled"
        return Solution(alpha, status, len(history), true_residual(alpha), tuple(history))

    return in_enough_precision(attempt, system, max_steps, start)


def _epoch(
    system: KernelSystem,
    preconditioner: _Preconditioner,
    batches: tuple[Tensor, ...],
    y: Tensor,
    alpha: Tensor,
) -> tuple[Tensor, Tensor]:
    """α after one pass, and each row's residual at the moment of its step."""
    alpha = alpha.clone()
    residual = torch.empty_like(y)
    scale = preconditioner.scale[:, None]
    sample = preconditioner.sample
    for rows in batches:
        fitted = system.products.matmul(system.z[rows], system.z, alpha)
        residual[rows] = y[rows] - fitted - system.noise[rows, None] * alpha[rows]
        step = preconditioner.rates[rows, None] * scale[rows] * residual[rows]
        alpha[rows] += scale[rows] * step

        along_top = preconditioner.features[rows].T @ step
        correction = preconditioner.vectors @ (preconditioner.damping[:, None] * along_top)
        alpha[sample] -= scale[sample] * correction
    return alpha, residual


def _extrapolate(ends: Tensor, residuals: Tensor) -> tuple[Tensor, float]:
    """The affine combination of the epochs (the columns) with the least residual, and its norm."""
    last = residuals[:, -1:]
    changes = residuals[:, :-1] - last
    if not changes.shape[1]:
        return ends, float(last.norm())
    # Only the host has a driver for columns that depend on each other.
    fit = torch.linalg.lstsq(changes.cpu(), -last.cpu(), rcond=1e-10, driver="gelsd")
    mix = fit.solution.to(ends)
    latest = ends[:, -1:]
    return latest + (ends[:, :-1] - latest) @ mix, float((last + changes @ mix).norm())


def _top_of_spectrum(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """V, and the damping that brings each of its eigenvalues down to λ_q₊₁."""
    values, vectors = (each.flip(-1) for each in torch.linalg.eigh(matrix))
    n_clear = int((values > _LEAST_EIGENVALUE * values[0]).sum())
    q = min(_MOST_RANK, len(values) // 4, n_clear - 1)
    return vectors[:, :q], (1 - values[q] / values[:q]) / values[:q]


def _top_eigenvalue(matrix: Tensor, generator: torch.Generator) -> float:
    """By the power method."""
    vector = torch.randn(len(matrix), dtype=matrix.dtype, generator=generator).to(matrix)
    for _ in range(_POWER_STEPS):
        vector = matrix @ (vector / vector.norm())
    return max(float(vector.norm()), 1e-12)
