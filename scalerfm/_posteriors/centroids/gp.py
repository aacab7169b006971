"""A GP whose centres are the centroids of m disjoint clusters of rows.

    mean(x) = Σⱼ αⱼ k(x, cⱼ),    variance(x) = scale · (1 - k'(Kₘ + ridge · N⁻¹)⁻¹ k)

The mean is Nyström's, with α fitted to the rows at m² each. Held-out errors choose its kernel, its
lengthscale and its ridge. The variance is that of a GP which has observed each cluster's weight N at
its centroid, with hyperparameters from the likelihood. So it needs no m × m matrix of the rows, which
would be most of the model's size, and has numbers enough to solve for a short table's rows. It costs
m³ / 3 at the first query, and m² for each.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple, Self

import torch
from torch import Tensor

from scalerfm._encoding import microaggregated
from scalerfm._metric import Embedding, KernelRidge, Solve, fit_prior
from scalerfm._posteriors.cholesky import Cholesky
from scalerfm._posteriors.options import CentroidOptions, PosteriorOptions
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._linear import NormalEquations
from scalerfm_solvers._machine import HOST, Transient, moved
from scalerfm_solvers._neighbours import cluster_means, equal_clusters
from scalerfm_solvers._shards import Rows

_TUNING_FOLD = -1


class Sample(NamedTuple):
    """Rows on the host, in random order, whose y has about zero mean."""

    rows: Rows
    folds: Tensor  # of each, from 0
    tuning: Rows
    trusts_tuning: bool  # whether their errors alone choose, and not those of every fold

    def first(self, n_rows: int, n_tuning: int) -> "Sample":
        rows, folds = self.rows[:n_rows], self.folds[:n_rows]
        return Sample(rows, folds, self.tuning[:n_tuning], self.trusts_tuning)

    def joined(self) -> tuple[Rows, Tensor]:
        """With the tuning rows first, as one more fold."""
        folds = torch.cat([torch.full((len(self.tuning),), _TUNING_FOLD), self.folds])
        return Rows.concatenate([self.tuning, self.rows]), folds

    @property
    def judges(self) -> Rows:
        """The first rows of `joined`, whose errors choose."""
        return self.tuning if self.trusts_tuning else self.joined()[0]

    def out_of_fold(
        self, by_fold: dict[int, KernelRidge], whole: KernelRidge, products: Products
    ) -> Tensor:
        """At the rows of `joined`, each mean that did not see the row's fold. ``whole`` saw no other fold."""
        rows, folds = self.joined()
        means = torch.empty_like(rows.y)
        for fold in folds.unique().tolist():
            own = moved(rows[folds == fold], products.device)
            means[folds == fold] = by_fold.get(fold, whole).predict(products, own).to(HOST)
        return means


@dataclass(frozen=True)
class CentroidGP(Transient):
    function: KernelRidge  # the mean, whose centres are the centroids
    ridge: float  # of the mean
    weights: Tensor  # (m,) N
    hyperparameters: Hyperparameters  # of the variance

    @classmethod
    def fit(
        cls,
        sample: Sample,
        embedding: Embedding,
        n_centres: int,
        options: PosteriorOptions,
        products: Products,
        known: Hyperparameters | None = None,
    ) -> tuple[str, Self, dict[int, KernelRidge]]:
        """The kernel, the GP, and for each fold the mean that the other folds give.

        Hyperparameters that are ``known`` are for the products' kernel, and leave nothing to choose.
        """
        own = options.centroids
        assert own is not None
        embedding = _with_averaged_knots(embedding, sample.rows, own.least_rows)
        if known is not None:
            clusters = _Clusters.of(sample, embedding.scaled(1 / known.lengthscale), n_centres, own)
            folds = _Folds.of(sample, clusters, products)
            at_unit_length = replace(known, lengthscale=1.0)
            gp = cls(folds.function(known.ridge), known.ridge, clusters.weights, at_unit_length)
            return products.kernel, gp, folds.left_out_functions(known.ridge)

        kernels = own.kernels if options.kernel is None else (options.kernel,)
        pilot = sample.first(own.pilot_rows, own.pilot_rows)
        kernel, embedding = _shape(pilot, embedding, kernels, n_centres, own, products)
        products = replace(products, kernel=kernel)

        folds = _Folds.of(sample, _Clusters.of(sample, embedding, n_centres, own), products)
        _, ridge = folds.best_ridge(own.ridges)
        some = sample.rows[: own.likelihood_rows]
        some = moved(replace(some, weight=some.weight / sample.rows.weight.mean()), products.device)
        hyperparameters = fit_prior(products, some, embedding, chooses_kernel=False).hyperparameters
        gp = cls(folds.function(ridge), ridge, folds.clusters.weights, hyperparameters)
        return kernel, gp, folds.left_out_functions(ridge)

    def refit(self, rows: Rows, options: CentroidOptions, products: Products) -> Self:
        """On other rows, with as many centroids and the same hyperparameters."""
        sample = Sample(rows, torch.zeros_like(rows.position), rows[:0], trusts_tuning=False)
        clusters = _Clusters.of(sample, self.function.embedding, len(self.weights), options)
        function = _Folds.of(sample, clusters, products).function(self.ridge)
        return replace(self, function=function, weights=clusters.weights)

    def widened(self, rows: Rows, count: int) -> Rows:
        """With up to ``count`` of their widest coordinates in the metric too, for trees to split on."""
        leading = rows.x.new_empty(0, self.function.centres.shape[1])
        if len(rows):
            leading = self.function.embedding(rows).x
        return replace(rows, x=torch.cat([rows.x, leading[:, :count]], 1))

    @cached_property
    def spread(self) -> Cholesky:
        """The GP that gives the variance. Its mean is not used."""
        function = self.function
        inverse = 1 / self.hyperparameters.lengthscale
        centroids = Rows.of(
            inverse * function.centres, torch.zeros_like(self.weights), self.weights
        )
        hyperparameters = replace(self.hyperparameters, mean=0.0, lengthscale=1.0)
        embedding = function.embedding.scaled(inverse)
        return Cholesky(embedding, hyperparameters, centroids, function.solve)


class _Clusters(NamedTuple):
    embedding: Embedding
    z: Tensor  # (n, r) the rows of `Sample.joined`
    centroids: Tensor  # (m, r)
    weights: Tensor  # (m,)

    @classmethod
    def of(cls, sample: Sample, embedding: Embedding, most: int, options: CentroidOptions) -> Self:
        """Rows count alike in a centroid, so that no heavy one makes it its own."""
        rows, _ = sample.joined()
        if len(rows) < options.least_rows:
            raise ValueError(
                f"keep_rows=False stores averages of {options.least_rows} rows or more, and only "
                f"{len(rows)} rows are left to learn from. Give more rows, or lower calibration_fraction."
            )
        z = embedding(rows).x
        labels = equal_clusters(z, min(most, len(rows) // options.least_rows))
        centroids, _ = cluster_means(z.double(), labels)
        return cls(embedding, z, centroids.float(), labels.bincount(rows.weight))

    def scaled(self, by: float) -> "_Clusters":
        return _Clusters(self.embedding.scaled(by), by * self.z, by * self.centroids, self.weights)


class _Fold(NamedTuple):
    z: Tensor
    y: Tensor  # (n, t)
    weight: Tensor


@dataclass(frozen=True)
class _Folds:
    """The normal equations of each fold, on the products' device."""

    products: Products
    clusters: _Clusters
    centres: Tensor  # in float64
    rows: dict[int, _Fold]
    equations: dict[int, NormalEquations]
    judges: list[int]  # the folds whose errors choose
    several: bool

    @classmethod
    def of(cls, sample: Sample, clusters: _Clusters, products: Products) -> Self:
        rows, folds = sample.joined()
        whole = clusters.z.double(), rows.y.reshape(len(rows), -1), rows.weight
        centres = clusters.centroids.double().to(products.device)
        by_fold = {
            fold: _Fold(*(each[folds == fold].to(products.device) for each in whole))
            for fold in folds.unique().tolist()
        }
        equations = {
            fold: NormalEquations.of(products, *own, centres) for fold, own in by_fold.items()
        }
        judges = [_TUNING_FOLD] if sample.trusts_tuning else list(by_fold)
        return cls(products, clusters, centres, by_fold, equations, judges, rows.several)

    def best_ridge(self, ridges: tuple[float, ...]) -> tuple[float, float]:
        """The least squared error on the held-out folds, and the ridge that gives it."""
        errors = torch.zeros(len(ridges), dtype=torch.float64)
        for fold in self.judges:
            z, y, weight = self.rows[fold]
            others = self._without(fold)
            alphas = torch.cat([others.solve(self._prior, ridge).value for ridge in ridges], 1)
            means = self.products.matmul(z, self.centres, alphas).view(len(z), len(ridges), -1)
            errors += (weight @ (means - y[:, None]).square().sum(2)).cpu()
        return float(errors.min()), ridges[int(errors.argmin())]

    def function(self, ridge: float, without: int | None = None) -> KernelRidge:
        """On the host."""
        solution = self._without(without).solve(self._prior, ridge)
        alpha = solution.value.to(HOST) if self.several else solution.value[:, 0].to(HOST)
        solve = Solve.of("posterior", "direct", solution, tolerance=0.0)
        return KernelRidge(self.clusters.embedding, self.clusters.centroids, alpha, 0.0, solve)

    def left_out_functions(self, ridge: float) -> dict[int, KernelRidge]:
        return {fold: self.function(ridge, without=fold) for fold in self.rows}

    def _without(self, fold: int | None) -> NormalEquations:
        """A fold that is the only one stays."""
        others = [own for each, own in self.equations.items() if each != fold]
        return reduce(add, others or self.equations.values())

    @cached_property
    def _prior(self) -> Tensor:
        return self.products.matrix(self.centres, self.centres)


def _shape(
    pilot: Sample,
    embedding: Embedding,
    kernels: tuple[str, ...],
    n_centres: int,
    options: CentroidOptions,
    products: Products,
) -> tuple[str, Embedding]:
    """The kernel and the scaled embedding with which a few centroids have the least held-out error."""
    clusters = _Clusters.of(pilot, embedding, min(n_centres, options.pilot_centres), options)
    radius = float(clusters.z.double().var(0, correction=0).sum().sqrt()) or 1.0

    def error(shape: tuple[str, float]) -> float:
        kernel, lengthscale = shape
        scaled = clusters.scaled(1 / (lengthscale * radius))
        folds = _Folds.of(pilot, scaled, replace(products, kernel=kernel))
        return folds.best_ridge(options.ridges)[0]

    kernel, lengthscale = min(itertools.product(kernels, options.lengthscales), key=error)
    return kernel, embedding.scaled(1 / (lengthscale * radius))


def _with_averaged_knots(embedding: Embedding, rows: Rows, least_rows: int) -> Embedding:
    """Refinement puts each knot on a row's value. It moves to the nearest mean of a run of rows."""
    embedding = moved(embedding, HOST)
    if (warps := embedding.warps) is None or not len(warps.columns):
        return embedding
    means = microaggregated(rows.x[:, warps.columns], least_rows).T.contiguous()
    above = torch.searchsorted(means, warps.knots).clamp(1, len(rows) - 1)
    low, high = means.gather(1, above - 1), means.gather(1, above)
    knots = torch.where(warps.knots - low < high - warps.knots, low, high)
    return replace(embedding, warps=replace(warps, knots=knots))
