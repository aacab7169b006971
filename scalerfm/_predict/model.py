"""A fitted model: from a batch of raw rows to a predictive distribution for each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from scalerfm._calibration import Calibration, Curves, Scored, Shape
from scalerfm._encoding import Target
from scalerfm._metric import KernelRidge, Solve
from scalerfm._noise import Forecast, NoiseModel
from scalerfm._posteriors import ExactPosterior, Moments, Posterior, VecchiaPosterior, over_queries, visiting_order
from scalerfm._predict.schema import Schema
from scalerfm._tables import Batch, labels
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, Transient, moved
from scalerfm_solvers._neighbours import RecordFile
from scalerfm_solvers._shards import Rows

_MARGIN = 1.02  # or rows that are all equally novel could all count as extrapolating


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

    @property
    def solves(self) -> tuple[Solve, ...]:
        return *self.schema.solves, self.function.solve

    @property
    def columns(self) -> list[str]:
        return self.schema.encoder.inputs

    def predict(self, batch: Batch, products: Products) -> Array:
        rows = moved(self.schema.encoder.encode(batch), products.device)
        return self.schema.target.restore(self.function.predict(products, rows).cpu().numpy())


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

    @property
    def solves(self) -> tuple[Solve, ...]:
        return self.schema.solves + self.posterior.solves

    @property
    def index_file(self) -> Path | None:
        records = self.posterior.neighbours.records if isinstance(self.posterior, VecchiaPosterior) else None
        return records.path if isinstance(records, RecordFile) else None

    @property
    def columns(self) -> list[str]:
        """Those that a prediction reads."""
        by = [] if self.calibration is None or self.calibration.by is None else [self.calibration.by]
        return [*self.schema.encoder.inputs, *by]

    @cached_property
    def posterior_for_means(self) -> Posterior:
        """Without a transform the mean does not depend on the variance, so none need be solved for."""
        if isinstance(self.posterior, ExactPosterior) and self.schema.target.transform is None:
            return self.posterior.without_variance_solves()
        return self.posterior

    def predict(
        self,
        batch: Batch,
        products: Products,
        moments_of: Callable[[Rows], Moments] | None = None,
        rows: Rows | None = None,
    ) -> Prediction:
        """Take the posterior's moments through the noise model, the quantile curves and the calibration.

        If the calibration is by group, ``batch.columns`` must hold that column too. The batch's encoded ``rows``
        and the source of their moments can be replaced.
        """
        place, encoded = np.full(len(batch), -1), self.schema.encoder.encode(batch) if rows is None else rows
        if self.calibration is not None and (by := self.calibration.by) is not None:
            place = self.calibration.place(labels(batch.columns[by], f"column {by!r}"))
        find = moments_of or partial(self.posterior.predict, products)
        order = visiting_order(self.posterior, products, encoded)
        encoded = moved(encoded, products.device)
        # Inference mode makes the many small calls of a short batch cheaper.
        untracked = torch.inference_mode if products.on_host else torch.no_grad

        def work(part: slice) -> tuple[Tensor, Tensor]:
            with untracked():
                own = encoded[part if order is None else order[part]]
                forecast = Forecast.of(own, find(own), self.novelty_threshold, not self.spread_sees_coordinates)
                forecast = forecast if self.noise is None else self.noise(forecast)
                curves, moments = self.quantiles(forecast, self.posterior, products), forecast.moments
                summary = torch.stack([moments.mean, moments.novelty, forecast.sd, moments.variance / moments.total], 1)
                return curves.grid, torch.cat([summary, curves.knots], 1)

        grids, parts = zip(*over_queries(self.posterior, products, len(batch), work), strict=True)
        table, target = torch.cat(parts).cpu().numpy(), self.schema.target
        table = table if order is None else table[order.numpy().argsort()]
        (mean, novelty, sd, share), knots = table[:, :4].T.copy(), table[:, 4:].copy()
        novelty, variance = novelty / self.novelty_threshold, sd**2
        if not np.isfinite(mean + variance).all():
            raise FloatingPointError("A prediction is not finite. The model may be damaged: load or fit it again.")

        std, limit = target.std(mean, variance), 1.0
        if self.calibration is not None:
            std, limit = std * self.calibration.std_scale(place), self.calibration.novelty_threshold
        # Novelty cannot pass 1 / usual, and a row that nears it is far out whatever the calibration rows did.
        extrapolating = novelty > min(_MARGIN * limit, (1 + 1 / self.novelty_threshold) / 2) + 1e-6
        # Residuals show only the total. The posterior says what share of it is the function's.
        function_std = std * np.sqrt(share)
        joined = Curves(grids[0], torch.from_numpy(knots))
        mean = target.mean(mean, variance)
        return Prediction(mean, std, function_std, novelty, extrapolating, joined, target, self.calibration, place)


def scored(prediction: Prediction, batch: Batch) -> Scored:
    """What calibration needs of an uncalibrated prediction."""
    groups = None if batch.by is None else labels(batch.by, "by")
    # An absurd target keeps its rank, on which the guarantee rests, but one alone would rule the std.
    z = np.where(prediction.target.absurd(batch.y), 1.0, (batch.y - prediction.mean) / prediction.std)
    return Scored(prediction.scores(batch.y), z, prediction.novelty, groups)
