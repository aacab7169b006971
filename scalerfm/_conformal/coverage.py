"""How often the intervals or the sets have covered the outcomes that `observe` was given."""

import math
from dataclasses import dataclass

from scalerfm._conformal.widening import WATCHED_COVERAGE
from scalerfm_solvers._machine import warn

_RECENT_ROWS = 200  # the half-life of the recent coverage. Arbitrary, as are the next two
_LEAST_FALL = 0.05
_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class RunningCoverage:
    """Of the 95% interval or set that each row had just before it was observed."""

    rows: int = 0
    overall: float = WATCHED_COVERAGE
    recent: float = WATCHED_COVERAGE  # a row's weight halves with every 200 that follow its call

    def after(self, rows: int, covered: float) -> "RunningCoverage":
        """``covered`` is a share of these rows."""
        total = self.rows + rows
        even_share = rows / total
        recent_share = max(1 - 0.5 ** (rows / _RECENT_ROWS), even_share)
        return RunningCoverage(
            rows=total,
            overall=self.overall + even_share * (covered - self.overall),
            recent=self.recent + recent_share * (covered - self.recent),
        )

    def warn(self, before: "RunningCoverage | None", two_sided: bool) -> None:
        """When the recent coverage has just become too low, and not again until it has recovered."""
        if self._is_low and not (before and before._is_low):
            kind = "intervals" if two_sided else "sets"
            warn(
                f"Coverage has fallen: {WATCHED_COVERAGE:.0%} {kind} covered {self.recent:.0%} of "
                f"the latest of {self.rows:,} observed rows. The calibration is adapting. "
                "If the data has changed for good, fit again."
            )

    @property
    def _is_low(self) -> bool:
        """Past the first rows, `_LEAST_FALL` is itself over four standard errors."""
        rows = max(self.rows, 1)
        standard_error = math.sqrt(WATCHED_COVERAGE * (1 - WATCHED_COVERAGE) / rows)
        return self.recent < WATCHED_COVERAGE - max(
            _LEAST_FALL, _STANDARD_ERRORS * standard_error + 1 / rows
        )
