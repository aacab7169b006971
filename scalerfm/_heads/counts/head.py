"""The head for counts and amounts: from a batch of raw rows to a law for each, over its exposure."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch

from scalerfm._conformal import WATCHED_COVERAGE, Errors, Offset, Recent, Scored
from scalerfm._encoding import CountTarget, Training
from scalerfm._heads.base import Evidence, Output
from scalerfm._heads.counts import following
from scalerfm._heads.counts.amounts import Amounts, usual_amounts
from scalerfm._heads.counts.dispersion import Dispersion
from scalerfm._heads.counts.first import FirstRate
from scalerfm._heads.counts.fitting import (
    Fitting,
    Stacked,
    fit_first_rate,
    gp_log_rates,
    opinions_of,
    working_rows,
)
from scalerfm._heads.counts.prediction import CountPrediction
from scalerfm._heads.counts.stack import Opinions, RateStack, fit_stack_and_dispersion
from scalerfm._heads.counts.working import Working
from scalerfm._heads.gp import Expectation, GPHead, Verdict, groups_in
from scalerfm._heads.held_out import HeldOut
from scalerfm._heads.level_gp import LevelRows
from scalerfm._heads.new_levels import Departure, NewLevels, still_lacking
from scalerfm._heads.regression.following import are_spread, compared_coordinates
from scalerfm._heads.traits import traits_of, with_held_out_traits
from scalerfm._metric import Embedding, Metric, MetricOptions
from scalerfm._posteriors import Posterior, PosteriorOptions, map_queries
from scalerfm._runtime import Context
from scalerfm._tables import Batch, labels
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows, Shards, in_blocks

_WATCHED_TAILS = np.array([1 - WATCHED_COVERAGE, 1 + WATCHED_COVERAGE]) / 2
_LEAST_IMPORTANCE = 0.02  # a row that lacks a lesser column is not worth a flag
_NO_NEIGHBOURS = (
    "neighbours needs likelihood='gaussian'. A model of counts holds log rates in place of its rows' "
    "amounts, and where events are rare no few rows stand behind a prediction. Use explain."
)


@dataclass(frozen=True, kw_only=True)
class CountHead(GPHead):
    """A row's mean is its exposure · the table's rate · exp(stack(first, GP) + offset)."""

    two_sided = True
    takes_exposure = True
    is_balanced = True

    counts: CountTarget
    first: FirstRate
    working: Working
    posterior: Posterior  # of the working response
    stack: RateStack
    dispersion: Dispersion
    novelty_threshold: float
    watched: tuple[str, ...]  # the columns that matter, and that training rows seldom lacked
    # From added rows.
    offset: Offset | None = None
    pools: Recent | None = None

    @staticmethod
    def learn_metric(training: Training, options: MetricOptions, context: Context) -> Metric:
        """The identity. The rounds need a first rate, so `fit` runs them."""
        identity = torch.eye(training.tuning.x.shape[1], dtype=torch.float64)
        return Metric(identity, Embedding(identity), identity.diagonal())

    @classmethod
    def fit(cls, output: Output, context: Context) -> Self:
        setup, counts = output.setup, output.setup.target
        assert isinstance(counts, CountTarget)
        fitting = Fitting.begin(setup, output.training, counts, context)
        regression = fitting.regression()
        metric = fitting.metric(regression, context)
        kernel, posterior = context.resume(
            "posterior", partial(fitting.posterior, regression, metric, context)
        )
        context = context.with_kernel(kernel)
        stacked = context.resume("stack", partial(fitting.stacked, regression, posterior, context))

        taught = in_blocks(fitting.taught)
        described = replace(output.training, everything=taught)
        schema = output._replace(training=described, metric=metric).schema(context)
        watched = (schema.importances >= _LEAST_IMPORTANCE) & ~setup.familiar_nulls
        return cls(
            schema=schema,
            kernel=kernel,
            counts=counts,
            first=fitting.first,
            working=fitting.working,
            posterior=posterior,
            watched=tuple(np.array(schema.encoder.inputs, object)[watched]),
            **Stacked(*stacked)._asdict(),
        )

    def fold_corrections(self, folds: list[HeldOut[Self]]) -> list[dict[str, Any]]:
        """One stack and one dispersion for all, from the folds' own rows: a short table has few others."""

        def described(fold: HeldOut[Self], batch: Batch) -> list[Array]:
            head = fold.model
            opinions = head._opinions(Evidence(head.encoder.encode(batch)), fold.context.products)
            return [np.array([*Amounts.of_batch(batch, self.counts), *opinions])]

        blocks = [block for fold in folds for (block,) in fold.scores(partial(described, fold))]
        y, usual, weight, *opinions = np.concatenate(blocks, 1)
        amounts = Amounts(y, usual, weight / weight.mean())
        stack, dispersion = fit_stack_and_dispersion(
            amounts, Opinions(*opinions), self.working.dispersion
        )
        return [{"stack": stack, "dispersion": dispersion}] * (1 + len(folds))

    @property
    def target(self) -> CountTarget:
        return self.counts

    @property
    def has_trees(self) -> bool:
        return bool(self.first.forests)

    @property
    def is_rough(self) -> bool:
        return True  # the first rate bends

    @cached_property
    def for_means(self) -> Self:
        return replace(self, posterior=self.posterior.for_means())

    def predict(
        self, batch: Batch, products: Products, evidence: Evidence | None = None
    ) -> CountPrediction:
        return self._predicted(batch, products, evidence)[0]

    def means(self, rows: Rows, products: Products) -> Array:
        gp = gp_log_rates(self.for_means.posterior, self.working, products, rows)
        return np.asarray(self.counts.rate * self._log_rate(self.first(rows), gp).exp().numpy())

    def score(self, batch: Batch, products: Products, evidence: Evidence | None = None) -> Scored:
        return self._scored(batch, *self._predicted(batch, products, evidence))

    def rolling_evidence(self, held_out: HeldOut[Self]) -> Callable[[Batch], Evidence | None]:
        """The first rate cannot learn from the latest rows one by one, so all are scored from the fit's."""
        return lambda _: None

    def verdict(self, batch: Batch, products: Products) -> Verdict:
        prediction, novelty = self._predicted(batch, products)
        lower, upper = prediction.quantiles(_WATCHED_TAILS).T
        covered = (lower <= batch.y) & (batch.y <= upper)
        return Verdict(self._scored(batch, prediction, novelty), prediction.place, covered)

    def recent_of(self, batch: Batch, call: int, products: Products) -> tuple[Recent, Array]:
        rows = self.encoder.encode(batch)
        prediction, novelty = self._predicted(batch, products, Evidence(rows))
        scored = self._scored(batch, prediction, novelty)
        assert scored.errors is not None and self.calibration is not None
        recent = Recent(
            call=np.full(len(batch), call),
            group=batch.group,
            weight=batch.weight,
            score=scored.score,
            place=prediction.place,
            residual=self._offset + batch.y / prediction.mean - 1,
            sd=np.sqrt(prediction.law.relative_variance),
            absurd=np.full(len(batch), np.nan),
            x=rows.x.numpy()[:, compared_coordinates(self.schema)],
            errors=with_held_out_traits(scored.errors, self.calibration, self.schema, batch),
        )
        return recent, prediction.far_out

    def followed(
        self, recent: Recent, is_stream: bool, batches: Shards[Batch], products: Products
    ) -> tuple[Self, float]:
        sums = batches.reduce(
            lambda batch: following.pool_sums(batch, self.predict(batch, products))
        )
        call = int(recent.call[-1])
        latest = following.pools_of(sums, call, self._offset)
        if not len(latest):
            return self, 0.0
        pools = latest if self.pools is None else self.pools.then(latest)
        is_general = is_stream or are_spread(recent.at(recent.call == call), self.schema)
        offset, jump = following.offset_after(self.offset or Offset(), pools, is_general)
        return replace(self, offset=offset, pools=None if jump else pools), jump

    def extended(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        """The first rate stays. So the GP is told of its own mean plus the whole residual over its share."""
        products = context.products

        def convert(rows: Rows) -> Rows:
            gp = gp_log_rates(self.posterior, self.working, products, rows)
            log_rate = self._log_rate(self.first(rows), gp) if len(rows) else gp
            own = self.working(rows, usual_amounts(rows, self.counts), log_rate)
            residual = own.y - self.working.standardise(log_rate)
            return replace(own, y=self.working.standardise(gp) + residual / self.stack.of_gp)

        return GPHead.extended(self, shards.map(convert).cache(), self._own(options), context)

    def refitted(self, shards: Shards[Rows], options: PosteriorOptions, context: Context) -> Self:
        width = len(self.schema.feature_matrix)
        first, _ = fit_first_rate(shards, width, self.counts, self.first.folds, options, context)
        converted = shards.map(partial(working_rows, self.working, self.counts, first))
        return GPHead.refitted(
            replace(self, first=first), converted.cache(), self._own(options), context
        )

    def expectation(self, batch: Batch, products: Products) -> Expectation:
        """In log rates, with the plain working response."""
        prediction, novelty = self._predicted(batch, products)
        log_rate = np.log(prediction.mean / (self.counts.rate * batch.exposures))
        z = log_rate + batch.y / prediction.mean - 1
        return Expectation(
            z[:, None], log_rate[:, None], np.sqrt(prediction.law.relative_variance), novelty
        )

    def learn_levels(self, levels: NewLevels, added: LevelRows) -> NewLevels:
        """A level may be far from the usual rate, so its working responses are taken about its own."""
        ratio = (1 + added.y - added.expected)[:, 0]
        precision = added.weight / added.spread**2
        level = np.unique(added.key, return_inverse=True)[1]
        own = ((np.bincount(level, precision * ratio) + 1) / (np.bincount(level, precision) + 1))[
            level
        ]
        z = added.expected + (np.log(own) + ratio / own - 1)[:, None]
        return levels.with_numbers(
            replace(added, y=z, weight=precision * self.working.usual_variance)
        )

    def check_neighbours(self, k: int) -> None:
        raise ValueError(_NO_NEIGHBOURS)

    def held_targets(self, near: Rows) -> Array:
        raise ValueError(_NO_NEIGHBOURS)

    def level_targets(self, near: LevelRows) -> Array:
        raise ValueError(_NO_NEIGHBOURS)

    @property
    def shared_variance(self) -> float:
        if self.offset is None or self.pools is None:
            return 0.0
        return (
            self.offset.shared_variance
            * float(np.mean(self.pools.sd**2))
            / self.working.usual_variance
        )

    @property
    def _offset(self) -> float:
        return 0.0 if self.offset is None else self.offset.value

    def _own(self, options: PosteriorOptions) -> PosteriorOptions:
        """For the GP, which has no trees and keeps as many centres as the fit chose."""
        solver = options.solver
        if self.posterior_name == "nystrom" and options.name != "nystrom":
            solver = replace(solver, n_centres=self.posterior.rank)
        return replace(options, trees=None, solver=solver)

    def _log_rate(self, first: Any, gp: Any) -> Any:
        return self.stack(first, gp) + self._offset

    def _opinions(self, evidence: Evidence, products: Products) -> Opinions:
        rows, moments = evidence
        if not len(rows):
            return Opinions(*np.empty((4, 0)))
        if moments is None:
            predict = torch.no_grad()(partial(self.posterior.predict, products))
            moments = map_queries(self.posterior, products, rows, predict)
        return opinions_of(self.first(rows), moments, self.working)

    def _predicted(
        self, batch: Batch, products: Products, evidence: Evidence | None = None
    ) -> tuple[CountPrediction, Array]:
        """With each row's novelty, in units of its threshold."""
        evidence = evidence or Evidence(self.encoder.encode(batch))
        first, gp, doubt, novelty = self._opinions(evidence, products)
        departure = Departure.of(self.new_levels, batch, evidence.rows)
        log_rate = self._log_rate(first, gp) + departure.shift
        if not np.isfinite(log_rate).all():
            raise FloatingPointError(
                "A prediction is not finite. The model may be damaged: load or fit it again."
            )
        novelty = novelty * departure.novelty_factor

        # A row that lacks a column also lacks that column's share of the log rate's variance.
        lacking, unknown_share = self._lacking(batch)
        of_level = (
            self.working.usual_variance * departure.function_share / (1 - departure.function_share)
        )
        unknown = np.expm1(unknown_share * self.working.spread**2) + of_level
        law = self.dispersion.law(self.counts.rate * batch.exposures, log_rate, doubt)
        law = replace(law, excess=law.excess + unknown)

        place = groups_in(self.calibration, batch)
        std_scale = 1.0 if self.calibration is None else self.calibration.std_scale(place)
        prediction = CountPrediction(
            mean=law.mean,
            far_out=self._is_far_out(novelty, self.novelty_threshold),
            lacking=lacking,
            std=std_scale * law.std,
            function_std=std_scale * law.mean * np.sqrt(self.dispersion.caution * doubt + unknown),
            law=law,
            power=self.dispersion.power,
            counts=self.counts,
            calibration=self.calibration,
            place=place,
        )
        return prediction, novelty / self.novelty_threshold

    def _lacking(self, batch: Batch) -> tuple[dict[str, Array], Array]:
        """For each column the rows that lack it, and for each row the importance of what it lacks."""
        lacking, share = {}, np.zeros(len(batch))
        for column, importance in zip(self.encoder.columns, self.schema.importances, strict=True):
            if (
                column.name in self.watched
                and (rows := still_lacking(column, batch, self.new_levels)).any()
            ):
                lacking[column.name] = rows
                share += importance * rows
        return lacking, share

    def _scored(self, batch: Batch, prediction: CountPrediction, novelty: Array) -> Scored:
        law = prediction.law
        z = (batch.y - law.mean) / law.std
        errors = Errors(z, law.std, traits_of(self.schema, batch), law.chance_of_any)
        groups = None if batch.by is None else labels(batch.by, "by")
        return Scored(
            prediction.untied_scores(batch), errors.tempered, novelty, groups, errors, batch.weight
        )
