"""Varying noise for the global model. The local GP's says nothing of rows far from the others."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from scalerfm._noise.forecast import Forecast, LeaveOneOut
from scalerfm._noise.model import NoiseModel
from scalerfm._posteriors import Moments, Posterior, map_queries, novelty_threshold_of
from scalerfm._runtime import Context
from scalerfm_solvers._machine import moved
from scalerfm_solvers._shards import Rows

_MOST_ROWS = 8_192  # arbitrary. Each costs m² for its variance


@dataclass(frozen=True)
class GlobalNoise:
    model: NoiseModel
    novelty_threshold: float

    @classmethod
    def fit(cls, posterior: Posterior, unseen: Rows, context: Context) -> Self:
        """From its errors on rows that it was not fitted to. A quarter decide when to stop."""
        products = context.products
        rows = moved(unseen[:_MOST_ROWS], products.device)
        moments = map_queries(posterior, products, rows, partial(posterior.predict, products))
        threshold = novelty_threshold_of(moments.novelty)
        forecast = Forecast.of(rows, moments, threshold, with_coordinates=False)
        held_out = LeaveOneOut(forecast, len(rows) // 4, None, threshold).by_weight()
        return cls(NoiseModel.fit(held_out, context.generator("global noise")), threshold)

    def __call__(self, rows: Rows, moments: Moments) -> Moments:
        forecast = Forecast.of(rows, moments, self.novelty_threshold, with_coordinates=False)
        factor = self.model(forecast).sd.square() / moments.total
        return replace(moments, variance=factor * moments.variance, noise=factor * moments.noise)
