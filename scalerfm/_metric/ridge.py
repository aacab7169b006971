"""Kernel ridge regression: the choice of solver, and the function that comes out."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from scalerfm._metric.embedding import Embedding
from scalerfm._metric.solves import Solve
from scalerfm._runtime import Settings
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._linear import (
    KernelSystem,
    NystromFactors,
    Solution,
    choose_centres,
    nystrom_factors,
    preconditioner,
    solve_cg,
    solve_direct,
    solve_eigenpro,
    solve_falkon,
    solve_nystrom,
)
from scalerfm_solvers._machine import Transient, moved
from scalerfm_solvers._shards import Rows, Shards, cached_for_passes, capped, gather

DIRECT_ROWS = 2_000  # up to here a dense solve is the quicker one, on the host
ON_CENTRES = ("nystrom", "falkon")  # the other solvers take the full kernel


@dataclass(frozen=True)
class KernelRidge(Transient):
    """f(x) = mean + Σⱼ αⱼ k(embedding(x), centreⱼ)."""

    embedding: Embedding
    centres: Tensor
    alpha: Tensor
    mean: float
    solve: Solve

    def predict(self, products: Products, rows: Rows, rough: bool = False) -> Tensor:
        """A ``rough`` answer takes float32 where the rounding, about 2e-7 |α|, stays within 2e-4 of the target's sd."""
        own = self.on(rows.device)
        dtype = torch.float32 if rough and self._survives_float32 else torch.float64
        z = self.embedding(rows).x.to(dtype)
        return self.mean + products.matmul(z, own.centres.to(dtype), own.alpha[:, None])[:, 0]

    @cached_property
    def _survives_float32(self) -> bool:
        return bool(self.alpha.norm() < 1e3)


def ridge_solver(settings: Settings, n_rows: int) -> str:
    if settings.solver != "auto":
        return settings.solver
    return "direct" if n_rows <= settings.rates.dense_rows(DIRECT_ROWS) else "nystrom"


def fit_ridge(
    shards: Shards[Rows],
    embedding: Embedding,
    hyperparameters: Hyperparameters,
    settings: Settings,
    stage: str,
    start: Tensor | None = None,
) -> KernelRidge:
    """Fit to every row of the shards. ``start`` is the α of an earlier fit to the same rows."""
    embedding, solver = embedding.scaled(1 / hyperparameters.lengthscale), ridge_solver(settings, shards.reduce(len))
    embedded = residuals(shards, embedding, hyperparameters.mean)
    if solver in ON_CENTRES:
        factors = factorise(embedded, hyperparameters.ridge, settings)
        centres, solution = factors.centres, solve_on_centres(solver, embedded, factors, settings)
    else:
        rows = gather(embedded).merge_repeats()
        centres, solution = rows.x, solve_in_full(solver, rows, hyperparameters.ridge, settings, start)
    solve = Solve.of(stage, solver, solution, settings.tolerance)
    return KernelRidge(embedding, centres, solution.value, hyperparameters.mean, solve)


def residuals(shards: Shards[Rows], embedding: Embedding, mean: float) -> Shards[Rows]:
    return cached_for_passes(shards.map(lambda rows: replace(embedding(rows), y=rows.y - mean)))


def factorise(
    embedded: Shards[Rows], ridge: float, settings: Settings, gram_rows: Shards[Rows] | None = None
) -> NystromFactors:
    """On a long table, a fiftieth of the rows gives a preconditioner that costs about one pass and saves many."""
    centres = choose_centres(embedded, settings.n_centres, settings.seed("centres"))
    if gram_rows is None and (count := min(embedded.reduce(len) // 50, 50 * len(centres))) > 4 * len(centres):
        gram_rows = capped(embedded, count, settings.seed("gram"))
    weight = embedded.reduce(lambda rows: rows.weight.sum())
    return nystrom_factors(settings.products, centres, ridge, weight, gram_rows)


def solve_on_centres(solver: str, embedded: Shards[Rows], factors: NystromFactors, settings: Settings) -> Solution:
    products, limits = settings.products, (settings.tolerance, settings.max_steps)
    if solver == "nystrom":
        return solve_nystrom(products, embedded, factors, *limits)
    return embedded.runner.call(lambda: solve_falkon(products, gather(embedded), factors, *limits))


def solve_in_full(solver: str, rows: Rows, ridge: float, settings: Settings, start: Tensor | None = None) -> Solution:
    """Solve (K + ridge · W⁻¹) α = y. Only "cg" has steps large enough to share between workers."""
    system = KernelSystem(settings.products, rows.x, ridge / rows.weight, settings.runner, settings.rates)
    if solver == "direct":
        return settings.runner.call(lambda: solve_direct(system.products, rows.x, rows.y, system.noise))
    seed = int(settings.generator("solver").initial_seed())
    problem = (
        rows.y[:, None],
        settings.tolerance,
        settings.max_steps,
        None if start is None else start[:, None].to(rows.y),
    )
    if solver == "eigenpro":
        solution = settings.runner.call(
            lambda: solve_eigenpro(*moved((system, *problem), system.products.device), seed)
        )
    else:
        solution = solve_cg(system, preconditioner(system, settings.preconditioner, seed), *problem)
    return replace(solution, value=solution.value[:, 0])
