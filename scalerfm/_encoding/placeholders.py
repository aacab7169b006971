"""Dates such as 9999-12-31 and 1900-01-01, which stand for "never" or "unknown"."""

import numpy as np

from scalerfm_solvers._machine import Array

# All four are arbitrary.
_LEAST_GAP = 10 * 365.25 * 86_400  # seconds
_GAP_IN_SPREADS = 6  # interquartile ranges: three times the span of evenly spread dates
_FEW_DATES = 3
_SMALL_SHARE = 0.05
_SLACK = 86_400.0  # the same placeholder may come in another zone, or with a time of day

Limits = tuple[float | None, float | None]


def placeholder_limits(seconds: Array, counts: Array) -> Limits:
    """The times up to which, and from which, a date is a placeholder. None where there are none.

    Placeholders lie beyond a gap far wider than the spread of the other dates, and either take few
    values or fill few rows. The spread is that of the distinct dates, so it does not matter how
    many rows share a placeholder.

    Args:
        seconds: The distinct times, sorted.
        counts: The rows that have each.
    """
    if len(seconds) < 3:
        return None, None
    gaps = np.diff(seconds)
    first = -(-(len(seconds) - 1) // 4)  # the quartiles, rounded inwards
    last = len(seconds) - 1 - first
    spread = max(seconds[last] - seconds[first], gaps.min())
    wide = np.flatnonzero(gaps > max(_LEAST_GAP, _GAP_IN_SPREADS * spread))

    def are_placeholders(own: Array) -> bool:
        return bool(len(own) <= _FEW_DATES or own.sum() < _SMALL_SHARE * counts.sum())

    early = [gap for gap in wide[wide < first] if are_placeholders(counts[: gap + 1])]
    late = [gap + 1 for gap in wide[wide >= last] if are_placeholders(counts[gap + 1 :])]
    low = float(seconds[early[-1]]) + _SLACK if early else None
    high = float(seconds[late[0]]) - _SLACK if late else None
    return low, high


def limits_beyond(ordinary: Array, limits: Limits) -> Limits:
    """Limits for the same placeholders that rest on the ordinary times alone, and so show no row's date."""
    early, late = limits
    return (
        None if early is None else float(ordinary.min()) - _LEAST_GAP,
        None if late is None else float(ordinary.max()) + _LEAST_GAP,
    )
