"""Kernel ridge regression: the choice of solver, and the function that comes out.

With weights W, the full kernel's solvers take (K + ridge · W⁻¹) α = y, at n² a step or n³ / 3
directly. The others restrict f to m centres, at n m a step (Rudi, Carratino and Rosasco, 2017).
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from scalerfm._metric.embedding import Embedding
from scalerfm._metric.options import SolverOptions
from scalerfm._metric.solves import Solve
from scalerfm._runtime import Context
from scalerfm_solvers._kernels import Products, Rates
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
# float32 rounds a prediction by about 2e-7 |α|. Up to this |α|, that is 2e-4 of the target's sd.
_MOST_FLOAT32_NORM = 1e3


@dataclass(frozen=True)
class KernelRidge(Transient):
    """f(x) = mean + Σⱼ αⱼ k(embedding(x), centreⱼ)."""

    embedding: Embedding
    centres: Tensor  # (m, r)
    alpha: Tensor  # (m,), or (m, t) for several outputs
    mean: float
    solve: Solve

    def predict(self, products: Products, rows: Rows, rough: bool = False) -> Tensor:
        """A ``rough`` answer takes float32, where that rounds little."""
        own = self.on(rows.device)
        dtype = torch.float32 if rough and self._survives_float32 else torch.float64
        z = self.embedding(rows).x.to(dtype)
        if own.alpha.ndim == 2:
            return self.mean + products.matmul(z, own.centres.to(dtype), own.alpha)
        return self.mean + products.matmul(z, own.centres.to(dtype), own.alpha[:, None])[:, 0]

    @cached_property
    def _survives_float32(self) -> bool:
        return bool(self.alpha.norm() < _MOST_FLOAT32_NORM)


def ridge_solver(options: SolverOptions, n_rows: int, rates: Rates) -> str:
    """The solver's name, with "auto" resolved."""
    if options.name != "auto":
        return options.name
    return "direct" if n_rows <= rates.dense_rows(DIRECT_ROWS) else "nystrom"


def fit_ridge(
    shards: Shards[Rows],
    embedding: Embedding,
    hyperparameters: Hyperparameters,
    options: SolverOptions,
    context: Context,
    stage: str,
    start: Tensor | None = None,
) -> KernelRidge:
    """Fit to every row of the shards. ``start`` is the α of an earlier fit to the same rows."""
    options = replace(options, name=ridge_solver(options, shards.reduce(len), context.rates))
    embedding = embedding.scaled(1 / hyperparameters.lengthscale)
    embedded = residuals(shards, embedding, hyperparameters.mean)
    if options.name in ON_CENTRES:
        factors = factorise(embedded, hyperparameters.ridge, options.n_centres, context)
        centres = factors.centres
        solution = solve_on_centres(embedded, factors, options, context)
    else:
        rows = gather(embedded).merge_repeats()
        centres = rows.x
        solution = solve_in_full(rows, hyperparameters.ridge, options, context, start)
    solve = Solve.of(stage, options.name, solution, options.tolerance)
    return KernelRidge(embedding, centres, solution.value, hyperparameters.mean, solve)


def residuals(shards: Shards[Rows], embedding: Embedding, mean: float) -> Shards[Rows]:
    """The rows as a solver takes them: embedded, and less the prior mean."""
    return cached_for_passes(shards.map(lambda rows: replace(embedding(rows), y=rows.y - mean)))


def factorise(
    embedded: Shards[Rows],
    ridge: float,
    n_centres: int,
    context: Context,
    gram_rows: Shards[Rows] | None = None,
) -> NystromFactors:
    """Choose the centres, and factorise their preconditioner.

    On a long table, the Gram matrix of a fiftieth of the rows costs about one pass and saves many.
    """
    centres = choose_centres(embedded, n_centres, context.seed("centres"))
    if gram_rows is None:
        count = min(embedded.reduce(len) // 50, 50 * len(centres))
        if count > 4 * len(centres):
            gram_rows = capped(embedded, count, context.seed("gram"))
    weight = embedded.reduce(lambda rows: rows.weight.sum())
    return nystrom_factors(context.products, centres, ridge, weight, gram_rows)


def solve_on_centres(
    embedded: Shards[Rows], factors: NystromFactors, options: SolverOptions, context: Context
) -> Solution:
    """By the Falkon library if the options name it, and otherwise by our own iteration."""
    products = context.products
    limits = options.tolerance, options.max_steps
    if options.name == "falkon":
        return embedded.runner.call(
            lambda: solve_falkon(products, gather(embedded), factors, *limits)
        )
    return solve_nystrom(products, embedded, factors, *limits)


def solve_with_gaps(
    embedded: Shards[Rows], factors: NystromFactors, options: SolverOptions, context: Context
) -> Solution:
    """For several outputs. One that some rows lack has a system of its own, with the same preconditioner."""
    gaps = embedded.reduce(lambda rows: rows.y.isnan().any(0), torch.logical_or).tolist()
    whole = [place for place, has_gaps in enumerate(gaps) if not has_gaps]
    groups = ([whole] if whole else []) + [
        [place] for place, has_gaps in enumerate(gaps) if has_gaps
    ]
    solutions = [
        solve_on_centres(
            embedded.map(partial(Rows.with_outputs, places=places)), factors, options, context
        )
        for places in groups
    ]
    order = torch.tensor([place for places in groups for place in places]).argsort()
    value = torch.cat([each.value for each in solutions], 1)
    worst = max(solutions, key=lambda each: each.residual)
    return replace(worst, value=value[:, order.to(value.device)])


def solve_in_full(
    rows: Rows, ridge: float, options: SolverOptions, context: Context, start: Tensor | None = None
) -> Solution:
    """By "direct", "eigenpro" or "cg". Only the last has steps large enough to share between workers."""
    runner = context.runner
    system = KernelSystem(context.products, rows.x, ridge / rows.weight, runner, context.rates)
    if options.name == "direct":
        return runner.call(lambda: solve_direct(system.products, rows.x, rows.y, system.noise))

    seed = int(context.generator("solver").initial_seed())
    guess = None if start is None else start.reshape(len(rows), -1).to(rows.y)
    problem = rows.y.reshape(len(rows), -1), options.tolerance, options.max_steps, guess

    def by_eigenpro() -> Solution:
        return solve_eigenpro(*moved((system, *problem), system.products.device), seed)

    if options.name == "eigenpro":
        solution = runner.call(by_eigenpro)
    else:
        solution = solve_cg(system, preconditioner(system, options.preconditioner, seed), *problem)
    return replace(solution, value=solution.value.reshape(rows.y.shape))
