"""Varying noise for the global model. The local GP's noise model says nothing of rows without near neighbours."""

from dataclasses import dataclass, replace
from typing import Self

from scalerfm._noise.forecast import Forecast, LeaveOneOut
from scalerfm._noise.model import NoiseModel
from scalerfm._posteriors import Moments, Posterior, novelty_threshold_of, over_queries
from scalerfm._runtime import Settings
from scalerfm_solvers._machine import moved
from scalerfm_solvers._shards import Rows

_MOST_ROWS = 8_192


@dataclass(frozen=True)
class GlobalNoise:
    model: NoiseModel
    novelty_threshold: float

    @classmethod
    def fit(cls, posterior: Posterior, unseen: Rows, settings: Settings) -> Self:
        """From its errors on rows that it was not fitted to, of which a quarter decide when to stop."""
        products, rows = settings.products, moved(unseen[:_MOST_ROWS], settings.products.device)
        parts = over_queries(posterior, products, len(rows), lambda part: posterior.predict(products, rows[part]))
        moments = Moments.concatenate(parts)
        novelty_threshold = novelty_threshold_of(moments.novelty)
        rehearsal = LeaveOneOut(
            Forecast.of(rows, moments, novelty_threshold, blind=True), len(rows) // 4, None, novelty_threshold
        )
        return cls(NoiseModel.fit(rehearsal, settings.generator("global noise")), novelty_threshold)

    def __call__(self, rows: Rows, moments: Moments) -> Moments:
        factor = self.model(Forecast.of(rows, moments, self.novelty_threshold, blind=True)).sd.square() / moments.total
        return replace(moments, variance=factor * moments.variance, noise=factor * moments.noise)
