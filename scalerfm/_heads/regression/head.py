"""The head for a number: from a batch of raw rows to a predictive distribution for each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from scalerfm._conformal import WATCHED_COVERAGE, Errors, Offset, Recent, Scored
from scalerfm._encoding import Target, Training, admit_real_rows
from scalerfm._heads.base import Evidence, Output
from scalerfm._heads.gp import Expectation, GPHead, Verdict, groups_in
from scalerfm._heads.held_out import HeldOut
from scalerfm._heads.level_gp import LevelRows
from scalerfm._heads.new_levels import Departure, NewLevels, still_lacking
from scalerfm._heads.regression import cross, following
from scalerfm._heads.regression.hiding import fit_unseen_values
from scalerfm._heads.regression.hurdle import Hurdle, untied
from scalerfm._heads.regression.known_noise import with_unexplained_noise
from scalerfm._heads.regression.prediction import Prediction
from scalerfm._heads.regression.spread import Spread, fit_spread
from scalerfm._heads.regression.standardised import Standardised
from scalerfm._heads.regression.together import fit_on_one_gp
from scalerfm._heads.traits import traits_of
from scalerfm._noise import Forecast, GapNoise, Masses, NoiseModel, Smearing, UnseenValues
from scalerfm._posteriors import (
    Moments,
    Posterior,
    PosteriorOptions,
    Searched,
    SharedGP,
    fit_posterior,
    map_queries,
    trust,
)
from scalerfm._quantiles import Shape, Stretch, Symmetric
from scalerfm._runtime import Context
from scalerfm._setup import Setup
from scalerfm._tables import Batch, labels
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows, Shards

_WATCHED_TAILS = np.array([1 - WATCHED_COVERAGE, 1 + WATCHED_COVERAGE]) / 2


@dataclass(frozen=True, kw_only=True)
class RegressionHead(GPHead):
    two_sided = True

    posterior: Posterior
    novelty_threshold: float
    noise: NoiseModel | None
    quantiles: Shape
    spread_sees_coordinates: bool
    smearing: Smearing | None = None  # under a transform
    masses: Masses | None = None  # `noise`, `quantiles` and `smearing` are then the interior's
    stretches: tuple[Stretch, ...] = ()  # of the sd and of the quantiles, if it was cross-fitted
    gap_noise: GapNoise | None = None
    unseen: UnseenValues | None = None
    offset: Offset | None = None  # from added rows

    @classmethod
    def fit(cls, output: Output, context: Context) -> Self:
        output = with_unexplained_noise(output, context)
        setup, _, training, metric = output
        posterior_stage = partial(
            fit_posterior,
            training,
            metric.embedding,
            setup.posterior,
            context,
            metric.rmse,
        )
        kernel, posterior = context.resume("posterior", posterior_stage)
        context = context.with_kernel(kernel)
        spread = context.resume("spread", partial(fit_spread, training, posterior, setup, context))
        return cls._of(output, posterior, Spread(*spread), context)

    @classmethod
    def fit_together(
        cls, outputs: Sequence[Output], training: Training, context: Context
    ) -> tuple[SharedGP, list[Self]]:
        return fit_on_one_gp(cls._of, outputs, training, context)

    @classmethod
    def _of(cls, output: Output, posterior: Posterior, spread: Spread, context: Context) -> Self:
        kernel = context.products.kernel
        schema = output.schema(context)
        return cls(schema=schema, kernel=kernel, posterior=posterior, **spread._asdict())

    def settle(self, options: PosteriorOptions) -> PosteriorOptions:
        return self.posterior.settle(self.kernel, options)

    def jackknifed(self, fold: HeldOut[Self], setup: Setup) -> Self:
        return replace(self, **cross.jackknife(fold, setup.posterior))

    def fold_corrections(self, folds: list[HeldOut[Self]]) -> list[dict[str, Any]]:
        return [{"stretches": each} for each in cross.fit_stretches(self, folds)]

    def with_doubts(self, trials: list[HeldOut[Self]], setup: Setup, context: Context) -> Self:
        stage = partial(fit_unseen_values, self.schema, trials, setup)
        return replace(self, unseen=context.resume("unseen values", stage))

    @property
    def target(self) -> Target:
        return self.schema.target

    @property
    def offset_value(self) -> float:
        return 0.0 if self.offset is None else self.offset.value

    @property
    def shared_variance(self) -> float:
        return 0.0 if self.offset is None else self.offset.shared_variance

    @cached_property
    def for_means(self) -> Self:
        """The mean never depends on the quantiles, and on the variance only under a transform."""
        plain = replace(self, quantiles=Symmetric(scaled=True))
        if self.target.transform is not None:
            return plain
        plain = replace(plain, posterior=self.posterior.for_means())
        # The chances of point masses move the mean, and they see the variance.
        return plain if self.masses else replace(plain, noise=None, gap_noise=None)

    def predict(
        self, batch: Batch, products: Products, evidence: Evidence | None = None
    ) -> Prediction:
        """Take the posterior's moments through the noise model, the quantiles and the calibration."""
        head = self
        if self.calibration is None and self.quantiles == Symmetric(scaled=False):
            head = replace(self, quantiles=Symmetric(scaled=True))  # a residual has no size yet
        return self.prediction_from(batch, head.forecast_of(batch, products, evidence))

    def prediction_from(self, batch: Batch, forecast: Standardised) -> Prediction:
        added_variance, causes = self._doubt(batch, forecast)
        place = groups_in(self.calibration, batch)
        if self.masses is not None and forecast.hurdle is not None and added_variance.any():
            hurdle = forecast.hurdle.widened(added_variance, self.masses)
            forecast = forecast.with_masses(hurdle, self.target)
            added_variance = np.zeros(len(batch))

        mean, std = self._mean_and_std(forecast)
        added = np.zeros(len(batch))  # to the variance, in the target's units
        if added_variance.any():
            mean, wider = self._mean_and_std(forecast, added_variance)
            added = wider**2 - std**2
        if self.calibration is not None:
            std = std * self.calibration.std_scale(place)
        # Residuals show only the total. The posterior says what share is the function's.
        function_std = std * np.sqrt(forecast.function_share)
        return Prediction(
            mean=mean,
            std=np.hypot(std, np.sqrt(added)),
            function_std=np.hypot(function_std, np.sqrt(added)),
            far_out=self._is_far_out(forecast.novelty, self.novelty_threshold),
            lacking=causes,
            curves=forecast.curves,
            added_variance=added_variance,
            target=self.target,
            calibration=self.calibration,
            place=place,
        )

    def means(self, rows: Rows, products: Products) -> Array:
        target = self.target
        if target.transform is not None or not len(rows):
            return self._mean_and_std(self.for_means.forecast(rows, products))[0]
        posterior = self.for_means.posterior
        means = map_queries(posterior, products, rows, partial(posterior.mean, products)).cpu()
        return target.restore((means + rows.baseline + self.offset_value).numpy())

    def score(self, batch: Batch, products: Products, evidence: Evidence | None = None) -> Scored:
        return self.scores_from(batch, self.forecast_of(batch, products, evidence))

    def scores_from(self, batch: Batch, forecast: Standardised) -> Scored:
        """They take no credit for the widening of incomplete rows."""
        target = self.target
        scores = forecast.curves.score(torch.from_numpy(target.standardise(batch.y))).numpy()
        if forecast.hurdle is not None:
            scores = untied(scores, batch, forecast.hurdle, target)
        mean, std = self._mean_and_std(forecast)
        # An absurd target keeps its rank, on which the guarantee rests, but would rule the std.
        z = np.where(target.absurd(batch.y), 1.0, (batch.y - mean) / std)
        groups = None if batch.by is None else labels(batch.by, "by")
        errors = Errors(z, std, traits_of(self.schema, batch))
        # In units of the threshold, so that cross-fitted models can be pooled.
        novelty = forecast.novelty / self.novelty_threshold
        return Scored(scores, z, novelty, groups, errors, batch.weight)

    def verdict(self, batch: Batch, products: Products) -> Verdict:
        forecast = self.forecast_of(batch, products)
        prediction = self.prediction_from(batch, forecast)
        lower, upper = prediction.quantiles(_WATCHED_TAILS).T
        covered = (lower <= batch.y) & (batch.y <= upper)
        return Verdict(self.scores_from(batch, forecast), prediction.place, covered)

    def recent_of(self, batch: Batch, call: int, products: Products) -> tuple[Recent, Array]:
        return following.recent_of(self, batch, call, products)

    def followed(
        self, recent: Recent, is_stream: bool, batches: Shards[Batch], products: Products
    ) -> tuple[Self, float]:
        offset, target, jump = following.followed(self, recent, is_stream)
        return replace(self, offset=offset, schema=replace(self.schema, target=target)), jump

    def admitting(self, batches: Shards[Batch], targets: Shards[Batch], seed: int) -> Self:
        target = admit_real_rows(self.target, self.encoder, batches, targets, seed)
        return replace(self, schema=replace(self.schema, target=target))

    def expectation(self, batch: Batch, products: Products) -> Expectation:
        """The spread is that of a normal with the calibrated interval."""
        forecast = self.forecast_of(batch, products)
        spread = forecast.sd
        if self.calibration is not None and forecast.hurdle is None:
            scores = self.calibration.pooled.at(_WATCHED_TAILS)
            lower, upper = forecast.curves.at(torch.tensor(scores).expand(len(batch), -1)).numpy().T
            spread = (upper - lower) / np.ptp(ndtri(_WATCHED_TAILS))
        y = self.target.standardise(batch.y)
        novelty = forecast.novelty / self.novelty_threshold
        return Expectation(y[:, None], forecast.mean[:, None], spread, novelty)

    def learn_levels(self, levels: NewLevels, added: LevelRows) -> NewLevels:
        return levels.with_numbers(added)

    def held_targets(self, near: Rows) -> Array:
        offset = 0.0 if self.offset is None else self.offset.at(near.position.numpy())
        return self.target.restore(near.y.numpy() + self._trend_at(near) + offset)

    def level_targets(self, near: LevelRows) -> Array:
        return self.target.restore(near.y[:, 0])

    def forecast_of(
        self, batch: Batch, products: Products, evidence: Evidence | None = None
    ) -> Standardised:
        """As `forecast`, with what has been learned of any new levels."""
        rows, known = evidence or Evidence(self.encoder.encode(batch))
        if not self.new_levels:
            return self.forecast(rows, products, known)
        departure = Departure.of(self.new_levels, batch, rows)
        rows = replace(rows, baseline=rows.baseline + torch.from_numpy(departure.shift))
        return self.forecast(rows, products, known).departing(departure)

    def forecast(
        self, rows: Rows, products: Products, known: Moments | None = None
    ) -> Standardised:
        """Before calibration. The moments are the posterior's, unless they are ``known``."""
        if not len(rows):
            return Standardised.of(
                torch.tensor([-1.0, 1.0], dtype=torch.float64), np.empty((0, 6)), np.empty(0)
            )
        rows = replace(rows, baseline=rows.baseline + self.offset_value)
        trend = rows.baseline.numpy()
        grids = []  # which are all the same
        # Inference mode makes the many small calls of a short batch cheaper.
        untracked = torch.inference_mode if products.on_host else torch.no_grad

        def work(own: Rows, moments: Moments | None = None) -> Tensor:
            with untracked():
                grid, table = self._spread(
                    own, moments or self.posterior.predict(products, own), products
                )
            grids.append(grid)
            return table

        if known is None:
            table = map_queries(self.posterior, products, rows, work).cpu().numpy()
        else:  # so nothing is searched
            table = map_queries(Searched(), products, rows, work, known).cpu().numpy()
        if not np.isfinite(table[:, :3]).all():
            raise FloatingPointError(
                "A prediction is not finite. The model may be damaged: load or fit it again."
            )
        own, of_masses = np.hsplit(table, [4 + len(grids[0])])
        forecast = Standardised.of(grids[0], own, trend)
        if self.stretches:
            forecast = forecast.stretched(self.stretches, self._trust(forecast))
        if self.masses is None:
            return forecast
        hurdle = Hurdle(of_masses[:, 1:], of_masses[:, 0] + trend, forecast.sd, forecast.curves)
        return forecast.with_masses(hurdle, self.target)

    def _spread(self, rows: Rows, moments: Moments, products: Products) -> tuple[Tensor, Tensor]:
        """The curves' grid, and a table for `Standardised.of`, with any interior's mean and chances after it."""
        if self.encoder.known_noise is not None:
            moments = moments.weighed(rows.weight)
        if self.gap_noise is not None:
            moments = self.gap_noise.beyond(self.novelty_threshold, rows, moments)
        forecast = Forecast.of(rows, moments, self.novelty_threshold, self.spread_sees_coordinates)
        of_masses = []
        if self.masses is not None:
            chances, forecast = self.masses(forecast)
            of_masses = [forecast.moments.mean[:, None], chances]
        if self.noise is not None:
            forecast = self.noise(forecast)
        curves = self.quantiles(forecast, self.posterior, products)
        share = self.posterior.function_share(moments, forecast.sd.square())
        summary = [moments.mean, moments.novelty, forecast.sd, share]
        return curves.grid, torch.cat([torch.stack(summary, 1), curves.knots, *of_masses], 1)

    def _mean_and_std(
        self, forecast: Standardised, added_variance: Array | float = 0.0
    ) -> tuple[Array, Array]:
        """In the target's units."""
        target = self.target
        if forecast.hurdle is not None:
            return self._mean_and_std_with_masses(forecast, forecast.hurdle)
        mean = forecast.mean
        if self.smearing is not None:
            # The factor was learned for the sd as it was before any stretch.
            growth = self.stretches[0].growth if self.stretches else 1
            log_factor = self.smearing.log_factor(mean - forecast.trend, forecast.sd / growth)
            mean = mean + self._trust(forecast) * log_factor / target.spread
        variance = forecast.sd**2 + added_variance
        return target.restore(target.log_normal_centre(mean, variance)), target.std(mean, variance)

    def _mean_and_std_with_masses(
        self, forecast: Standardised, hurdle: Hurdle
    ) -> tuple[Array, Array]:
        target = self.target
        interior = forecast._replace(mean=hurdle.mean, sd=hurdle.sd, hurdle=None)
        values = np.array([mass for mass in target.masses if mass is not None])
        mixture_mean, mixture_std = hurdle.moments(values, *self._mean_and_std(interior))
        if target.transform is not None:
            return mixture_mean, mixture_std
        # The posterior's mean follows added rows past a mass, which the mixture's cannot.
        mean = target.restore(forecast.mean)
        return mean, np.hypot(mixture_std, mixture_mean - mean)

    def _trust(self, forecast: Standardised) -> Array:
        return trust(torch.from_numpy(forecast.novelty), self.novelty_threshold).numpy()

    def _doubt(self, batch: Batch, forecast: Standardised) -> tuple[Array, dict[str, Array]]:
        """The variance to add for what each row lacks, and for each column the rows that it affects."""
        if self.unseen is None:
            return np.zeros(len(batch)), {}
        names = self.unseen.columns
        columns = self.encoder.by_name
        marks = np.array([still_lacking(columns[name], batch, self.new_levels) for name in names]).T
        if not marks.any():
            return np.zeros(len(batch)), {}
        doubt = self.unseen.doubt(marks, forecast.sd**2)
        affected = np.flatnonzero(doubt.causes.any(0))
        return doubt.variance, {names[place]: doubt.causes[:, place] for place in affected}

    def _trend_at(self, near: Rows) -> Array | float:
        """What the rows' y have lost. The local GP's index does not keep it, but it is a line in time."""
        sample = self.schema.sample
        if self.encoder.trend is None or sample is None:
            return 0.0
        if self.posterior_name != "vecchia":
            return near.baseline.numpy()
        line = np.polynomial.Polynomial.fit(sample.time.numpy(), sample.baseline.numpy(), 1)
        return np.asarray(line(near.time.numpy()))
