"""The stages of a fit to counts: a first rate, a GP on its working response, and their stack.

Where a row says much of its own rate, the GP is the usual one. Where events are rare, a row's
neighbours hold too few of them, and so would the samples that choose a metric and a kernel. The
metric is then learned from the first rate, the kernel from pools of rows, and the GP is a global one.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding import CountTarget, Training, microaggregated
from scalerfm._heads.counts.amounts import Amounts, Sample, usual_amounts
from scalerfm._heads.counts.dispersion import Dispersion
from scalerfm._heads.counts.first import FirstRate, Folds
from scalerfm._heads.counts.options import CountOptions
from scalerfm._heads.counts.pooling import pooled, prior_of
from scalerfm._heads.counts.stack import Opinions, RateStack, fit_stack_and_dispersion
from scalerfm._heads.counts.working import Working
from scalerfm._metric import Metric, learn_metric
from scalerfm._posteriors import (
    CentroidPosterior,
    ExactPosterior,
    Moments,
    NystromPosterior,
    Posterior,
    PosteriorOptions,
    fit_posterior,
    map_queries,
    novelty_threshold_of,
    over_shared_queries,
)
from scalerfm._runtime import Context
from scalerfm._setup import Setup
from scalerfm._trees import TreeOptions, most_tree_rows
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, moved
from scalerfm_solvers._shards import Rows, Shards, in_blocks, sample


class Stacked(NamedTuple):
    stack: RateStack
    dispersion: Dispersion
    novelty_threshold: float


def fit_first_rate(
    shards: Shards[Rows],
    width: int,
    counts: CountTarget,
    folds: Folds,
    posterior: PosteriorOptions,
    context: Context,
) -> tuple[FirstRate, Dispersion]:
    options = CountOptions.at(posterior.refinement.effort)
    least_rows = 1 if posterior.centroids is None else posterior.centroids.least_rows
    most_nodes = None if posterior.trees is None else posterior.trees.most_nodes
    options = replace(
        options, trees=replace(options.trees, least_rows=least_rows, most_nodes=most_nodes)
    )
    n_rows = most_tree_rows(width, posterior.trees or TreeOptions(always=False, thorough=False))
    with context.progress.stage("Boosting", 1, delay=0.5):
        rows = Sample.of(shards, n_rows, context.seed("trees"), options.zeros_an_event).weighted
        fit = partial(FirstRate.fit, rows, counts, folds, options, posterior.trees is not None)
        return context.on_a_worker(lambda _: fit())


def working_rows(working: Working, counts: CountTarget, first: FirstRate, rows: Rows) -> Rows:
    """Training rows as the GP takes them."""
    return working(rows, usual_amounts(rows, counts), first.out_of_fold(rows))


def gp_log_rates(posterior: Posterior, working: Working, products: Products, rows: Rows) -> Tensor:
    """On the rows' own device."""
    if not len(rows):
        return rows.y
    means = map_queries(
        posterior, products, rows, torch.no_grad()(partial(posterior.mean, products))
    )
    return working.centre + working.spread * means.to(rows.device)


def opinions_of(first: Tensor, moments: Moments, working: Working) -> Opinions:
    gp = working.centre + working.spread * moments.mean
    table = torch.stack([gp, working.spread**2 * moments.variance, moments.novelty])
    return Opinions(first.cpu().numpy(), *table.cpu().numpy())


@dataclass(frozen=True)
class Fitting:
    """One split's rows, with their first rate. The methods are the later stages, in order."""

    setup: Setup
    training: Training
    counts: CountTarget
    options: CountOptions
    first: FirstRate
    working: Working
    probe: Rows  # a uniform sample, on the host
    is_sparse: bool

    @classmethod
    def begin(cls, setup: Setup, training: Training, counts: CountTarget, context: Context) -> Self:
        """Fit the first rate, and judge by it how much one row says."""
        options = CountOptions.at(setup.options.metric.effort)
        probe = moved(
            sample(training.everything, options.balancing_rows, context.seed("probe")), HOST
        )
        # In time, the tuning rows must lie ahead of the first rate, as they do of the GP.
        shards = training.everything if training.horizon is None else training.shards
        folds = _folds(training, probe, options, context.seed("rate folds"))
        stage = partial(
            fit_first_rate, shards, probe.x.shape[1], counts, folds, setup.posterior, context
        )
        first, dispersion = context.resume("first rate", stage)

        log_rate = first.out_of_fold(probe)
        centre, signal = float(log_rate.mean()), float(log_rate.var(correction=0))
        doubt = options.doubt
        if setup.posterior.trees is None:  # so what a line leaves may well be no noise
            signal += dispersion.excess
            doubt += dispersion.excess / 2
            dispersion = replace(dispersion, excess=dispersion.excess / 2)
        noise = (
            dispersion.own_variance(usual_amounts(probe, counts), log_rate.exp())
            + dispersion.excess
        )
        usual_variance = 1 / float((probe.weight / noise).mean())

        is_sparse = signal < options.least_signal * usual_variance
        unit = usual_variance
        if is_sparse:  # so that a pool's weight is about 1
            unit *= min(options.pools / min(training.n_rows, options.pooled_rows), 1)
        working = Working(
            dispersion, doubt, centre, (signal + options.doubt) ** 0.5, usual_variance, unit
        )
        return cls(setup, training, counts, options, first, working, probe, is_sparse)

    def regression(self) -> Training:
        """The rows with their working responses, which are kept, since the trees cost more than a pass."""
        training = self.training
        convert = partial(working_rows, self.working, self.counts, self.first)
        tuning = convert(training.tuning)
        return replace(
            training,
            shards=training.shards.map(convert),
            tuning=tuning,
            everything=training.everything.map(convert).cache(),
        )

    def metric(self, regression: Training, context: Context) -> Metric:
        options = self.setup.options.metric
        if not self.is_sparse:
            return learn_metric(regression, options, context)
        rows = self.taught[: self.options.teaching_rows * 5 // 4]
        n_tuning = len(rows) // 5
        shards = in_blocks(rows[n_tuning:])
        taught = Training(shards, rows[:n_tuning], shards, len(rows) - n_tuning)
        return learn_metric(taught, options, context)

    @property
    def taught(self) -> Rows:
        """The probe, with the first rate for its targets."""
        y = self.working.standardise(self.first(self.probe))
        return replace(self.probe, y=y, baseline=torch.zeros_like(y))

    def posterior(
        self, regression: Training, metric: Metric, context: Context
    ) -> tuple[str, Posterior]:
        options = self.posterior_options
        if not self.is_sparse or options.name == "vecchia":
            return fit_posterior(regression, metric.embedding, options, context)

        rows = moved(
            sample(regression.everything, self.options.pooled_rows, context.seed("pools")), HOST
        )
        pools = pooled(rows, metric.embedding, self.options.pools)

        noise = self.working.unit / self.working.spread**2
        fit = partial(
            prior_of,
            pools=pools,
            embedding=metric.embedding,
            noise=noise,
            most_variance=self.options.most_variance,
            chooses_kernel=options.kernel is None,
        )
        with context.progress.stage("Fitting the likelihood", 1):
            kernel, embedding, hyperparameters = context.on_a_worker(lambda own: fit(own.products))
        context = context.with_kernel(kernel)
        if options.centroids is not None:
            return CentroidPosterior.fit(regression, embedding, options, context, hyperparameters)
        kind = ExactPosterior if options.name == "exact" else NystromPosterior
        return kernel, kind.fit(regression.everything, embedding, hyperparameters, options, context)

    @property
    def posterior_options(self) -> PosteriorOptions:
        """The trees are the first rate's. Under "auto", rare events get a GP on as many centres as pay."""
        options = replace(self.setup.posterior, trees=None)
        asked = self.setup.options.posterior
        if not self.is_sparse or asked is None or asked.name != "auto" or options.name == "exact":
            return options
        affordable = round((self.options.centre_work / self.training.n_rows) ** 0.5)
        n_centres = min(
            max(affordable, self.options.pools // 4), self.options.pools, options.solver.n_centres
        )
        return replace(options, name="nystrom", solver=replace(options.solver, n_centres=n_centres))

    def stacked(self, regression: Training, posterior: Posterior, context: Context) -> Stacked:
        """From left-out rows. The level then gives the training rows the total that they have."""
        training, working, counts = self.training, self.working, self.counts
        # The usual GP's metric has been trained on the other rows, and would flatter itself on them.
        are_related = training.grouped or training.horizon is not None
        apart = training.can_tune and (are_related or not self.is_sparse)
        shards = in_blocks(training.tuning) if apart else training.everything
        judged = Sample.of(
            shards, self.options.judged_rows, context.seed("stack"), self.options.zeros_an_event
        )
        rows = working_rows(working, counts, self.first, judged.rows)
        moments = self._left_out(regression, posterior, rows, apart and are_related, context)
        opinions = opinions_of(self.first.out_of_fold(judged.rows), moments, working)

        probe = self.probe
        amounts = Amounts.of(probe, counts)
        members = self.first.members(probe).numpy()
        first = members.mean(0)
        information = (
            amounts.weight * amounts.usual * np.exp((2 - working.dispersion.power) * first)
        )
        scatter = float(np.average(members.var(0), weights=information))
        stack, dispersion = fit_stack_and_dispersion(
            Amounts.of(judged.weighted, counts), opinions, working.dispersion, scatter
        )

        gp = context.on_a_worker(lambda own: gp_log_rates(posterior, working, own.products, probe))
        balanced = amounts.total(self.first.out_of_fold(probe).numpy())
        stacked = amounts.total(stack(first, gp.numpy()))
        threshold = novelty_threshold_of(
            microaggregated(torch.from_numpy(opinions.novelty), training.least_rows)
        )
        return Stacked(stack.raised(float(np.log(balanced / stacked))), dispersion, threshold)

    def _left_out(
        self,
        regression: Training,
        posterior: Posterior,
        rows: Rows,
        are_related: bool,
        context: Context,
    ) -> Moments:
        """A global GP leaves out one row, and not its group or its future. So it is refitted without those."""
        if not (are_related and posterior.holds_rows and posterior.name != "vecchia"):
            return over_shared_queries(
                posterior, rows, regression.horizon, posterior.leave_one_out, context
            )
        earlier = posterior.refit(regression.shards, self.posterior_options, context.aside())

        def predict(products: Products, own: Rows, _: Tensor | None) -> Moments:
            return earlier.predict(products, own)

        return over_shared_queries(earlier, rows, None, predict, context)


def _folds(training: Training, probe: Rows, options: CountOptions, seed: int) -> Folds:
    count = options.folds if training.n_rows <= options.long_rows else options.folds_of_a_long_table
    window = None
    if training.horizon is not None:
        earliest, latest = microaggregated(probe.time, training.least_rows).aminmax()
        window = min(training.horizon.span, float(latest - earliest) / (2 * count))
    return Folds(count, window, training.grouped, seed)
