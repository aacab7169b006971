"""A mean that follows jumps in the target.

Rows from after a jump cannot simply stand beside the older ones: a GP would give a mixture of the
two, which differs from query to query. So the jump is a term of its own. It is taken off the rows
that join the model, and added to every prediction.

The offset is zero until the latest calls' mean residual is too large for chance. It is then the mean
of all the residuals since. Chance allows for rows of one group that err together, and for what the
rows of one call share, which shows in the differences between successive calls (von Neumann, 1941).
A few rows that are far off can make a mean residual too, so no move may leave more rows far off.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtr, stdtrit

from scalerfm._conformal.recent import Recent
from scalerfm_solvers._machine import Array

# All arbitrary.
_STANDARD_ERRORS = 4.0  # that make a jump
_SLIGHT = 0.05  # in sd: the bias that any model may have, which counts as one more standard error
_DISPERSION_CALLS = 10  # the memory of the dispersion
_MOST_SURPRISE = 25  # times the dispersion. A call that differs by more is a jump, and not noise
_FAR_OFF = 2.5  # in sd
_MOST_LOST = 0.05  # the share of the rows by which those that are far off may grow by chance
_SPELLS = 4  # the dispersion from which calls are taken to share errors
_LEANING = 2  # standard errors
_CLEAR_GAIN = 0.5  # the share of the rows that a jump must bring near, to be believed at once
_TELLING_ROWS = 32  # the latest, which show whether a call is spread over the table


class _Bias(NamedTuple):
    """Of some rows' residuals from an offset, each over its sd."""

    mean: float
    variance: float  # of that mean
    groups: int

    @classmethod
    def of(cls, rows: Recent, offset: float) -> Self:
        """The variance is cluster-robust, and no less than the sds imply."""
        z = (rows.residual - offset) / rows.sd
        total = rows.weight.sum()
        mean = float(rows.weight @ z / total)
        sums = rows.sums_by_group(z - mean)
        among_groups = sums @ sums * len(sums) / max(len(sums) - 1, 1)
        return cls(mean, float(max(among_groups, rows.weight @ rows.weight) / total**2), len(sums))

    def is_jump(self, dispersion: float) -> bool:
        if self.groups < 2:
            return False
        standard_error = math.sqrt(max(dispersion, 1) * self.variance + _SLIGHT**2)
        return bool(
            abs(self.mean) > stdtrit(self.groups - 1, ndtr(_STANDARD_ERRORS)) * standard_error
        )


@dataclass(frozen=True)
class Offset:
    """In standardised units."""

    starts: Array = field(default_factory=lambda: np.zeros(1, np.int64))  # positions, from which on
    values: Array = field(default_factory=lambda: np.zeros(1))  # these were taken off the rows
    mass: float = 0.0  # Σ w / sd since the last jump, and zero before the first
    precision: float = 0.0  # of the offset, with residuals in their sds
    dispersion: float = 1.0  # a call's variance, over what its own rows imply
    surprise: float = 0.0  # the last call's mean residual, in its standard errors

    @property
    def value(self) -> float:
        return float(self.values[-1])

    @property
    def shared_variance(self) -> float:
        """The offset's own error, which all rows share, over a row's variance."""
        return 1 / self.precision if self.mass else 0.0

    def at(self, positions: Array) -> Array:
        """What was taken off the rows at these positions."""
        return np.asarray(self.values[self.starts.searchsorted(positions, "right") - 1])

    def after(self, recent: Recent, is_general: Callable[[Recent], bool]) -> tuple[Self, bool]:
        """With the last call of ``recent``, and whether the offset has jumped.

        Only rows of which ``is_general`` holds may move the mean of all rows.
        """
        call = int(recent.call[-1])
        latest = recent.at(recent.call == call).plausible
        offset = self._with_surprise_of(latest)
        anew = replace(offset, mass=0.0, precision=0.0, surprise=0.0)
        # The last call is tried alone too, since the one before may have had the jump in its midst.
        for rows in filter(None, [_since_change(recent, self.value), latest]):
            if _Bias.of(rows, self.value).is_jump(self.dispersion) and is_general(rows):
                jumped = anew._averaged_with(rows, call)
                least_gain = _CLEAR_GAIN if self._may_be_a_spell(jumped) else -_MOST_LOST
                if self._gain(jumped, rows) >= least_gain:
                    return jumped, True

        telling = recent.at(recent.call >= recent.call[-_TELLING_ROWS:][0])
        if self.mass and len(latest) and is_general(telling):
            refined = offset._averaged_with(latest, call)
            if self._gain(refined, recent) >= -_MOST_LOST:
                return refined, False
        return offset, False

    def _gain(self, other: "Offset", rows: Recent) -> float:
        """By how much the share of these rows that are near the mean would grow."""
        now, then = (
            np.average(np.abs(rows.residual - each.value) < _FAR_OFF * rows.sd, weights=rows.weight)
            for each in (self, other)
        )
        return float(then - now)

    def _may_be_a_spell(self, other: "Offset") -> bool:
        """Where calls share errors, one may be far off by itself, as a day of storms is.

        It is more than that if the call before leant the same way.
        """
        leant = self.surprise * np.sign(other.value - self.value)
        return bool(self.dispersion > _SPELLS and leant < _LEANING * math.sqrt(self.dispersion))

    def _with_surprise_of(self, call: Recent) -> Self:
        if not len(call):
            return self
        bias = _Bias.of(call, self.value)
        surprise = bias.mean / math.sqrt(bias.variance)
        seen = min((surprise - self.surprise) ** 2 / 2, _MOST_SURPRISE * max(self.dispersion, 1))
        dispersion = self.dispersion + (seen - self.dispersion) / _DISPERSION_CALLS
        return replace(self, dispersion=dispersion, surprise=surprise)

    def _averaged_with(self, rows: Recent, call: int) -> Self:
        masses = rows.weight / rows.sd
        mass = self.mass + float(masses.sum())
        value = float(self.mass * self.value + masses @ rows.residual) / mass
        return replace(
            self,
            starts=np.append(self.starts, call),
            values=np.append(self.values, value),
            mass=mass,
            precision=self.precision + 1 / _Bias.of(rows, value).variance,
        )


def _since_change(recent: Recent, offset: float) -> Recent:
    """The latest calls whose residuals lean the most to one side.

    Absurd targets count only where they are most of the rows, and differ as no placeholder would.
    """

    def leaning(rows: Recent) -> Recent:
        z = (rows.residual - offset) / rows.sd
        both = rows.stretch_of_most(z), rows.stretch_of_most(-z)
        sizes = [abs(rows.weight[own] @ z[own]) / np.linalg.norm(rows.weight[own]) for own in both]
        return rows.at(both[int(np.argmax(sizes))])

    stretch = leaning(recent)
    if 2 * len(np.unique(stretch.absurd[~np.isnan(stretch.absurd)])) > len(stretch):
        return stretch
    return leaning(recent.plausible) if len(recent.plausible) else recent.plausible
