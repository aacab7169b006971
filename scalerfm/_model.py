"""A fitted model: from a batch of raw rows to a predictive distribution for each."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from scalerfm._calibration.conformal import Calibration, Scored
from scalerfm._calibration.curves import Curves, Shape
from scalerfm._calibration.forecast import Forecast
from scalerfm._calibration.noise import NoiseModel
from scalerfm._data.batches import Batch
from scalerfm._data.target import Target
from scalerfm._data.values import labels
from scalerfm._posteriors.base import QUERY_ROWS, Moments, Posterior
from scalerfm._ridge import KernelRidge
from scalerfm._schema import Schema
from scalerfm_solvers._products import Products
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import in_blocks
from scalerfm_solvers._simd import Array


@dataclass(frozen=True)
class Prediction:
    """The predictive distributions of n rows, in the target's units."""

    mean: Array
    std: Array
    function_std: Array
    novelty: Array  # in units of the model's usual one, so that cross-fitted models can be pooled
    extrapolating: Array
    curves: Curves
    target: Target
    calibration: Calibration | None
    place: Array  # each row's calibration group

    def quantiles(self, levels: Array) -> Array:
        if self.calibration is None:
            scores = np.tile(ndtri(levels), (len(self.mean), 1))
        else:
            scores = self.calibration.scores(levels, self.place)
        return self.target.restore(self.curves.at(torch.from_numpy(scores)).numpy())

    def cdf(self, y: Array) -> Array:
        scores, (low, high) = self.scores(y), self.target.bounds
        levels = ndtr(scores) if self.calibration is None else self.calibration.levels(scores, self.place)
        return np.where(high is not None and y >= high, 1.0, np.where(low is not None and y < low, 0.0, levels))

    def scores(self, y: Array) -> Array:
        return self.curves.score(torch.from_numpy(self.target.standardise(y))).numpy()


@dataclass(frozen=True)
class PointModel:
    schema: Schema
    kernel: str
    function: KernelRidge

    def predict(self, batch: Batch, products: Products) -> Array:
        return self.schema.target.restore(self.function.predict(products, self.schema.encoder.encode(batch)).numpy())


@dataclass(frozen=True)
class Model:
    schema: Schema
    kernel: str
    posterior_name: str
    posterior: Posterior
    usual_novelty: float
    noise: NoiseModel | None
    shape: Shape
    calibration: Calibration | None = None

    def predict(self, batch: Batch, products: Products) -> Prediction:
        """If the calibration is by group, ``batch.columns`` must hold that column too."""
        place = np.full(len(batch), -1)
        if self.calibration is not None and (by := self.calibration.by) is not None:
            place = self.calibration.place(labels(batch.columns[by], f"column {by!r}"))
        parts = in_blocks(self.schema.encoder.encode(batch), QUERY_ROWS)
        return self.complete([(rows, self.posterior.predict(products, rows)) for rows in parts], place, products)

    def complete(self, parts: list[tuple[Rows, Moments]], place: Array, products: Products) -> Prediction:
        """Take the posterior's moments through the noise model, the quantile curves and the calibration."""
        forecasts = [Forecast.of(rows, moments, self.usual_novelty) for rows, moments in parts]
        forecasts = forecasts if self.noise is None else list(map(self.noise, forecasts))
        curves = [self.shape(forecast, self.posterior, products) for forecast in forecasts]
        moments, target = Moments.concatenate([moments for _, moments in parts]), self.schema.target
        mean, novelty = moments.mean.numpy(), moments.novelty.numpy() / self.usual_novelty
        variance = torch.cat([forecast.sd for forecast in forecasts]).square().numpy()
        if not np.isfinite(mean + variance).all():
            raise FloatingPointError("A prediction is not finite. The model may be damaged: load or fit it again.")

        std, limit = target.std(mean, variance), 1.0
        if self.calibration is not None:
            std, limit = std * self.calibration.std_scale(place), self.calibration.usual_novelty
        # Novelty cannot pass 1 / usual, and a row that nears it is far out whatever the calibration rows did.
        extrapolating = novelty > min(limit, (1 + 1 / self.usual_novelty) / 2) + 1e-6
        # Residuals show only the total. The posterior says what share of it is the function's.
        function_std = std * (moments.variance / moments.total).sqrt().numpy()
        joined = Curves(curves[0].grid, torch.cat([each.knots for each in curves]))
        return Prediction(
            target.mean(mean, variance),
            std,
            function_std,
            novelty,
            extrapolating,
            joined,
            target,
            self.calibration,
            place,
        )


def scored(prediction: Prediction, batch: Batch) -> Scored:
    """What calibration needs of an uncalibrated prediction."""
    groups = None if batch.by is None else labels(batch.by, "by")
    return Scored(prediction.scores(batch.y), (batch.y - prediction.mean) / prediction.std, prediction.novelty, groups)
