"""The probabilities of a batch of rows, and their conformal sets.

A class's score is minus its log odds, which ranks as 1 - p does and never saturates. The set holds
each class whose score is within the conformal quantile. Of all sets with that coverage, those are
the smallest on average (Sadinle, Lei and Wasserman, 2019). It also holds the likeliest class,
or a rare class that is predicted well, but less surely than the others, would be in no set.
"""

from dataclasses import dataclass

import numpy as np

from scalerfm._heads.base import Predicted
from scalerfm_solvers._machine import Array

_LEAST_SCORE = -1_000.0  # below the logarithm of any float64


@dataclass(frozen=True)
class ClassPrediction(Predicted):
    log_probabilities: Array  # (n, classes) the logarithms of the mean
    place: Array  # each row's calibration group
    novelty: Array  # in units of its threshold

    @property
    def likeliest(self) -> Array:
        """(n, classes) booleans, of which one in each row is true."""
        log_p = self.log_probabilities
        return np.asarray(np.arange(log_p.shape[1]) == log_p.argmax(1)[:, None])

    @property
    def scores(self) -> Array:
        """(n, classes) for the sets. The likeliest class's is below every threshold."""
        return np.where(self.likeliest, _LEAST_SCORE, self.log_odds_against)

    @property
    def log_odds_against(self) -> Array:
        """(n, classes). The likeliest class's rivals are summed apart, since 1 - p would round."""
        likeliest = self.likeliest
        others = np.where(likeliest, 0, self.mean)
        rest = np.where(likeliest, others.sum(1, keepdims=True), 1 - others)
        return np.asarray(np.log(rest + 1e-300) - self.log_probabilities)


@dataclass(frozen=True)
class SetRule:
    """From predictions to (n, classes) booleans."""

    thresholds: Array  # of each class, or else of each calibration group
    within_classes: bool

    def __call__(self, prediction: ClassPrediction) -> Array:
        own = self.thresholds if self.within_classes else self.thresholds[prediction.place, None]
        return np.asarray(prediction.scores <= own)
