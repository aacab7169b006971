"""One local GP, valid at every distance (Vecchia, 1988).

With a prior mean m, and the GP's weights w on a query's neighbours,

    mean = m(x) + w'(y - m)

The kernel is a sum with a term for each scale. The neighbours are the k nearest rows, or half of
those where held-out rows need no more. A query that is more novel than they were gets all k, and
k / 2 from each of some nested samples, so that in a gap they lie on every side.
A query costs a search, and k³ / 3.

The variance is this GP's, plus that of the noise which m has fitted. Held-out rows show how wrong m
is among the data, but not beyond them. So m's own variance is added as the novelty goes from its
threshold to 1.

Where the rows form entities, the kernel has a term for their effects. A query of a new entity gets
the variance of what m has learned of those too. It is wholly novel, unless held-out rows were like it.

Rows that `extend` adds are unknown to m, and the kernel describes only what m leaves of the others.
As far as a query rests on added rows, its mean is that of the refined kernel's GP of y itself.
"""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from scalerfm._metric import (
    Conditioned,
    Embedding,
    Entities,
    LocalKernel,
    Refined,
    Solve,
    is_repeat,
)
from scalerfm._posteriors.base import Moments, Posterior, Support, remoteness
from scalerfm._posteriors.draws import LocalRule
from scalerfm._posteriors.error_features import local_error_features, tree_error_features
from scalerfm._posteriors.joint import Conditioning, local_covariance, with_diagonal
from scalerfm._posteriors.mean import GlobalFit, PriorMean
from scalerfm._posteriors.options import PosteriorOptions
from scalerfm._runtime import Context
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._neighbours import (
    Local,
    Neighbours,
    NestedSamples,
    OneOutput,
    build_index,
    extend_index,
    neighbour_noise,
    side_by_side,
    solve_local,
    with_rows_at,
)
from scalerfm_solvers._shards import Rows, Shards

# Saved thresholds and noise models were fitted with these: a change is a new format.
_NOVELTY_NEIGHBOURS = 16
_FAR_DIVISOR = 2


class Queries(NamedTuple):
    """q rows to predict."""

    rows: Rows
    z: Tensor  # (q, r)
    held_out: bool = False  # whether the index holds them, so that each must be left out
    before: Tensor | None = None  # (q,) a time, which each one's neighbours must precede
    by_group: bool = False  # whether each one's whole group is left out with it

    @classmethod
    def left_out(cls, rows: Rows, z: Tensor, before: Tensor | None) -> "Queries":
        """As `query_others` leaves them out. Asking for the groups once spares a card a wait for each search."""
        return cls(rows, z, True, before, before is not None or rows.grouped)

    def at(self, places: Tensor) -> "Queries":
        before = None if self.before is None else self.before[places]
        return self._replace(rows=self.rows[places], z=self.z[places], before=before)

    def nearest(self, products: Products, index: Neighbours | OneOutput, k: int) -> Rows:
        if self.by_group:
            return index.query(products, self.z, k, self.rows.group, self.before)
        if self.held_out:
            return index.query_without_own(products, self.rows.at(self.z), k)
        return index.query(products, self.z, k)


class Solved(NamedTuple):
    """q queries given one set of k neighbours each."""

    near: Rows
    repeats: Tensor  # (q,)
    own_parts: Tensor  # (q, j) of the prior mean, as `PriorMean.parts_at`
    near_parts: Tensor  # (q, k, j)
    gp: Conditioned  # of y - m
    mean: Tensor


class _Answer(NamedTuple):
    nearest: Solved
    plain_mean: Tensor  # of y itself, as `_plain`
    by_distance: Tensor  # the novelty, were there no entities
    novelty: Tensor
    unknown_effect: Tensor | None  # the variance that a query of a new entity lacks
    novel: Tensor  # the places of the queries that have far neighbours too
    with_far: Solved | None = None  # of those

    def merged(self, of_nearest: Tensor, of_novel: Tensor) -> Tensor:
        return of_nearest.index_copy(0, self.novel, of_novel)

    @property
    def mean(self) -> Tensor:
        own = self.nearest.mean
        return own if self.with_far is None else self.merged(own, self.with_far.mean)


@dataclass(frozen=True)
class VecchiaPosterior(Posterior):
    name = "vecchia"

    embedding: Embedding
    neighbours: Neighbours | OneOutput
    n_neighbours: int
    ridge: float  # of the products' kernel at unit scales, whose variance is the novelty
    kernel: LocalKernel
    prior_mean: PriorMean
    scale: float = 1.0
    samples: NestedSamples = field(default_factory=NestedSamples)
    novelty_threshold: float = 1.0
    first_added: int | None = None  # the position at which added rows begin
    n_usual: int | None = None  # of a query that is not novel, if fewer than `n_neighbours`
    entities: Entities | None = None

    @classmethod
    def untuned(
        cls,
        shards: Shards[Rows],
        refined: Refined,
        smooth: GlobalFit,
        n_neighbours: int,
        options: PosteriorOptions,
        context: Context,
    ) -> Self:
        """With the refined kernel, and a prior mean of zero."""
        neighbours = index_of(shards, refined.embedding, smooth, context)
        sizes = options.scales.sample_sizes(len(neighbours))
        samples = NestedSamples.of(neighbours.shards(context.runner), sizes, context.seed("nested"))
        ridge = float(refined.ridge)
        kernel = LocalKernel(torch.tensor(ridge, dtype=torch.float64))
        prior_mean = PriorMean(smooth=smooth, coefficients=(0.0,))
        return cls(
            refined.embedding, neighbours, n_neighbours, ridge, kernel, prior_mean, samples=samples
        )

    def refit(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        prior_mean = self.prior_mean.refit(shards, len(self.embedding.factor), options, context)
        return replace(self, prior_mean=prior_mean).rolling(shards, context)

    def with_trees_of(
        self, shards: Shards[Rows], options: PosteriorOptions, context: Context
    ) -> Self:
        """With only the trees trained again, on these rows."""
        width = len(self.embedding.factor)
        prior_mean = self.prior_mean.with_trees_of(shards, width, options, context)
        return replace(self, prior_mean=prior_mean)

    def rolling(self, shards: Shards[Rows], context: Context) -> Self:
        neighbours = index_of(shards, self.embedding, self.prior_mean.smooth, context)
        samples = self.samples.drawn_from(neighbours.shards(context.runner))
        return replace(self, neighbours=neighbours, samples=samples)

    def extend(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        """The prior mean stays as it is, since the index holds g at every row."""
        added = embedded(shards, self.embedding, self.prior_mean.smooth, context.products).cache()
        neighbours, first = extended(self.neighbours, added, context)
        return replace(
            self,
            neighbours=neighbours,
            samples=self.samples.extended(added),
            first_added=self.first_added or first,
        )

    def with_half_the_nearest(self) -> Self:
        """For queries among the data. In a gap, the other half still lowers the error by 3%."""
        return replace(self, n_usual=math.ceil(self.n_neighbours / 2))

    def thinner(self) -> list[Self]:
        pairs = self.samples.with_the_thinner()
        return [replace(self, neighbours=index, samples=rest) for index, rest in pairs]

    def attached(self, whole: Self, place: int) -> Self:
        """One output's numbers, with the parts that it shares with the others."""
        assert isinstance(whole.neighbours, Neighbours)
        shared = whole.prior_mean.smooth
        smooth = self.prior_mean.smooth and shared and shared.output(place)
        return replace(
            self,
            embedding=whole.embedding,
            neighbours=OneOutput(whole.neighbours, place),
            samples=whole.samples.output(place),
            prior_mean=replace(self.prior_mean, smooth=smooth),
            first_added=whole.first_added,
        )

    def detached(self) -> Self:
        """Without those parts, so that they are stored and moved once."""
        absent = cast(Any, None)
        smooth = self.prior_mean.smooth and replace(self.prior_mean.smooth, function=absent)
        prior_mean = replace(self.prior_mean, smooth=smooth)
        return replace(
            self, embedding=absent, neighbours=absent, samples=absent, prior_mean=prior_mean
        )

    def predict(self, products: Products, rows: Rows) -> Moments:
        return self._moments(self._search(products, Queries(rows, self.embedding(rows).x)))

    def mean(self, products: Products, rows: Rows) -> Tensor:
        return self._search(products, Queries(rows, self.embedding(rows).x)).mean

    def leave_one_out(self, products: Products, rows: Rows, before: Tensor | None) -> Moments:
        queries = Queries.left_out(rows, self.embedding(rows).x, before)
        return self._moments(self._search(products, queries))

    def given(self, products: Products, queries: Queries, near: Rows) -> Moments:
        """As `predict`, for queries whose nearest rows have been found already."""
        return self._moments(self._answer(products, queries, near))

    def conditioning(self, products: Products, rows: Rows) -> Conditioning:
        return self._condition(products, rows)[1]

    def covariance(self, products: Products, rows: Rows) -> Tensor:
        moments, conditioning = self._condition(products, rows)
        local = local_covariance(products, conditioning, self.kernel.components)
        return with_diagonal(local, moments.variance)

    @property
    def rule(self) -> LocalRule:
        return LocalRule(self.kernel.components, float(self.kernel.ridge), self._condition)

    def function_share(self, moments: Moments, variance: Tensor) -> Tensor:
        """The mean averages the noise of a wider region, so its error follows a row's own only halfway."""
        growth = (variance / moments.total).sqrt()
        return moments.variance / (moments.variance + growth * moments.noise)

    @property
    def prior_mean_variance(self) -> float:
        return self.prior_mean.variance

    @property
    def rank(self) -> int:
        return self.n_neighbours

    @property
    def solves(self) -> tuple[Solve, ...]:
        smooth = self.prior_mean.smooth
        return () if smooth is None else (smooth.function.solve,)

    @property
    def support(self) -> Support:
        return Support(self.embedding, self.neighbours, self.ridge)

    @property
    def index_file(self) -> Path | None:
        return self.neighbours.file

    @property
    def has_trees(self) -> bool:
        return self.prior_mean.trees is not None

    def locality(self, rows: Rows) -> Tensor:
        return self.neighbours.nearest_leaves(self.embedding(rows).x)

    def _search(self, products: Products, queries: Queries) -> _Answer:
        near = queries.nearest(products, self.neighbours, self.n_usual or self.n_neighbours)
        return self._answer(products, queries, near)

    def _answer(self, products: Products, queries: Queries, near: Rows) -> _Answer:
        nearest = self.solve(products, queries, near)
        plain = self._plain(products, queries.z, near, _NOVELTY_NEIGHBOURS)
        plain_mean, by_distance = self.prior_mean.constant + plain.mean, plain.variance.clamp(0, 1)
        novelty, unknown_effect = self._of_entities(queries, near, by_distance)
        novel = (novelty > self.novelty_threshold).nonzero()[:, 0]
        answer = _Answer(nearest, plain_mean, by_distance, novelty, unknown_effect, novel)
        if not len(novel) or not self.samples.indexes:
            return answer
        own = queries.at(novel)
        k = self.n_neighbours
        near = near[novel] if self.n_usual is None else own.nearest(products, self.neighbours, k)
        count = math.ceil(k / _FAR_DIVISOR)
        far = [own.nearest(products, index, count) for index in self.samples.indexes]
        both = side_by_side([near, *far])
        return answer._replace(with_far=self.solve(products, own, both, nearest.own_parts[novel]))

    def _of_entities(
        self, queries: Queries, near: Rows, novelty: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The novelty once new entities count, and the variance that their queries lack."""
        if (entities := self.entities) is None:
            return novelty, None
        keys = queries.z[:, -1]
        is_new = entities.are_new(keys, near.x[..., -1] - keys[:, None], near.weight)
        if entities.new_is_novel:
            novelty = novelty.masked_fill(is_new, 1)
        return novelty, entities.variance * is_new.double()

    def solve(
        self, products: Products, queries: Queries, near: Rows, own_parts: Tensor | None = None
    ) -> Solved:
        """The line at the top. ``own_parts`` spares finding the prior mean's parts again."""
        m = self.prior_mean
        offsets = near.x - queries.z[:, None]
        repeats = is_repeat(offsets, near.weight)
        if own_parts is None:
            own_parts = m.parts_at(products, queries.rows, twins(queries, near, repeats))
        near_parts = m.parts_near(near)
        kernel = self.kernel.on(offsets.device)
        gp = kernel.condition(products, offsets, near.y - m(near_parts), near.weight)
        mean = m(own_parts) + gp.mean
        if self.first_added is not None and any(m.coefficients):
            plain = self._plain(products, queries.z, near)
            shares = plain.weights.abs()
            added = (shares * (near.position >= self.first_added)).sum(1) / (shares.sum(1) + 1e-300)
            mean = mean.lerp(m.constant + plain.mean, added)
        return Solved(near, repeats, own_parts, near_parts, gp, mean)

    def _plain(self, products: Products, z: Tensor, near: Rows, k: int | None = None) -> Local:
        """The refined kernel's GP of y - c itself, on the k nearest.

        Its variance is the novelty, since what m leaves may look alike at every distance.
        """
        noise = neighbour_noise(self.ridge, near.weight[:, :k])
        y = near.y[:, :k] - self.prior_mean.constant
        return solve_local(products, near.x[:, :k] - z[:, None], noise, y)

    def _moments(self, answer: _Answer) -> Moments:
        variance = answer.nearest.gp.variance
        if answer.with_far is not None:
            variance = answer.merged(variance, answer.with_far.gp.variance)
        beyond = remoteness(answer.by_distance, self.novelty_threshold)
        variance = variance + self._fitted_noise
        variance = self.scale * variance + self.prior_mean.variance * beyond
        noise = self.scale * answer.nearest.gp.noise
        features = self._error_features(answer.nearest, answer.plain_mean)
        if answer.unknown_effect is not None:
            variance = variance + answer.unknown_effect
        return Moments(answer.mean, variance, noise, answer.novelty, features)

    @property
    def _fitted_noise(self) -> float:
        """The variance of m from its rows' noise, at unit output scale. The ridge lies on the host."""
        return self.prior_mean.noise_share * float(self.kernel.ridge)

    def _error_features(self, solved: Solved, plain_mean: Tensor) -> Tensor:
        near, repeats, own_parts, near_parts, gp, mean = solved
        features = [local_error_features(gp.local, near, mean), repeats[:, None]]
        if self.has_trees:
            c = self.prior_mean.constant
            residuals = (gp.weights * (near.y - c - near_parts[..., -1])).sum(1)
            features.append(tree_error_features(c + own_parts[:, -1], residuals, plain_mean))
        return torch.cat(features, 1)

    def _condition(self, products: Products, rows: Rows) -> tuple[Moments, Conditioning]:
        """Queries without far neighbours get empty places, so that all have as many."""
        z = self.embedding(rows).x
        answer = self._search(products, Queries(rows, z))
        near, gp = answer.nearest.near, answer.nearest.gp
        weights, variance = gp.weights, gp.error_variance
        if (with_far := answer.with_far) is not None:
            near = with_rows_at(near, answer.novel, with_far.near)
            padded = torch.nn.functional.pad(weights, (0, near.y.shape[1] - weights.shape[1]))
            weights = answer.merged(padded, with_far.gp.weights)
            variance = answer.merged(variance, with_far.gp.error_variance)
        noise = self.kernel.on(z.device).noise(near.weight)
        return self._moments(answer), Conditioning(z, near, noise, weights, variance)


def twins(queries: Queries, near: Rows, repeats: Tensor) -> Tensor:
    """(q,) the identity of the training row that each query is or repeats, or else its own."""
    own = queries.rows.identity
    return own if queries.held_out else torch.where(repeats, near.identity[:, 0], own)


def embedded(
    shards: Shards[Rows], embedding: Embedding, smooth: GlobalFit | None, products: Products
) -> Shards[Rows]:
    """The rows as the index holds them, with g as their baseline."""
    if smooth is None:
        return shards.map(embedding)
    g = smooth.function

    def embed(rows: Rows) -> Rows:
        return replace(embedding(rows), baseline=g.predict(products, rows, rough=True))

    return shards.map(embed)


def extended(
    index: Neighbours | OneOutput, added: Shards[Rows], context: Context
) -> tuple[Neighbours, int]:
    """The index with these embedded rows too, and the position at which they begin."""
    first = added.reduce(lambda rows: int(rows.position.min()) if len(rows) else math.inf, min)
    seed = context.seed("cells")
    if isinstance(index, OneOutput):  # which takes leave of the other outputs
        everything = added.then(index.shards(added.runner))
        return build_index(context.products, everything, seed), int(first)
    return extend_index(context.products, index, added, seed), int(first)


def index_of(
    shards: Shards[Rows], embedding: Embedding, smooth: GlobalFit | None, context: Context
) -> Neighbours:
    with context.progress.over("Indexing", shards, passes=1.5) as watched:
        rows = embedded(watched, embedding, smooth, context.products)
        return build_index(context.products, rows, context.seed("cells"))
