"""EigenPro (Ma and Belkin, 2019): minibatch steps on (K + N) α = y, with the top of the spectrum flattened.

The system is first scaled to a unit diagonal. The top q eigenpairs (λ, V) of a subsample S of s rows then give
the step for a batch B with residual g:

    α_B += η g,    α_S -= V diag((1 - λ_q₊₁ / λ) / λ) V' A(S, B) η g.

What remains of A has diagonal β and top eigenvalue λ_q₊₁ / s a row. Batches of m = β s / λ_q₊₁ rows are then
the largest that lose nothing, and η = 1 / (β + (m - 1) λ_q₊₁ / s). Here each row has its own β, so that one
outlier does not slow all the others. An epoch costs n² kernel evaluations, and counts as one step.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from scalerfm_solvers._linear.solution import Solution, require_finite
from scalerfm_solvers._linear.system import KernelSystem, in_enough_precision

_SAMPLE_ROWS, _RANK = 2_000, 400
_MEMORY = 20  # epochs that Anderson's extrapolation draws on


@dataclass(frozen=True)
class _Spectrum:
    scale: Tensor  # (n,) takes A to a unit diagonal
    sample: Tensor  # (s,)
    vectors: Tensor  # (s, q) V
    damping: Tensor  # (q,)
    features: Tensor  # (n, q) A(·, S) V
    batch_rows: int
    rates: Tensor  # (n,) η

    @classmethod
    def of(cls, system: KernelSystem, generator: torch.Generator) -> Self:
        n, products, scale = len(system), system.products, (1 + system.noise).rsqrt()
        order, z = torch.randperm(n, generator=generator).to(scale.device), system.z.double()
        sample = order[:_SAMPLE_ROWS]

        def block(rows: Tensor, columns: Tensor) -> Tensor:
            noise = (rows[:, None] == columns) * system.noise[columns]
            return scale[rows, None] * (products.matrix(z[rows], z[columns]) + noise) * scale[columns]

        values, vectors = (each.flip(-1) for each in torch.linalg.eigh(block(sample, sample)))
        q = min(_RANK, len(sample) // 4, int((values > 1e-6 * values[0]).sum()) - 1)
        vectors, damping = vectors[:, :q], (1 - values[q] / values[:q]) / values[:q]
        features = torch.cat([block(rows, sample) @ vectors for rows in torch.arange(n, device=z.device).split(2_048)])
        diagonal = (1 - features.square() @ damping).clamp_min(1e-12)

        # The sample flatters its own eigenvectors, so the top of what remains is measured on other rows.
        others = order[-_SAMPLE_ROWS:]
        remainder = block(others, others).addmm_(features[others] * damping, features[others].T, alpha=-1)
        top = _top_eigenvalue(remainder, generator) / len(others)
        batch_rows = min(n, max(16, int(diagonal.mean() / top)))
        return cls(scale, sample, vectors, damping, features, batch_rows, 1 / (diagonal + (batch_rows - 1) * top))


def solve_eigenpro(
    system: KernelSystem, y: Tensor, tolerance: float, max_steps: int, start: Tensor | None, seed: int
) -> Solution:
    """For y of shape (n, 1), to |y - A α| ≤ tolerance · |y|.

    The batches are the same in every epoch. That makes an epoch one fixed affine map, whose slow directions
    Anderson's (1965) extrapolation removes.
    """
    generator = torch.Generator().manual_seed(seed)
    spectrum = _Spectrum.of(system, generator)
    batches = torch.randperm(len(system), generator=generator).to(y.device).split(spectrum.batch_rows)
    norm = max(float(y.norm()), 1e-300)

    def attempt(system: KernelSystem, steps: int, start: Tensor | None) -> Solution:
        def true_residual(alpha: Tensor) -> float:
            return require_finite(float((y - system.multiply(alpha)).norm()) / norm)

        alpha = y * 0 if start is None or true_residual(start) > 1 else start
        ends, residuals, history, target = list[Tensor](), list[Tensor](), list[float](), tolerance
        while len(history) < steps:
            end, residual = _epoch(system, spectrum, batches, y, alpha)
            ends, residuals = [*ends[-_MEMORY:], end], [*residuals[-_MEMORY:], residual]
            alpha, estimate = _extrapolate(torch.cat(ends, 1), torch.cat(residuals, 1))
            history.append(require_finite(estimate / norm))
            if history[-1] <= target:
                if (error := true_residual(alpha)) <= tolerance:
                    return Solution(alpha, "converged", len(history), error, tuple(history))
                target = history[-1] * tolerance / error
            if (len(history) > 2 * _MEMORY and history[-1] > 0.9 * history[-2 * _MEMORY]) or target < tolerance / 100:
                break
        status = "max_steps" if len(history) == steps else "stalled"
        return Solution(alpha, status, len(history), true_residual(alpha), tuple(history))

    return in_enough_precision(attempt, system, max_steps, start)


def _epoch(
    system: KernelSystem, spectrum: _Spectrum, batches: tuple[Tensor, ...], y: Tensor, alpha: Tensor
) -> tuple[Tensor, Tensor]:
    """α after one pass, and each row's residual at the moment of its step."""
    alpha, residual, z, scale = alpha.clone(), torch.empty_like(y), system.z, spectrum.scale[:, None]
    for rows in batches:
        residual[rows] = y[rows] - system.products.matmul(z[rows], z, alpha) - system.noise[rows, None] * alpha[rows]
        step = spectrum.rates[rows, None] * scale[rows] * residual[rows]
        alpha[rows] += scale[rows] * step
        correction = spectrum.vectors @ (spectrum.damping[:, None] * (spectrum.features[rows].T @ step))
        alpha[spectrum.sample] -= scale[spectrum.sample] * correction
    return alpha, residual


def _extrapolate(ends: Tensor, residuals: Tensor) -> tuple[Tensor, float]:
    """The affine combination of the epochs whose residual is least, and that residual's norm."""
    last, changes = residuals[:, -1:], residuals[:, :-1] - residuals[:, -1:]
    if not changes.shape[1]:
        return ends, float(last.norm())
    # Only the host has a driver for columns that depend on each other.
    mix = torch.linalg.lstsq(changes.cpu(), -last.cpu(), rcond=1e-10, driver="gelsd").solution.to(ends)
    return ends[:, -1:] + (ends[:, :-1] - ends[:, -1:]) @ mix, float((last + changes @ mix).norm())


def _top_eigenvalue(matrix: Tensor, generator: torch.Generator) -> float:
    vector = torch.randn(len(matrix), dtype=matrix.dtype, generator=generator).to(matrix)
    for _ in range(20):
        vector = matrix @ (vector / vector.norm())
    return max(float(vector.norm()), 1e-12)
