"""The size of the errors in gaps, which rows that are left out among their nearest never show.

Held-out rows are predicted from ever thinner samples of the table, and a noise model is fitted to
those errors. It sees only the posterior's mean, variance and novelty. A thin sample's neighbours
are not like those on a gap's edge, so what they say of their own errors would not carry over.

It widens readily and narrows with caution. The metric and the prior mean have seen the rows that a
thin sample lacks, so small errors there do not show that a real gap is safe.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from scalerfm._noise.forecast import Forecast, LeaveOneOut
from scalerfm._noise.model import NoiseModel
from scalerfm._posteriors import Moments, novelty_threshold_of, remoteness, trust
from scalerfm._runtime import Context
from scalerfm_solvers._shards import Rows


@dataclass(frozen=True)
class GapNoise:
    model: NoiseModel
    novelty_threshold: float  # beyond which it fades, and the prior's variance stands
    mean_variance: float  # of the prior mean, whose part of a row's variance is never narrowed
    margin: float  # on a factor below 1

    @classmethod
    def fit(
        cls, rows: Rows, moments: Moments, mean_variance: float, margin: float, context: Context
    ) -> Self:
        """From forecasts of rows at several distances, in any mix. A quarter decide when to stop."""
        threshold = (1 + novelty_threshold_of(moments.novelty)) / 2
        forecast = _forecast(rows, moments, threshold)
        held_out = LeaveOneOut(forecast, len(rows) // 4, None, threshold).by_weight()
        return cls(
            NoiseModel.fit(held_out, context.generator("gap noise")),
            threshold,
            mean_variance,
            margin,
        )

    def __call__(self, rows: Rows, moments: Moments) -> Moments:
        """With the model's variances, narrower or wider, as the global GP of an older model takes them."""
        return moments.scaled(self._factor(rows, moments))

    def beyond(self, threshold: float, rows: Rows, moments: Moments) -> Moments:
        """Resized for rows that are more novel than ``threshold``, as far as they are not trusted."""
        if not moments.mean.is_cpu:  # finding those rows would wait for the card
            return moments.scaled(self._cautious(threshold, rows, moments))
        novel = (moments.novelty > threshold).nonzero()[:, 0]
        if not len(novel):
            return moments
        factor = self._cautious(threshold, rows[novel], moments[novel])
        return moments.scaled(torch.ones_like(moments.mean).index_copy_(0, novel, factor))

    def _cautious(self, threshold: float, rows: Rows, moments: Moments) -> Tensor:
        learned = self._factor(rows, moments)
        least = self.mean_variance * remoteness(moments.novelty, threshold) / moments.total
        cautious = (self.margin * learned).maximum(least).clamp_max(1).maximum(learned)
        return cautious.lerp(torch.ones_like(learned), trust(moments.novelty, threshold))

    def _factor(self, rows: Rows, moments: Moments) -> Tensor:
        forecast = _forecast(rows, moments, self.novelty_threshold)
        return self.model(forecast).sd.square() / moments.total


def _forecast(rows: Rows, moments: Moments, threshold: float) -> Forecast:
    plain = replace(moments, error_features=moments.error_features[:, :0])
    return Forecast.of(rows, plain, threshold, with_coordinates=False)
