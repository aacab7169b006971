"""A fitted model: from a batch of raw rows to a predictive distribution for each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._calibration import Calibration, Curves, Shape
from scalerfm._metric import KernelRidge, Solve
from scalerfm._noise import Forecast, NoiseModel
from scalerfm._posteriors import Moments, Posterior, over_queries, visiting_order
from scalerfm._predict.prediction import Prediction
from scalerfm._predict.schema import Schema
from scalerfm._tables import Batch, labels
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, Transient, moved
from scalerfm_solvers._shards import Rows

_MARGIN = 1.02  # arbitrary, or rows that are all equally novel could all count as extrapolating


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
        if not len(batch):
            return np.empty(0)
        rows = moved(self.schema.encoder.encode(batch), products.device)
        return self.schema.target.restore(self.function.predict(products, rows).cpu().numpy())


class _Standardised(NamedTuple):
    """The uncalibrated forecasts of n rows, on the host."""

    mean: Array
    novelty: Array
    sd: Array
    function_share: Array  # of the variance
    curves: Curves

    @classmethod
    def of(cls, grid: Tensor, table: Array) -> Self:
        """From one table, which comes back from a card in one copy."""
        mean, novelty, sd, function_share = table[:, :4].T.copy()
        knots = torch.from_numpy(table[:, 4:].copy())
        return cls(mean, novelty, sd, function_share, Curves(grid, knots))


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
        return self.posterior.index_file

    @property
    def columns(self) -> list[str]:
        """Those that a prediction reads."""
        if self.calibration is None or self.calibration.by is None:
            return self.schema.encoder.inputs
        return [*self.schema.encoder.inputs, self.calibration.by]

    @cached_property
    def for_means(self) -> "Model":
        """Without a transform the mean does not depend on the variance, so none need be solved for."""
        if self.schema.target.transform is not None:
            return replace(self)  # and not itself, whose cycle would delay the freeing of its memory
        return replace(self, posterior=self.posterior.for_means())

    def predict(
        self,
        batch: Batch,
        products: Products,
        moments_of: Callable[[Rows], Moments] | None = None,
        rows: Rows | None = None,
    ) -> Prediction:
        """Take the posterior's moments through the noise model, the quantiles and the calibration.

        The batch must hold `columns`. Its encoded ``rows`` and the source of their moments can be
        replaced.
        """
        target = self.schema.target
        if rows is None:
            rows = self.schema.encoder.encode(batch)
        forecast = self._forecast(rows, products, moments_of or partial(self.posterior.predict, products))
        variance = forecast.sd**2
        if not np.isfinite(forecast.mean + variance).all():
            raise FloatingPointError("A prediction is not finite. The model may be damaged: load or fit it again.")

        place = self._calibration_groups(batch)
        std = target.std(forecast.mean, variance)
        if self.calibration is not None:
            std = std * self.calibration.std_scale(place)
        novelty = forecast.novelty / self.novelty_threshold
        return Prediction(
            mean=target.mean(forecast.mean, variance),
            std=std,
            # Residuals show only the total. The posterior says what share is the function's.
            function_std=std * np.sqrt(forecast.function_share),
            novelty=novelty,
            extrapolating=novelty > self._most_novelty,
            curves=forecast.curves,
            target=target,
            calibration=self.calibration,
            place=place,
        )

    def _forecast(self, rows: Rows, products: Products, moments_of: Callable[[Rows], Moments]) -> _Standardised:
        if not len(rows):
            return _Standardised.of(torch.tensor([-1.0, 1.0], dtype=torch.float64), np.empty((0, 6)))
        order = visiting_order(self.posterior, products, rows)
        rows = moved(rows, products.device)
        # Inference mode makes the many small calls of a short batch cheaper.
        untracked = torch.inference_mode if products.on_host else torch.no_grad

        def work(part: slice) -> tuple[Tensor, Tensor]:
            with untracked():
                own = rows[part if order is None else order[part]]
                moments = moments_of(own)
                forecast = Forecast.of(own, moments, self.novelty_threshold, self.spread_sees_coordinates)
                if self.noise is not None:
                    forecast = self.noise(forecast)
                curves = self.quantiles(forecast, self.posterior, products)
                summary = [moments.mean, moments.novelty, forecast.sd, moments.variance / moments.total]
                return curves.grid, torch.cat([torch.stack(summary, 1), curves.knots], 1)

        grids, parts = zip(*over_queries(self.posterior, products, len(rows), work), strict=True)
        table = torch.cat(parts).cpu().numpy()
        return _Standardised.of(grids[0], table if order is None else table[order.numpy().argsort()])

    def _calibration_groups(self, batch: Batch) -> Array:
        if self.calibration is None or (by := self.calibration.by) is None:
            return np.full(len(batch), -1)
        return self.calibration.place(labels(batch.columns[by], f"column {by!r}"))

    @property
    def _most_novelty(self) -> float:
        """That a row may have without extrapolating, in units of the threshold."""
        among_held_out = 1.0 if self.calibration is None else self.calibration.novelty_threshold
        # Halfway to the prior's, a row is far out whatever the calibration rows did.
        halfway = (1 + 1 / self.novelty_threshold) / 2
        return min(_MARGIN * among_held_out, halfway) + 1e-6
