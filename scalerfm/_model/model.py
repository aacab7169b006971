"""A fitted model: from a batch of raw rows to a predictive distribution for each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._calibration import (
    Adaptation,
    Calibration,
    Curves,
    Errors,
    Offset,
    Recent,
    Scored,
    Scores,
    Shape,
    Stretch,
    Symmetric,
    spread_of,
)
from scalerfm._encoding import Encoder, Sketch, Target
from scalerfm._metric import KernelRidge, Solve
from scalerfm._model.coverage import RunningCoverage
from scalerfm._model.hurdle import Hurdle, untied
from scalerfm._model.new_levels import Departure, NewLevels, still_lacking
from scalerfm._model.prediction import Prediction
from scalerfm._model.schema import Schema
from scalerfm._model.traits import traits_of
from scalerfm._noise import Forecast, Masses, NoiseModel, Smearing, UnseenValues
from scalerfm._posteriors import Moments, Posterior, Searched, map_queries, trust
from scalerfm._tables import Batch, Vocabulary, labels
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, Transient, moved
from scalerfm_solvers._shards import Rows

_MARGIN = 1.02  # arbitrary, or rows that are all equally novel could all count as extrapolating
_LEAST_SLOPE = 1e-12  # keeps knots apart in float64 where a model has no error at all


@dataclass(frozen=True)
class PointModel:
    schema: Schema
    kernel: str
    function: KernelRidge

    @property
    def solves(self) -> tuple[Solve, ...]:
        return *self.schema.solves, self.function.solve

    @property
    def columns(self) -> list[str]:
        return self.schema.encoder.inputs

    def predict(self, batch: Batch, products: Products) -> Array:
        return self.means(self.schema.encoder.encode(batch), products)

    def means(self, rows: Rows, products: Products) -> Array:
        """Those of `predict`, for encoded rows."""
        if not len(rows):
            return np.empty(0)
        rows = moved(rows, products.device)
        return self.schema.target.restore(self.function.predict(products, rows).cpu().numpy())


class Standardised(NamedTuple):
    """The uncalibrated forecasts of n rows, on the host."""

    mean: Array
    novelty: Array
    sd: Array
    function_share: Array  # of the variance
    curves: Curves
    trend: Array  # which the mean and the curves include
    hurdle: Hurdle | None = None  # if the target has masses

    @classmethod
    def of(cls, grid: Tensor, table: Array, trend: Array) -> Self:
        """From one table, which comes back from a card in one copy."""
        mean, novelty, sd, function_share = table[:, :4].T.copy()
        knots = torch.from_numpy(table[:, 4:] + trend[:, None]) + _LEAST_SLOPE * grid
        return cls(mean + trend, novelty, sd, function_share, Curves(grid, knots), trend)

    def at(self, rows: Array) -> "Standardised":
        by_row = "mean", "novelty", "sd", "function_share", "curves", "trend"
        return self._replace(
            hurdle=self.hurdle and self.hurdle.at(rows),
            **{name: getattr(self, name)[rows] for name in by_row},
        )

    def stretched(self, stretches: tuple[Stretch, ...], trusted: Array) -> "Standardised":
        of_sd, of_quantiles = stretches
        factors = of_quantiles.factors(spread_of(self.curves), trusted)
        sd = self.sd * of_sd.factors(self.sd, trusted)
        return self._replace(sd=sd, curves=self.curves.stretched(factors))

    def departing(self, departure: Departure) -> "Standardised":
        """With the spread of rows of new levels. That of a target with masses follows from its mean."""
        forecast = self._replace(novelty=self.novelty * departure.novelty_factor)
        if self.hurdle is not None:
            return forecast
        factor = np.sqrt(departure.variance_factor)
        added_share = (1 - self.function_share) * departure.function_share
        return forecast._replace(
            sd=self.sd * factor,
            function_share=self.function_share + added_share,
            curves=self.curves.stretched(factor),
        )

    def with_masses(self, hurdle: Hurdle, target: Target) -> "Standardised":
        """With the sd and the curves of the masses and the interior together."""
        values = target.standardised_masses
        _, sd = hurdle.moments(values[np.isfinite(values)], hurdle.mean, hurdle.sd)
        return self._replace(sd=sd, curves=hurdle.whole_curves(target), hurdle=hurdle)


@dataclass(frozen=True)
class Model(Transient):
    schema: Schema
    kernel: str
    posterior_name: str
    posterior: Posterior
    novelty_threshold: float
    noise: NoiseModel | None
    quantiles: Shape
    spread_sees_coordinates: bool
    calibration: Calibration | None = None
    # Models from before format 3 have none of these.
    smearing: Smearing | None = None  # under a transform
    unseen: UnseenValues | None = None
    sketch: Sketch | None = None  # of the rows that it was fitted to
    # From the first `observe` on.
    adaptation: Adaptation | None = None
    running_coverage: RunningCoverage | None = None
    masses: Masses | None = None  # `noise`, `quantiles` and `smearing` are then the interior's
    stretches: tuple[Stretch, ...] = ()  # of the sd and of the quantiles, if it was cross-fitted
    # From added rows.
    recent: Recent | None = None
    offset: Offset | None = None
    unwidened: tuple[Scores, ...] = ()  # pooled and by group, if `update` has widened them
    new_levels: tuple[NewLevels, ...] = ()

    @property
    def solves(self) -> tuple[Solve, ...]:
        return self.schema.solves + self.posterior.solves

    @property
    def index_files(self) -> list[Path]:
        return [] if (file := self.posterior.index_file) is None else [file]

    @property
    def target(self) -> Target:
        return self.schema.target

    @property
    def encoder(self) -> Encoder:
        return self.schema.encoder

    @property
    def columns(self) -> list[str]:
        """Those that a prediction reads."""
        if self.calibration is None or self.calibration.by is None:
            return self.schema.encoder.inputs
        return [*self.schema.encoder.inputs, self.calibration.by]

    @property
    def offset_value(self) -> float:
        """What jumps in the target since the fit add to every standardised mean."""
        return 0.0 if self.offset is None else self.offset.value

    @cached_property
    def for_means(self) -> "Model":
        """The mean never depends on the quantiles, and on the variance only under a transform."""
        plain = replace(self, quantiles=Symmetric(scaled=True))
        if self.schema.target.transform is not None:
            return plain
        return replace(plain, posterior=self.posterior.for_means())

    @cached_property
    def notices(self) -> set[str]:
        """What this process has been told of the model already."""
        return set()

    def predict(
        self, batch: Batch, products: Products, forecast: Standardised | None = None
    ) -> Prediction:
        """Take the posterior's moments through the noise model, the quantiles and the calibration.

        The batch must hold `columns`.
        """
        model = self
        if self.calibration is None and self.quantiles == Symmetric(scaled=False):
            model = replace(self, quantiles=Symmetric(scaled=True))  # a residual has no size yet
        if forecast is None:
            forecast = model.forecast_of(batch, products)
        added_variance, causes = self._doubt(batch, forecast)
        place = self.groups_in(self.calibration, batch)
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
            far_out=is_far_out(forecast.novelty, self.novelty_threshold, self.calibration),
            lacking=causes,
            curves=forecast.curves,
            added_variance=added_variance,
            target=self.schema.target,
            calibration=self.calibration,
            place=place,
        )

    def means(self, rows: Rows, products: Products) -> Array:
        """Those of `predict`, for encoded rows that lack no value."""
        target = self.schema.target
        if target.transform is not None or not len(rows):
            return self._mean_and_std(self.for_means.forecast(rows, products))[0]
        posterior = self.for_means.posterior
        means = map_queries(posterior, products, rows, partial(posterior.mean, products)).cpu()
        return target.restore((means + rows.baseline + self.offset_value).numpy())

    def score(
        self, batch: Batch, products: Products, forecast: Standardised | None = None
    ) -> Scored:
        """What the conformal step needs. It takes no credit for the widening of incomplete rows."""
        target = self.schema.target
        if forecast is None:
            forecast = self.forecast_of(batch, products)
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

    def forecast_of(
        self,
        batch: Batch,
        products: Products,
        rows: Rows | None = None,
        known: Moments | None = None,
    ) -> Standardised:
        """As `forecast`, with what has been learned of any new levels. ``rows`` are the batch's, encoded."""
        if rows is None:
            rows = self.schema.encoder.encode(batch)
        if not self.new_levels:
            return self.forecast(rows, products, known=known)
        departure = Departure.of(self.new_levels, batch, rows)
        rows = replace(rows, baseline=rows.baseline + torch.from_numpy(departure.shift))
        return self.forecast(rows, products, known=known).departing(departure)

    def forecast(
        self,
        rows: Rows,
        products: Products,
        moments_of: Callable[[Rows], Moments] | None = None,
        known: Moments | None = None,
    ) -> Standardised:
        """Before calibration. The moments are the posterior's, unless they are ``known`` or have another source."""
        find_moments = moments_of or partial(self.posterior.predict, products)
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
                grid, table = self._spread(own, moments or find_moments(own), products)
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
        if self.schema.encoder.known_noise is not None:
            moments = moments.weighed(rows.weight)
        forecast = Forecast.of(rows, moments, self.novelty_threshold, self.spread_sees_coordinates)
        of_masses = []
        if self.masses is not None:
            chances, forecast = self.masses(forecast)
            of_masses = [forecast.moments.mean[:, None], chances]
        if self.noise is not None:
            forecast = self.noise(forecast)
        curves = self.quantiles(forecast, self.posterior, products)
        summary = [moments.mean, moments.novelty, forecast.sd, moments.variance / moments.total]
        return curves.grid, torch.cat([torch.stack(summary, 1), curves.knots, *of_masses], 1)

    def _mean_and_std(
        self, forecast: Standardised, added_variance: Array | float = 0.0
    ) -> tuple[Array, Array]:
        """In the target's units."""
        target = self.schema.target
        if (hurdle := forecast.hurdle) is not None and target.transform is not None:
            interior = forecast._replace(mean=hurdle.mean, sd=hurdle.sd, hurdle=None)
            values = np.array([mass for mass in target.masses if mass is not None])
            return hurdle.moments(values, *self._mean_and_std(interior))
        mean = forecast.mean
        if self.smearing is not None:
            # The factor was learned for the sd as it was before any stretch.
            growth = self.stretches[0].growth if self.stretches else 1
            log_factor = self.smearing.log_factor(mean - forecast.trend, forecast.sd / growth)
            mean = mean + self._trust(forecast) * log_factor / target.spread
        variance = forecast.sd**2 + added_variance
        return target.restore(target.log_normal_centre(mean, variance)), target.std(mean, variance)

    def _trust(self, forecast: Standardised) -> Array:
        return trust(torch.from_numpy(forecast.novelty), self.novelty_threshold).numpy()

    def _doubt(self, batch: Batch, forecast: Standardised) -> tuple[Array, dict[str, Array]]:
        """The variance to add for what each row lacks, and for each column the rows that it affects."""
        if self.unseen is None:
            return np.zeros(len(batch)), {}
        columns = {column.name: column for column in self.schema.encoder.columns}
        names = self.unseen.columns
        marks = np.stack(
            [still_lacking(columns[name], batch, self.new_levels) for name in names], 1
        )
        doubt = self.unseen.doubt(marks, forecast.sd**2)
        affected = np.flatnonzero(doubt.causes.any(0))
        return doubt.variance, {names[place]: doubt.causes[:, place] for place in affected}

    @staticmethod
    def groups_in(calibration: Calibration | None, batch: Batch) -> Array:
        """Each row's place among the calibration's groups, or -1."""
        if calibration is None or (by := calibration.by) is None:
            return np.full(len(batch), -1)
        known = Vocabulary(calibration.labels)
        return calibration.place(known.labels(batch.columns[by], f"column {by!r}"))


def is_far_out(novelty: Array, threshold: float, calibration: Calibration | None) -> Array:
    among_held_out = 1.0 if calibration is None else calibration.novelty_threshold
    # Halfway to the prior's, a row is far out whatever the calibration rows did.
    halfway = (1 + 1 / threshold) / 2
    return np.asarray(novelty / threshold > min(_MARGIN * among_held_out, halfway) + 1e-6)
