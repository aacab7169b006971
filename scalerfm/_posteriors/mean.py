"""The local GP's prior mean, from a smooth global fit g and from trees h:

    m(x) = c + γ (g(x) - c) + α (h(x) - c)

Each is there only if held-out rows gain by it. Any trend has already left y. At a query's
neighbours, g comes from the index and h is out of fold.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from scalerfm._metric import EFFORTS, Embedding, KernelRidge
from scalerfm._posteriors.nystrom import NystromPosterior
from scalerfm._posteriors.options import PosteriorOptions
from scalerfm._runtime import Context
from scalerfm._trees import TreeMean
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._shards import Rows, Shards, capped

_GRAM_ROWS_PER_CENTRE = 5  # behind the preconditioner of g's solve
_LEAST_CENTRES = 1_000  # whose factorisations take a third of a second


@dataclass(frozen=True)
class GlobalFit:
    """The mean of a Nyström GP in the AGOP metric. It needs the centres, and none of their factors."""

    function: KernelRidge
    ridge: float
    # g's variance from the noise of its rows, over that of one row's noise.
    noise_share: float = 0.0

    @classmethod
    def fit(
        cls,
        shards: Shards[Rows],
        embedding: Embedding,
        hyperparameters: Hyperparameters,
        several: bool,
        options: PosteriorOptions,
        context: Context,
    ) -> Self:
        """To `max_global_rows` of the rows on `n_centres`, each of which may follow the table's length."""
        n_rows = shards.reduce(len)
        options = _with_centres_for(n_rows, options)
        rows, is_sampled = _rows_to_fit(shards, n_rows, options, context.seed("global"))
        gram_rows = _GRAM_ROWS_PER_CENTRE * options.solver.n_centres

        def fit(own: Context) -> tuple[KernelRidge, float]:
            gp = NystromPosterior.fit(
                rows, embedding, hyperparameters, options, own, gram_rows, several
            )
            weight = rows.reduce(lambda block: block.weight.sum())
            noise_share = gp.factors.degrees_of_freedom() / weight.to(gp.factors.prior)
            return gp.function, float(noise_share)

        function, noise_share = context.on_a_worker(fit) if is_sampled else fit(context)
        return cls(function, hyperparameters.ridge, noise_share)

    def refit(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        function = self.function
        same = Hyperparameters(function.mean, scale=1.0, lengthscale=1.0, ridge=self.ridge)
        return self.fit(
            shards, function.embedding, same, function.alpha.ndim == 2, options, context
        )

    def output(self, place: int) -> Self:
        alpha = self.function.alpha[:, place].contiguous()
        return replace(self, function=replace(self.function, alpha=alpha))


def _rows_to_fit(
    shards: Shards[Rows], n_rows: int, options: PosteriorOptions, seed: int
) -> tuple[Shards[Rows], bool]:
    """With whether they are a sample in one process. More than `max_global_rows` stay in their blocks."""
    if (most := options.max_global_rows) is None:
        return shards, False
    share = EFFORTS[options.refinement.effort].global_share
    if "max_global_rows" in options.left_open and share * n_rows > most:
        return shards.map(lambda rows: rows[rows.draws(seed) < share]), False
    return capped(shards, most, seed), True


def _with_centres_for(n_rows: int, options: PosteriorOptions) -> PosteriorOptions:
    """√n centres are enough for n rows (Rudi, Carratino and Rosasco, 2017)."""
    if "n_centres" not in options.left_open:
        return options
    most = options.solver.n_centres
    n_centres = min(most, max(most // 2, _LEAST_CENTRES, math.isqrt(n_rows)))
    return replace(options, solver=replace(options.solver, n_centres=n_centres))


@dataclass(frozen=True)
class PriorMean:
    constant: float = 0.0  # c
    smooth: GlobalFit | None = None  # g
    trees: TreeMean | None = None  # h
    coefficients: tuple[float, ...] = ()  # γ and α, of those that are there
    variance: float = 0.0  # of m over the rows, which is what it may be wrong by far from them

    @property
    def noise_share(self) -> float:
        """As `GlobalFit.noise_share`. No residual shows it, since g has fitted the neighbours' noise too."""
        return 0.0 if self.smooth is None else self.coefficients[0] ** 2 * self.smooth.noise_share

    def parts_at(self, products: Products, rows: Rows, identity: Tensor) -> Tensor:
        """(q, j) g - c and h - c at queries. One with a training row's ``identity`` is out of fold.

        That row's residual is measured from the same value. Added to trees that have learned the
        row, it would count twice.
        """
        parts = []
        if self.smooth is not None:
            parts.append(self.smooth.function.predict(products, rows))
        if self.trees is not None:
            parts.append(self.trees.leave_one_out(replace(rows, identity=identity)))
        return self.centred(parts, rows.weight)

    def parts_near(self, near: Rows) -> Tensor:
        """(q, k, j) the same at their neighbours. For h, a row outside the trees' sample takes its own y."""
        parts = [] if self.smooth is None else [near.baseline]
        if self.trees is not None:
            parts.append(self.trees.out_of_fold_at(near.identity, otherwise=near.y))
        return self.centred(parts, near.weight)

    def __call__(self, parts: Tensor) -> Tensor:
        """m, from its parts."""
        mean = parts.new_full(parts.shape[:-1], self.constant)
        for part, coefficient in zip(parts.unbind(-1), self.coefficients, strict=True):
            mean.add_(part, alpha=coefficient)
        return mean

    def centred(self, parts: list[Tensor], like: Tensor) -> Tensor:
        """Less c, along a new last axis. Each part has the shape of ``like``."""
        return torch.stack(parts, -1) - self.constant if parts else like.new_empty(*like.shape, 0)

    def refit(
        self, shards: Shards[Rows], width: int, options: PosteriorOptions, context: Context
    ) -> Self:
        """To other rows of ``width`` coordinates, with the same coefficients."""
        smooth = self.smooth and self.smooth.refit(shards, options, context)
        return replace(self.with_trees_of(shards, width, options, context), smooth=smooth)

    def with_trees_of(
        self, shards: Shards[Rows], width: int, options: PosteriorOptions, context: Context
    ) -> Self:
        if self.trees is None or options.trees is None:
            return self
        return replace(self, trees=self.trees.refit(shards, width, options.trees, context))
