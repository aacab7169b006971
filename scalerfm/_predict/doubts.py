"""Counting the rows whose predictions deserve a warning, over all the blocks of one call."""

from dataclasses import dataclass
from typing import Self

from scalerfm._predict.prediction import Prediction
from scalerfm._runtime import ExtrapolationWarning
from scalerfm_solvers._machine import warn

_LEAST_ROWS = 20  # arbitrary: fewer rows far out are only flagged


@dataclass(frozen=True)
class Doubts:
    rows: int = 0
    far_out: int = 0

    @classmethod
    def of(cls, prediction: Prediction) -> Self:
        return cls(len(prediction.mean), int(prediction.extrapolating.sum()))

    def __add__(self, other: "Doubts") -> "Doubts":
        return Doubts(self.rows + other.rows, self.far_out + other.far_out)

    def warn(self) -> None:
        if self.far_out >= max(_LEAST_ROWS, self.rows / 5):
            # The text is constant so that Python shows it once.
            warn(
                "Over a fifth of these rows lie further out than the calibration rows did, so their "
                "coverage is not guaranteed. Call calibrate() on rows like them or, if they come "
                "later in time, fit with order_by.",
                ExtrapolationWarning,
            )
