"""How a model fared on its latest added rows, each scored before it joined.

The rows of many small calls show together what no one call could. So they are kept, and the tests
look at the stretch of latest calls that departs the most.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from scalerfm._conformal.errors import Errors
from scalerfm_solvers._machine import Array

RECENT_ROWS = 2_048  # arbitrary: a mean over them errs by 0.02 sd


@dataclass(frozen=True)
class Recent:
    """For n rows, oldest first. A classifier's have no residuals, coordinates or errors."""

    call: Array  # the position at which the row's call began
    group: Array  # rows of one group may err together
    weight: Array
    score: Array
    place: Array  # the row's calibration group
    residual: Array  # the standardised target less the mean without its `Offset`
    sd: Array  # of that
    absurd: Array  # the target if it is beyond the fences, and otherwise NaN
    x: Array  # (n, d) some of the encoded coordinates
    errors: Errors | None

    def __len__(self) -> int:
        return len(self.call)

    def at(self, rows: Array) -> Self:
        by_row = {name: getattr(self, name)[rows] for name in _BY_ROW}
        return replace(self, errors=self.errors and self.errors.at(rows), **by_row)

    def then(self, later: "Recent") -> Self:
        """At most `RECENT_ROWS` of both: the latest."""
        by_row = {
            name: np.concatenate([getattr(self, name), getattr(later, name)]) for name in _BY_ROW
        }
        errors = self.errors and later.errors and self.errors.then(later.errors)
        both = replace(self, errors=errors, **by_row)
        return both.at(np.arange(len(both))[-RECENT_ROWS:])

    @property
    def plausible(self) -> Self:
        return self.at(np.isnan(self.absurd))

    def stretch_of_most(self, values: Array) -> Array:
        """The places of the latest calls' rows over which Σ w v / √Σ w² is greatest, for each row's v."""
        starts = np.flatnonzero(np.diff(self.call, prepend=-1))
        sums, squares = (
            each[::-1].cumsum()[::-1] for each in (self.weight * values, self.weight**2)
        )
        return np.arange(starts[(sums / np.sqrt(squares))[starts].argmax()], len(self))

    def sums_by_group(self, values: Array) -> Array:
        """Σ w v in each group."""
        return np.bincount(np.unique(self.group, return_inverse=True)[1], self.weight * values)


_BY_ROW = [field.name for field in fields(Recent) if field.name != "errors"]
