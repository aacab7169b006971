"""The exact GP on every row: by Cholesky factorisation while that is affordable, and iteratively beyond."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from scalerfm._metric import DIRECT_ROWS, Embedding, Solve
from scalerfm._posteriors.base import Moments
from scalerfm._posteriors.cholesky import Cholesky
from scalerfm._posteriors.iterative import Iterative
from scalerfm._runtime import LIBRARY_BYTES, Settings, parse_size
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._neighbours import Neighbours
from scalerfm_solvers._shards import Rows, Shards, gather

_CHOLESKY_ROWS = 10_000  # on the host
_MOST_CHOLESKY_ROWS = 20_000  # on a card. A CPU that loads the model factorises it again, which then takes 6 GB


def exact_solver(settings: Settings, n_rows: int) -> str:
    """Only a stated limit counts here, so that the model does not depend on what happens to be free."""
    if settings.solver in ("direct", "cg", "eigenpro"):
        return settings.solver
    limit = parse_size(settings.memory_limit)
    in_limit = limit is None or settings.rates.is_card or LIBRARY_BYTES + 3 * 8 * n_rows**2 < limit
    in_time = n_rows <= min(settings.rates.dense_rows(_CHOLESKY_ROWS), _MOST_CHOLESKY_ROWS)
    affordable = n_rows <= DIRECT_ROWS or (in_limit and in_time)
    return "direct" if affordable and settings.variance != "bound" else "cg"


@dataclass(frozen=True)
class ExactPosterior:
    engine: Cholesky | Iterative

    @classmethod
    def fit(
        cls, shards: Shards[Rows], embedding: Embedding, hyperparameters: Hyperparameters, settings: Settings
    ) -> Self:
        embedding = embedding.scaled(1 / hyperparameters.lengthscale)
        return cls._of(gather(shards.map(embedding)), embedding, replace(hyperparameters, lengthscale=1.0), settings)

    @classmethod
    def _of(cls, rows: Rows, embedding: Embedding, hyperparameters: Hyperparameters, settings: Settings) -> Self:
        if (solver := exact_solver(settings, len(rows))) == "direct":
            return cls(settings.on_a_worker(lambda own: Cholesky.fit(own.products, rows, embedding, hyperparameters)))
        with settings.progress.stage("Solving", 1):
            return cls(Iterative.fit(solver, rows, embedding, hyperparameters, settings))

    def refit(self, shards: Shards[Rows], settings: Settings) -> Self:
        return self.fit(shards, self.engine.embedding, self.engine.hyperparameters, settings)

    def extend(self, shards: Shards[Rows], settings: Settings) -> Self:
        engine = self.engine
        rows = Rows.concatenate([engine.on(settings.products.device).rows, gather(shards.map(engine.embedding))])
        return self._of(rows, engine.embedding, engine.hyperparameters, settings)

    @property
    def solves_for_queries(self) -> bool:
        return isinstance(self.engine, Iterative) and self.engine.variance_solver is not None

    def without_variance_solves(self) -> Self:
        if isinstance(self.engine, Iterative) and self.solves_for_queries:
            return type(self)(replace(self.engine, variance_solver=None))
        return self

    def predict(self, products: Products, rows: Rows) -> Moments:
        return self.engine.predict(products, rows)

    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        return self.engine.leave_one_out(products, rows, before)

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        return self.engine.covariance(products, rows)

    @property
    def solves(self) -> tuple[Solve, ...]:
        return (self.engine.solve,)

    @property
    def support(self) -> tuple[Embedding, Neighbours, float]:
        return self.engine.support
