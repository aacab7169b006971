"""Whether a calibration still holds for added rows, and one that holds for them too.

The added rows may be a new region, or a passing spell, and rows like the earlier ones may still be
asked about. So no quantile moves inwards: each becomes the further of the old one and the new rows'.
"""

from dataclasses import dataclass, replace

import numpy as np

from scalerfm._conformal.conformal import Calibration, Scores
from scalerfm._conformal.recent import Recent

WATCHED_COVERAGE = 0.95  # the default of every interval and set

# All arbitrary.
_STANDARD_ERRORS = 3.0
_SLIGHT = 0.007  # of the rows, which counts as one more standard error
_LEAST_GROUP_ROWS = 40  # a group with fewer new rows takes the quantiles of all the new rows


@dataclass(frozen=True)
class Shortfall:
    """The latest rows, of which a calibration covered too few."""

    rows: Recent
    coverage: float
    two_sided: bool  # as intervals are, and sets are not

    @classmethod
    def of(cls, calibration: Calibration, recent: Recent, two_sided: bool) -> "Shortfall | None":
        """None, unless the misses exceed what the rows' and the calibration's sampling errors explain."""
        recent = recent.plausible
        if not len(recent):
            return None
        count = calibration.pooled.count
        expected = max(1 - WATCHED_COVERAGE, 2 / (count + 1))
        rate = np.array([1 - WATCHED_COVERAGE])
        excess = calibration.missed(recent.score, recent.place, rate, two_sided)[:, 0] - expected
        stretch = recent.stretch_of_most(excess)
        rows = recent.at(stretch)
        by_group = rows.sums_by_group(excess[stretch]) / rows.weight.sum()
        variance = by_group @ by_group + expected * (1 - expected) / count + _SLIGHT**2
        if by_group.sum() <= _STANDARD_ERRORS * np.sqrt(variance):
            return None
        return cls(rows, float(1 - expected - by_group.sum()), two_sided)

    def widened(self, calibration: Calibration) -> Calibration:
        def group(place: int, scores: Scores) -> Scores:
            own = self.rows.at(self.rows.place == place)
            return self._further(scores, own if len(own) >= _LEAST_GROUP_ROWS else self.rows)

        return replace(
            calibration,
            pooled=self._further(calibration.pooled, self.rows),
            groups=tuple(group(*each) for each in enumerate(calibration.groups)),
        )

    def _further(self, scores: Scores, rows: Recent) -> Scores:
        levels = scores.ranks / (scores.count + 1)
        # These are the rows' conformal ranks, to within one.
        aimed = (0.5 + (levels - 0.5) * (1 + 2 / len(rows))).clip(0, 1)
        order = rows.score.argsort()
        reached = rows.weight[order].cumsum()
        new = rows.score[order][reached.searchsorted(aimed * reached[-1])]
        values = np.maximum(scores.values, new)
        if self.two_sided:
            values = np.where(levels < 0.5, np.minimum(scores.values, new), values)
        z = np.ones(len(rows)) if rows.errors is None else rows.errors.z
        std_scale = float(np.sqrt(np.average(z**2, weights=rows.weight)))
        return replace(scores, values=values, std_scale=max(scores.std_scale, std_scale))
