"""The exact GP without its matrix: n² a step, for the mean and for each query's variance.

With A = K + ridge · W⁻¹, any weights w have the error variance 1 - w'(k + r), where r = k - A w.
A local GP's weights, at k³ a query, bound the exact variance from above. That bound is either the
answer, or the start of a solve that comes down to the exact variance and never passes it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from scalerfm._metric import Embedding, Solve, solve_in_full
from scalerfm._posteriors.base import ExactGP, Moments, Support
from scalerfm._posteriors.draws import GlobalRule, LocalRule, Predict, Prior
from scalerfm._posteriors.joint import Conditioning, local_covariance
from scalerfm._posteriors.options import PosteriorOptions
from scalerfm._runtime import Context
from scalerfm_solvers._kernels import ON_HOST, Products, device_rates
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._linear import KernelSystem, Operator, preconditioner, solve_cg, solve_errors
from scalerfm_solvers._machine import HOST, Transient, moved, over_blocks
from scalerfm_solvers._neighbours import (
    Local,
    Neighbours,
    build_index,
    neighbour_noise,
    solve_local,
)
from scalerfm_solvers._shards import Rows, in_blocks

_SOLVED_ROWS = 20_000  # arbitrary: up to here on the host, variance="auto" solves
BLOCK_ENTRIES = 10_000_000  # rows times queries in one block solve on the host: 80 MB a vector
_MOST_BLOCK_QUERIES = 256  # arbitrary
_ENTRY_BYTES = 128  # on a card: sixteen float64 vectors, those of the products among them


@dataclass(frozen=True)
class VarianceSolver:
    preconditioner: str
    tolerance: float
    max_steps: int


class _Solved(NamedTuple):
    """For q queries, each is (n, q)."""

    k: Tensor
    w: Tensor
    r: Tensor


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
    def fit(cls, gp: ExactGP, options: PosteriorOptions, context: Context) -> Self:
        solver = options.solver
        rows = gp.rows.merge_repeats()
        rows = rows[rows.identity.argsort()]
        centred = replace(rows, y=rows.y - gp.hyperparameters.mean)
        solution = solve_in_full(centred, gp.hyperparameters.ridge, solver, context)
        solve = Solve.of("posterior", solver.name, solution, solver.tolerance)

        variance_solver = None
        affordable = len(rows) <= context.rates.lazy_rows(_SOLVED_ROWS)
        if options.variance == "solve" or (options.variance == "auto" and affordable):
            variance_solver = VarianceSolver(
                solver.preconditioner, solver.tolerance, solver.max_steps
            )
        return cls(
            gp.embedding,
            gp.hyperparameters,
            rows,
            solution.value,
            solve,
            options.n_neighbours,
            variance_solver,
        )

    def predict(self, products: Products, rows: Rows) -> Moments:
        z = self.embedding(rows).x
        if self.variance_solver is None:
            near = self._index.query(products, z, self.n_neighbours)
            novelty = self._local(products, z, near).variance
        else:
            blocks = self._solve(products, z, self.variance_solver)
            novelty = torch.cat([1 - (w * (k + r)).sum(0) for k, w, r in blocks])
        return Moments.of_gp(self.mean(products, rows), novelty, self.hyperparameters)

    def mean(self, products: Products, rows: Rows) -> Tensor:
        z = self.embedding(rows).x.double()
        own = self.on(rows.device)
        deviation = products.matmul(z, own.rows.x.double(), own.alpha[:, None])[:, 0]
        return self.hyperparameters.mean + deviation

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        """K - w'k - k'w + w'A w, where A w = k - r."""
        z = self.embedding(rows).x
        scale = self.hyperparameters.scale
        if self.variance_solver is None:
            near = self._index.query(products, z, self.n_neighbours)
            own = Conditioning.of(products, z, near, self.hyperparameters.ridge)
            return scale * local_covariance(products, own)
        blocks = self._solve(products, z, self.variance_solver)
        k, w, r = (torch.cat(parts, 1) for parts in zip(*blocks, strict=True))
        return scale * (products.matrix(z.double(), z.double()) - k.T @ w - w.T @ r)

    def rule(self, predict: Predict) -> GlobalRule | LocalRule:
        """Where the variance is a local GP's bound, the draws are that GP's errors."""
        ridge = self.hyperparameters.ridge
        if (solver := self.variance_solver) is None:
            return LocalRule(
                (), ridge, lambda *query: (predict(*query), self._conditioning(*query))
            )

        def coefficients(products: Products, prior: Prior) -> Tensor:
            """A residual acts as further noise on the rows, so it must be small beside their own."""
            rows = self.on(products.device).rows
            system, precondition = self._system(products, rows.device, solver.preconditioner)
            observed = prior.observed(rows.x, system.noise, rows.identity)
            tolerance = math.sqrt(solver.tolerance * min(ridge, 1))
            solution = solve_cg(system, precondition, observed, tolerance, solver.max_steps, None)
            Solve.of("draws", "cg", solution, tolerance)  # for its warning
            return solution.value

        return GlobalRule((), ridge, self.embedding, self.rows.x, predict, coefficients)

    def leave_one_out(self, products: Products, rows: Rows) -> Moments:
        """Leaving out an observation lowers the mean by its coefficient times the variance without it.

        The local GP gives that variance. A whole group has no such formula, so there the local GP
        gives the mean too.
        """
        z = self.embedding(rows).x
        near = self._index.query_others(products, rows.at(z), self.n_neighbours, None)
        local = self._local(products, z, near)
        if rows.grouped:
            mean = self.hyperparameters.mean + local.mean
            return Moments.of_gp(mean, local.variance, self.hyperparameters)

        own = self.on(rows.device)
        places = self._places(rows)
        merged = own.rows[places]
        alpha = own.alpha[places]
        ridge = self.hyperparameters.ridge
        coefficient = rows.weight * ((rows.y - merged.y) / ridge + alpha / merged.weight)
        mean = merged.y - ridge / merged.weight * alpha - local.variance * coefficient
        return Moments.of_gp(mean, local.variance, self.hyperparameters)

    @property
    def solves_for_queries(self) -> bool:
        return self.variance_solver is not None

    def for_means(self) -> Self:
        return replace(self, variance_solver=None) if self.solves_for_queries else self

    @property
    def support(self) -> Support:
        return Support(self.embedding, self._index, self.hyperparameters.ridge)

    def _conditioning(
        self, products: Products, rows: Rows
    ) -> tuple[Tensor, Rows, Tensor, Tensor, Tensor]:
        z = self.embedding(rows).x
        near = self._index.query(products, z, self.n_neighbours)
        local = self._local(products, z, near)
        noise = neighbour_noise(self.hyperparameters.ridge, near.weight)
        return z, near, noise, local.weights, local.variance

    def _solve(self, products: Products, z: Tensor, solver: VarianceSolver) -> Iterator[_Solved]:
        """For each block of queries."""
        system, precondition = self._system(products, z.device, solver.preconditioner)
        limits = solver.tolerance, solver.max_steps

        def solve(part: slice) -> _Solved:
            near = self._index.query(products, z[part], self.n_neighbours)
            local = self._local(products, z[part], near)
            k = products.matrix(system.z.double(), z[part].double())
            start = self._places(near), local.weights, local.variance
            solution, residual = solve_errors(system, precondition, k, *start, *limits)
            Solve.of("variance", "cg", solution, solver.tolerance)  # for its warning
            return _Solved(k, solution.value, residual)

        n = len(self.rows)
        on_host = min(BLOCK_ENTRIES // n, _MOST_BLOCK_QUERIES)
        return over_blocks(solve, len(z), z.device, _ENTRY_BYTES * n, on_host)

    def _system(
        self, products: Products, device: torch.device, kind: str
    ) -> tuple[KernelSystem, Operator]:
        """With its preconditioner, which is built once."""
        if (products, device) not in self._systems:
            rows = self.on(device).rows
            noise = self.hyperparameters.ridge / rows.weight
            system = KernelSystem(products, rows.x, noise, rates=device_rates(products))
            self._systems[products, device] = system, preconditioner(system, kind, seed=0)
        return self._systems[products, device]

    def _local(self, products: Products, z: Tensor, near: Rows) -> Local:
        offsets = near.x.double() - z[:, None]
        noise = neighbour_noise(self.hyperparameters.ridge, near.weight)
        return solve_local(products, offsets, noise, near.y - self.hyperparameters.mean)

    def _places(self, rows: Rows) -> Tensor:
        identities = self.on(rows.device).rows.identity
        places = torch.searchsorted(identities, rows.identity.contiguous())
        return places.clamp_max(len(identities) - 1)

    @cached_property
    def _index(self) -> Neighbours:
        return build_index(ON_HOST, in_blocks(moved(self.rows, HOST)), seed=0)

    @cached_property
    def _systems(self) -> dict[tuple[Products, torch.device], tuple[KernelSystem, Operator]]:
        return {}
