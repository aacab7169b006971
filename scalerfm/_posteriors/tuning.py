"""Fitting the local GP's prior on held-out rows: its mean's parts, its kernel, its neighbours and its scale."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from scipy.optimize import lsq_linear
from torch import Tensor

from scalerfm._encoding import Training
from scalerfm._metric import (
    Cases,
    Entities,
    Lessons,
    LocalKernel,
    ScaleOptions,
    fit_scales,
    new_entity_variance,
)
from scalerfm._posteriors.base import ByRow, novelty_threshold_of
from scalerfm._posteriors.mean import PriorMean
from scalerfm._posteriors.queries import QUERY_ROWS, over_shared_queries
from scalerfm._posteriors.vecchia import Queries, VecchiaPosterior
from scalerfm._runtime import Context
from scalerfm._trees import TreesIfPromising
from scalerfm_solvers._kernels import ON_HOST, Products
from scalerfm_solvers._machine import HOST, moved
from scalerfm_solvers._neighbours import side_by_side
from scalerfm_solvers._shards import Rows, sample

_SMOOTH, _TREES = 0, 1  # the places of g and h among a prior mean's parts


def tuned(
    gp: VecchiaPosterior,
    training: Training,
    trees: TreesIfPromising,
    options: ScaleOptions,
    context: Context,
    chooses_neighbours: bool = False,
) -> VecchiaPosterior:
    """From an untuned posterior. Without tuning rows it keeps its kernel, and has a constant mean."""
    others = sample(training.shards, QUERY_ROWS, context.seed("probe"))
    if not training.can_tune:
        constant = replace(gp, prior_mean=PriorMean(_mean_of(others)))
        return _LeftOut.of(constant, others, training, context).scaled(constant)

    tuning = training.tuning[: options.tuning_rows]
    rows = Rows.concatenate([tuning, others])[: max(len(tuning), QUERY_ROWS)]
    gp = replace(gp, prior_mean=replace(gp.prior_mean, constant=_mean_of(rows)))
    # The examples are few and the steps are small, so a card would spend them all on launches.
    on_host = replace(ON_HOST, kernel=context.products.kernel)

    def screen(prior_mean: PriorMean) -> _Screen:
        return _Screen.of(on_host, gp.kernel, near.cases(prior_mean).at(slice(len(tuning))))

    with context.progress.stage("Tuning", 1):
        nearest = _neighbourhoods(gp, rows, training, options.neighbours, 0, context)
        near = _Found(*moved((rows, nearest), HOST))
        errors = screen(gp.prior_mean).errors([_SMOOTH])
    with context.progress.stage("Boosting", 1, delay=0.5):
        candidate = replace(gp.prior_mean, trees=trees(errors))
    with context.progress.stage("Learning the scales", 1):
        screened = screen(candidate)
        parts = screened.useful_parts(options.least_mean_gain)
        has_steps = candidate.trees is not None and screened.trees_mend_large_errors(options)
        if has_steps:
            parts = sorted({*parts, _TREES})
        # Any other row has taught g its own target, and the trees of its neighbours' folds.
        count = len(tuning) if parts else len(rows)
        cases = near.cases(candidate).at(slice(count)).with_means(parts)
        gaps = cases.at(slice(0))
        if thinner := gp.thinner():
            some = slice(min(count, options.gap_rows))
            in_gaps = _in_gaps(thinner, rows[some], near.rows[some], training, options, context)
            gaps = in_gaps.cases(candidate).with_means(parts)
        spreads = gp.embedding(rows).x.double().std(0).to(HOST)
        if training.noise_unit is None:  # so the weights count observations, and state no noise
            cases, gaps = cases.as_observations(), gaps.as_observations()
        lessons = Lessons(cases, gaps, spreads, gp.kernel.ridge, has_steps, gp.embedding.has_key)

        may_have_nugget = training.noise_unit is None
        generator = context.generator("scales")
        kernel, fitted = fit_scales(on_host, lessons, may_have_nugget, options, generator)
        variance = float((cases.means[:, 0] @ fitted).square().mean())
        prior_mean = _weighed(candidate, dict(zip(parts, fitted.tolist(), strict=True)), variance)
        gp = replace(gp, kernel=kernel, prior_mean=prior_mean)
        if gp.embedding.has_key:
            doubt = new_entity_variance(on_host, lessons, kernel, fitted, options, generator)
            gp = replace(gp, entities=_entities(gp, near, doubt, training, options, context))
        left_out = _LeftOut.of(gp, tuning, training, context)
        if chooses_neighbours and len(tuning) >= options.neighbour_judges:
            fewer = gp.with_half_the_nearest()
            of_fewer = _LeftOut.of(fewer, tuning, training, context)
            of_function = options.least_function_gain * left_out.function_share
            if of_fewer.is_within(options.least_neighbours_gain + of_function, left_out):
                gp, left_out = fewer, of_fewer
        return left_out.scaled(gp)


def _entities(
    gp: VecchiaPosterior,
    found: "_Found",
    variance: float | None,
    training: Training,
    options: ScaleOptions,
    context: Context,
) -> Entities | None:
    """``variance`` is what a new one lacks, or None if entities have no effects."""
    if variance is None:
        return None
    share = options.entity_rows / training.n_rows
    entities = Entities.of(training.everything, gp.embedding, share, context.seed("entities"))
    near = found.near
    keys = gp.embedding(found.rows).x[:, -1]
    are_new = entities.are_new(keys, near.offsets[..., -1], near.weight[:, 1:])
    are_rare = float(are_new.double().mean()) <= options.most_new_entities
    return replace(entities, variance=variance, new_is_novel=are_rare)


def _weighed(candidate: PriorMean, coefficients: dict[int, float], variance: float) -> PriorMean:
    """g goes if it has no weight. The trees stay, since they tell the spread much even then."""
    smooth = candidate.smooth if coefficients.get(_SMOOTH) else None
    parts = [
        part for part, own in ((_SMOOTH, smooth), (_TREES, candidate.trees)) if own is not None
    ]
    kept = tuple(coefficients.get(part, 0.0) for part in parts)
    return replace(candidate, smooth=smooth, coefficients=kept, variance=variance)


def _mean_of(rows: Rows) -> float:
    return float(rows.y @ rows.weight / rows.weight.sum())


@dataclass(frozen=True)
class _Neighbourhoods(ByRow):
    """As `Cases`, with what the trees need to find their values later."""

    offsets: Tensor
    y: Tensor
    weight: Tensor
    smooth: Tensor  # g
    identity: Tensor


@dataclass(frozen=True)
class _Found:
    """Rows with their neighbours, on the host."""

    rows: Rows
    near: _Neighbourhoods

    def cases(self, prior_mean: PriorMean) -> Cases:
        near = self.near
        parts = [] if prior_mean.smooth is None else [near.smooth]
        if (trees := prior_mean.trees) is not None:
            at_neighbours = trees.out_of_fold_at(near.identity[:, 1:], otherwise=near.y[:, 1:])
            parts.append(torch.cat([trees.leave_one_out(self.rows)[:, None], at_neighbours], 1))
        means = prior_mean.centred(parts, near.y)
        return Cases(near.offsets, near.y - prior_mean.constant, near.weight, means)


def _neighbourhoods(
    gp: VecchiaPosterior, rows: Rows, training: Training, k: int, n_far: int, context: Context
) -> _Neighbourhoods:
    """Each row has k neighbours, of which ``n_far`` are from the largest of the nested samples."""
    k = min(k, gp.n_neighbours)
    assert gp.prior_mean.smooth is not None
    g = gp.prior_mean.smooth.function
    searches = [(gp.neighbours, k)]
    if 0 < n_far < k and gp.samples.indexes:
        searches = [(gp.neighbours, k - n_far), (gp.samples.indexes[0], n_far)]

    def find(products: Products, own: Rows, before: Tensor | None) -> _Neighbourhoods:
        queries = Queries.left_out(own, gp.embedding(own).x, before)
        near = side_by_side([queries.nearest(products, *search) for search in searches])
        pairs = [
            (own.y, near.y),
            (own.weight, near.weight),
            (g.predict(products, own), near.baseline),
            (own.identity, near.identity),
        ]
        fields = (torch.cat([first[:, None], rest], 1) for first, rest in pairs)
        return _Neighbourhoods(near.x - queries.z[:, None], *fields)

    return over_shared_queries(gp, rows, training.horizon, find, context)


def _in_gaps(
    thinner: list[VecchiaPosterior],
    rows: Rows,
    on_host: Rows,
    training: Training,
    options: ScaleOptions,
    context: Context,
) -> _Found:
    """Each row once for each thinner posterior, so that every prefix has as many of each."""
    k = options.neighbours
    parts = [_neighbourhoods(each, rows, training, k, k // 4, context) for each in thinner]
    order = torch.arange(len(parts) * len(rows)).view(len(parts), -1).T.flatten()
    return _Found(
        on_host[order % len(rows)], moved(_Neighbourhoods.concatenate(parts), HOST)[order]
    )


@dataclass(frozen=True)
class _Screen:
    """How much each part p of a prior mean could explain of the refined GP's errors.

    With that GP's mean l, the line adds p - w'p to l. A kernel that is trained on what p leaves
    also leans less on the neighbours, which adds p - l.
    """

    plain_errors: Tensor  # (q,) y - l
    directions: Tensor  # (q, j, 2) those two
    sizes: Tensor  # (q,) of the errors around each row, or the noisiest few would choose for all

    @classmethod
    def of(cls, products: Products, kernel: LocalKernel, cases: Cases) -> "_Screen":
        cases = cases.without_repeats()
        plain = cases.predicted(products, kernel, cases.y.new_zeros(cases.means.shape[2]))
        errors, slopes = plain.errors, plain.slopes
        variances = plain.cautious_variances
        towards = cases.means[:, 0] - (cases.y[:, 0] - errors)[:, None]
        return cls(errors, torch.stack([slopes, towards], 2), variances.sqrt())

    def errors(self, parts: list[int]) -> Tensor:
        """(q,) what is left by the best use of these parts."""
        if not parts:
            return self.plain_errors
        design = self.directions[:, parts].flatten(1)
        weighed = (design / self.sizes[:, None]).numpy(), (self.plain_errors / self.sizes).numpy()
        best = lsq_linear(*weighed, bounds=(0, 1), method="bvls").x
        return self.plain_errors - design @ torch.from_numpy(best)

    def useful_parts(self, least_gain: float) -> list[int]:
        """Those that each lower the squared error by this share. g is the first to have to show it."""
        parts = list(range(self.directions.shape[1]))
        for part in tuple(parts):
            others = [each for each in parts if each != part]
            if self._squares(parts) > (1 - least_gain) * self._squares(others):
                parts = others
        return parts

    def trees_mend_large_errors(self, options: ScaleOptions) -> bool:
        """Whether they gain more when every error counts in full. Beside a step, the sizes hide it."""
        in_full = replace(self, sizes=torch.ones_like(self.sizes))
        left, weighed = (
            each._squares([_SMOOTH, _TREES]) / (each._squares([_SMOOTH]) + 1e-300)
            for each in (in_full, self)
        )
        return left < weighed - options.least_mean_gain

    def _squares(self, parts: list[int]) -> float:
        return float((self.errors(parts) / self.sizes).square().sum())


@dataclass(frozen=True)
class _LeftOut(ByRow):
    """Rows that are each predicted from all the others."""

    weight: Tensor
    squares: Tensor  # of the errors
    variance: Tensor  # with the noise, at unit output scale
    noise: Tensor
    novelty: Tensor

    @classmethod
    def of(
        cls, gp: VecchiaPosterior, rows: Rows, training: Training, context: Context
    ) -> "_LeftOut":
        def leave_out(products: Products, own: Rows, before: Tensor | None) -> "_LeftOut":
            moments = gp.leave_one_out(products, own, before).weighed(own.weight)
            squares = (own.y - moments.mean).square()
            return cls(own.weight, squares, moments.total, moments.noise, moments.novelty)

        return over_shared_queries(gp, rows, training.horizon, leave_out, context)

    @property
    def function_share(self) -> float:
        """Of the variance, the part that is not noise."""
        return 1 - float(self.weight @ self.noise / (self.weight @ self.variance))

    def scaled(self, gp: VecchiaPosterior) -> VecchiaPosterior:
        """With the output scale and the novelty threshold that these rows give."""
        scale = self.weight @ self.squares / (self.weight @ self.variance)
        threshold = novelty_threshold_of(self.novelty)
        return replace(gp, scale=max(float(scale), 1e-12), novelty_threshold=threshold)

    def is_within(self, share: float, other: Self) -> bool:
        """Whether the squared error is at most this share above the other's, even a standard error on."""
        excess = self.weight * (self.squares - other.squares)
        return bool(excess.sum() + excess.norm() <= share * (self.weight @ other.squares))
