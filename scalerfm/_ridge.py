"""Kernel ridge regression: the choice of solver, and the function that comes out."""

from dataclasses import dataclass, replace

from torch import Tensor

from scalerfm._embedding import Embedding
from scalerfm._settings import Settings
from scalerfm._warnings import ConvergenceWarning, warn
from scalerfm_solvers._direct import solve_direct
from scalerfm_solvers._likelihood import Hyperparameters
from scalerfm_solvers._nystrom import NystromFactors, choose_centres, nystrom_factors, solve_nystrom
from scalerfm_solvers._products import Products
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import Shards, gather
from scalerfm_solvers._solution import Solution

DIRECT_ROWS = 2_000  # up to here a dense solve is the quicker one


@dataclass(frozen=True)
class KernelRidge:
    """f(x) = mean + Σⱼ αⱼ k(embedding(x), centreⱼ)."""

    embedding: Embedding
    centres: Tensor
    alpha: Tensor
    mean: float

    def predict(self, products: Products, rows: Rows) -> Tensor:
        z = self.embedding(rows).x.double()
        return self.mean + products.matmul(z, self.centres.double(), self.alpha[:, None])[:, 0]


def solves_directly(settings: Settings, n_rows: int) -> bool:
    return settings.solver == "direct" or (settings.solver == "auto" and n_rows <= DIRECT_ROWS)


def fit_ridge(shards: Shards[Rows], embedding: Embedding, fitted: Hyperparameters, settings: Settings) -> KernelRidge:
    """Fit to every row of the shards, by the solver that the settings name."""
    embedding = embedding.scaled(1 / fitted.lengthscale)
    embedded = residuals(shards, embedding, fitted.mean)
    if solves_directly(settings, embedded.reduce(len)):
        rows = gather(embedded).merge_repeats()
        solution = solve_direct(settings.products, rows.x, rows.y, fitted.ridge / rows.weight)
        return KernelRidge(embedding, rows.x, solution.value, fitted.mean)
    factors = factorise(embedded, fitted.ridge, settings)
    return KernelRidge(embedding, factors.centres, iterate(embedded, factors, settings).value, fitted.mean)


def residuals(shards: Shards[Rows], embedding: Embedding, mean: float) -> Shards[Rows]:
    return shards.map(lambda rows: replace(embedding(rows), y=rows.y - mean)).cache()


def factorise(
    embedded: Shards[Rows], ridge: float, settings: Settings, gram_rows: Shards[Rows] | None = None
) -> NystromFactors:
    centres = choose_centres(embedded, settings.n_centres, settings.seed("centres"))
    if gram_rows is not None:  # such a solve takes too few steps for float32 to pay
        centres = centres.double()
    weight = embedded.reduce(lambda rows: float(rows.weight.sum()))
    return nystrom_factors(settings.products, centres, ridge, weight, gram_rows)


def iterate(embedded: Shards[Rows], factors: NystromFactors, settings: Settings) -> Solution:
    solution = solve_nystrom(settings.products, embedded, factors, settings.tolerance, settings.max_steps)
    if solution.status != "converged":
        remedy = "Raise `max_steps`" if solution.status == "max_steps" else "Rounding stalled it: raise `ridge`"
        warn(
            f"The Nyström solver stopped after {solution.steps} steps at residual {solution.residual:.2g}, above "
            f"tolerance={settings.tolerance:g}. {remedy} or `tolerance`.",
            ConvergenceWarning,
        )
    return solution
