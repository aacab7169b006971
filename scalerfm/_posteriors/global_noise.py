"""Varying noise for the global model. The local GP's noise model says nothing of rows without near neighbours."""

from dataclasses import dataclass, replace
from typing import Self

from scalerfm._calibration.forecast import Forecast, Rehearsal
from scalerfm._calibration.noise import NoiseModel
from scalerfm._posteriors.base import Moments, Posterior, usual_novelty
from scalerfm._posteriors.queries import over_queries
from scalerfm._settings import Settings
from scalerfm_solvers._devices import moved
from scalerfm_solvers._rows import Rows

_MOST_ROWS = 8_192


@dataclass(frozen=True)
class GlobalNoise:
    model: NoiseModel
    usual: float

    @classmethod
    def fit(cls, posterior: Posterior, unseen: Rows, settings: Settings) -> Self:
        """From its errors on rows that it was not fitted to, of which a quarter decide when to stop."""
        products, rows = settings.products, moved(unseen[:_MOST_ROWS], settings.products.device)
        parts = over_queries(posterior, products, len(rows), lambda part: posterior.predict(products, rows[part]))
        moments = Moments.concatenate(parts)
        usual = usual_novelty(moments.novelty)
        rehearsal = Rehearsal(Forecast.of(rows, moments, usual, blind=True), len(rows) // 4, None, usual)
        return cls(NoiseModel.fit(rehearsal, settings.generator("global noise")), usual)

    def __call__(self, rows: Rows, moments: Moments) -> Moments:
        factor = self.model(Forecast.of(rows, moments, self.usual, blind=True)).sd.square() / moments.total
        return replace(moments, variance=factor * moments.variance, noise=factor * moments.noise)
