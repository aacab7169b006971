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

from scalerfm._metric import Embedding, Solve, solve_in_full
from scalerfm._posteriors.base import Moments
from scalerfm._posteriors.joint import local_covariance
from scalerfm._runtime import Settings
from scalerfm_solvers._kernels import ON_HOST, Products, device_rates
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._linear import KernelSystem, Operator, preconditioner, solve_errors
from scalerfm_solvers._machine import HOST, Transient, moved, over_blocks
from scalerfm_solvers._neighbours import Local, Neighbours, build_index, neighbour_noise, solve_local
from scalerfm_solvers._shards import Rows, in_blocks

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
    hyperparameters: Hyperparameters
    rows: Rows  # embedded and merged, in order of identity
    alpha: Tensor
    solve: Solve
    n_neighbours: int
    variance_solver: VarianceSolver | None  # None stops at the bound

    @classmethod
    def fit(
        cls, solver: str, rows: Rows, embedding: Embedding, hyperparameters: Hyperparameters, settings: Settings
    ) -> Self:
        rows = rows.merge_repeats()
        rows = rows[rows.identity.argsort()]
        solution = solve_in_full(
            solver, replace(rows, y=rows.y - hyperparameters.mean), hyperparameters.ridge, settings
        )
        solve = Solve.of("posterior", solver, solution, settings.tolerance)
        affordable = len(rows) <= settings.rates.lazy_rows(SOLVED_ROWS)
        solves = settings.variance == "solve" or (settings.variance == "auto" and affordable)
        variance = VarianceSolver(settings.preconditioner, float(settings.tolerance), int(settings.max_steps))
        return cls(
            embedding,
            hyperparameters,
            rows,
            solution.value,
            solve,
            int(settings.n_neighbours),
            variance if solves else None,
        )

    def predict(self, products: Products, rows: Rows) -> Moments:
        z, own = self.embedding(rows).x, self.on(rows.device)
        mean = self.hyperparameters.mean + products.matmul(z.double(), own.rows.x.double(), own.alpha[:, None])[:, 0]
        if self.variance_solver is None:
            novelty = self._local(products, z, self._index.query(products, z, self.n_neighbours)).variance
        else:
            solved = self._solve(products, z, self.variance_solver)
            novelty = torch.cat([1 - (w * (k + r)).sum(0) for k, w, r in solved])
        return Moments.of_gp(mean, novelty, self.hyperparameters)

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        """K - W'k - k'W + W'A W, where A W = k - r."""
        z = self.embedding(rows).x
        if self.variance_solver is None:
            near = self._index.query(products, z, self.n_neighbours)
            return self.hyperparameters.scale * local_covariance(products, z, near, self.hyperparameters.ridge)
        k, w, r = (torch.cat(parts, 1) for parts in zip(*self._solve(products, z, self.variance_solver), strict=True))
        return self.hyperparameters.scale * (products.matrix(z.double(), z.double()) - k.T @ w - w.T @ r)

    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        """Leaving out an observation with coefficient a lowers the mean by a times the variance without it.

        The local GP gives that variance. A whole group has no such formula, so there it gives the mean too.
        """
        z, ridge = self.embedding(rows).x, self.hyperparameters.ridge
        local = self._local(products, z, self._index.query_others(products, rows.at(z), self.n_neighbours, None))
        if rows.grouped:
            return Moments.of_gp(self.hyperparameters.mean + local.mean, local.variance, self.hyperparameters)
        own, places = self.on(rows.device), self._places(rows)
        merged, alpha = own.rows[places], own.alpha[places]
        coefficient = rows.weight * ((rows.y - merged.y) / ridge + alpha / merged.weight)
        mean = merged.y - ridge / merged.weight * alpha - local.variance * coefficient
        return Moments.of_gp(mean, local.variance, self.hyperparameters)

    @property
    def support(self) -> tuple[Embedding, Neighbours, float]:
        return self.embedding, self._index, self.hyperparameters.ridge

    def _solve(self, products: Products, z: Tensor, solver: VarianceSolver) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each block of queries: k, the weights w, and the residual k - A w."""
        rows, key = self.on(z.device).rows, (products, z.device, solver.preconditioner)
        if key not in self._systems:
            system = KernelSystem(
                products, rows.x, self.hyperparameters.ridge / rows.weight, rates=device_rates(products)
            )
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
        noise = neighbour_noise(self.hyperparameters.ridge, near.weight)
        return solve_local(products, near.x.double() - z[:, None], noise, near.y - self.hyperparameters.mean)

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
