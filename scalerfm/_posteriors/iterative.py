"""The exact GP without its matrix: n² a step, for the mean and for each query's variance.

A local GP on a query's nearest rows bounds the variance from above at k³ a query. That bound is either the
answer, or the start of a solve that comes down to the exact variance and never passes it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from scalerfm._embedding import Embedding
from scalerfm._posteriors.base import Moments
from scalerfm._posteriors.joint import local_covariance
from scalerfm._ridge import solve_in_full
from scalerfm._settings import Settings
from scalerfm._solves import Solve
from scalerfm_solvers._card_memory import over_blocks
from scalerfm_solvers._cg import Operator
from scalerfm_solvers._devices import HOST, moved
from scalerfm_solvers._indexing import build_index
from scalerfm_solvers._likelihood import Hyperparameters
from scalerfm_solvers._local import Local, neighbour_noise
from scalerfm_solvers._neighbours import Neighbours
from scalerfm_solvers._preconditioners import preconditioner
from scalerfm_solvers._products import ON_HOST, Products
from scalerfm_solvers._rates import device_rates
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import in_blocks
from scalerfm_solvers._system import KernelSystem, solve_errors
from scalerfm_solvers._transient import Transient

SOLVED_ROWS = 20_000  # up to here on the host, variance="auto" solves
BLOCK_ENTRIES = 10_000_000  # rows times queries in one block solve on the host
_ENTRY_BYTES = 128  # on a card: sixteen float64 vectors, those of the products among them


@dataclass(frozen=True)
class VarianceSolver:
    preconditioner: str
    tolerance: float
    max_steps: int


@dataclass(frozen=True)
class Iterative(Transient):
    embedding: Embedding
    fitted: Hyperparameters
    rows: Rows  # embedded and merged, in order of identity
    alpha: Tensor
    solve: Solve
    n_neighbours: int
    variance_solver: VarianceSolver | None  # None stops at the bound

    @classmethod
    def fit(cls, solver: str, rows: Rows, embedding: Embedding, fitted: Hyperparameters, settings: Settings) -> Self:
        rows = rows.merge_repeats()
        rows = rows[rows.identity.argsort()]
        solution = solve_in_full(solver, replace(rows, y=rows.y - fitted.mean), fitted.ridge, settings)
        solve = Solve.of("posterior", solver, solution, settings.tolerance)
        affordable = len(rows) <= settings.rates.lazy_rows(SOLVED_ROWS)
        solves = settings.variance == "solve" or (settings.variance == "auto" and affordable)
        variance = VarianceSolver(settings.preconditioner, float(settings.tolerance), int(settings.max_steps))
        return cls(
            embedding, fitted, rows, solution.value, solve, int(settings.n_neighbours), variance if solves else None
        )

    def predict(self, products: Products, rows: Rows) -> Moments:
        z, own = self.embedding(rows).x, self.on(rows.device)
        mean = self.fitted.mean + products.matmul(z.double(), own.rows.x.double(), own.alpha[:, None])[:, 0]
        if self.variance_solver is None:
            novelty = self._local(products, z, self._index.query(products, z, self.n_neighbours)).variance
        else:
            solved = self._solve(products, z, self.variance_solver)
            novelty = torch.cat([1 - (w * (k + r)).sum(0) for k, w, r in solved])
        return Moments.of_gp(mean, novelty, self.fitted)

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        """K - W'k - k'W + W'A W, where A W = k - r."""
        z = self.embedding(rows).x
        if self.variance_solver is None:
            near = self._index.query(products, z, self.n_neighbours)
            return self.fitted.scale * local_covariance(products, z, near, self.fitted.ridge)
        k, w, r = (torch.cat(parts, 1) for parts in zip(*self._solve(products, z, self.variance_solver), strict=True))
        return self.fitted.scale * (products.matrix(z.double(), z.double()) - k.T @ w - w.T @ r)

    def rehearse(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        """Leaving out an observation with coefficient a lowers the mean by a times the variance without it.

        The local GP gives that variance. A whole group has no such formula, so there it gives the mean too.
        """
        z, ridge = self.embedding(rows).x, self.fitted.ridge
        local = self._local(products, z, self._index.query_others(products, rows.at(z), self.n_neighbours, None))
        if rows.grouped:
            return Moments.of_gp(self.fitted.mean + local.mean, local.variance, self.fitted)
        own, places = self.on(rows.device), self._places(rows)
        merged, alpha = own.rows[places], own.alpha[places]
        coefficient = rows.weight * ((rows.y - merged.y) / ridge + alpha / merged.weight)
        mean = merged.y - ridge / merged.weight * alpha - local.variance * coefficient
        return Moments.of_gp(mean, local.variance, self.fitted)

    @property
    def support(self) -> tuple[Embedding, Neighbours, float]:
        return self.embedding, self._index, self.fitted.ridge

    def _solve(self, products: Products, z: Tensor, solver: VarianceSolver) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each block of queries: k, the weights w, and the residual k - A w."""
        rows, key = self.on(z.device).rows, (products, z.device, solver.preconditioner)
        if key not in self._systems:
            system = KernelSystem(products, rows.x, self.fitted.ridge / rows.weight, rates=device_rates(products))
            self._systems[key] = system, preconditioner(system, solver.preconditioner, seed=0)
        system, precondition = self._systems[key]

        def solve(part: slice) -> tuple[Tensor, Tensor, Tensor]:
            near = self._index.query(products, z[part], self.n_neighbours)
            local, cross = self._local(products, z[part], near), products.matrix(system.z.double(), z[part].double())
            start = self._places(near), local.weights, local.variance
            solution, residual = solve_errors(system, precondition, cross, *start, solver.tolerance, solver.max_steps)
            Solve.of("variance", "cg", solution, solver.tolerance)
            return cross, solution.value, residual

        return over_blocks(solve, len(z), z.device, _ENTRY_BYTES * len(rows), min(BLOCK_ENTRIES // len(rows), 256))

    def _local(self, products: Products, z: Tensor, near: Rows) -> Local:
        noise = neighbour_noise(self.fitted.ridge, near.weight)
        return products.local(near.x.double() - z[:, None], noise, near.y - self.fitted.mean)

    def _places(self, rows: Rows) -> Tensor:
        identities = self.on(rows.device).rows.identity
        return torch.searchsorted(identities, rows.identity.contiguous()).clamp_max(len(identities) - 1)

    @cached_property
    def _index(self) -> Neighbours:
        return build_index(ON_HOST, in_blocks(moved(self.rows, HOST)), seed=0)

    @cached_property
    def _systems(self) -> dict[tuple[Products, torch.device, str], tuple[KernelSystem, Operator]]:
        """Each with its preconditioner."""
        return {}
