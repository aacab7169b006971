"""Counting, over all the blocks of one call, the rows that deserve a warning."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from scalerfm._encoding import Encoder, Sketch, row_keys
from scalerfm._heads import Predicted
from scalerfm._runtime import ExtrapolationWarning
from scalerfm._tables import Batch
from scalerfm_solvers._machine import warn

_LEAST_FAR_OUT = 20  # arbitrary: fewer rows are only flagged
_MOST_NAMED = 10  # arbitrary: columns in one message


@dataclass(frozen=True)
class Doubts:
    """Rows whose predictions are less sure than the calibration says."""

    rows: int = 0
    far_out: int = 0
    incomplete: int = 0
    lacking: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, prediction: Predicted) -> Self:
        incomplete = prediction.incomplete
        far_out = prediction.far_out & ~incomplete
        lacking = Counter({name: int(rows.sum()) for name, rows in prediction.lacking.items()})
        return cls(len(incomplete), int(far_out.sum()), int(incomplete.sum()), lacking)

    def __add__(self, other: "Doubts") -> "Doubts":
        return Doubts(
            self.rows + other.rows,
            self.far_out + other.far_out,
            self.incomplete + other.incomplete,
            self.lacking + other.lacking,
        )

    def warn(self) -> None:
        if self.incomplete:
            named = [
                f"{count:,} in column {name!r}"
                for name, count in self.lacking.most_common(_MOST_NAMED)
            ]
            if len(self.lacking) > _MOST_NAMED:
                named.append(f"and others in {len(self.lacking) - _MOST_NAMED:,} more")
            warn(
                f"{self.incomplete:,} of {self.rows:,} rows have a null or a level that the model has "
                f"seldom or never seen: {', '.join(named)}. Their uncertainty allows for that, and they "
                "are flagged as extrapolating. Check those values and their spelling.",
                ExtrapolationWarning,
            )
        if self.far_out >= max(_LEAST_FAR_OUT, self.rows / 5):
            # The text is constant so that Python shows it once.
            warn(
                "Over a fifth of these rows lie further out than the calibration rows did, so their "
                "coverage is not guaranteed. Call calibrate() on rows like them or, if they come "
                "later in time, fit with order_by.",
                ExtrapolationWarning,
            )


@dataclass
class Overlap:
    """Rows that should be held out, but that the model was fitted to."""

    judged: int = 0  # those that the model's sketch of its rows samples
    fitted: int = 0

    @classmethod
    def of(cls, sketch: Sketch | None, encoder: Encoder, batch: Batch) -> Self:
        if sketch is None:
            return cls()
        return cls(*sketch.matches(row_keys(encoder, batch)))

    def __add__(self, other: "Overlap") -> "Overlap":
        return Overlap(self.judged + other.judged, self.fitted + other.fitted)

    def warn(self, sketch: Sketch | None, consequence: str) -> None:
        """New rows match as often as the training rows match each other, give or take 4 sd."""
        if sketch is None or not self.fitted:
            return
        chance = sketch.copied_share
        sampling_variance = chance * (1 - chance) * (1 / self.judged + 2 / len(sketch.keys))
        slack = max(4 * math.sqrt(sampling_variance), 0.02, 2 / self.judged)
        share = self.fitted / self.judged
        if share > chance + slack:
            warn(
                f"About {share:.0%} of these rows are ones that the model was fitted to, so "
                f"{consequence}. Use rows that it has not seen."
            )
