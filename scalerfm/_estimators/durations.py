"""The ways in which users write a horizon."""

import datetime
import numbers
import re
from contextlib import suppress
from typing import Any

import numpy as np

# Months and years have no fixed length, so "M" is refused, and only "m" is a minute.
_SECONDS = {
    "ms|milliseconds?": 1e-3,
    "s|secs?|seconds?": 1,
    "(?-i:m)|mins?|minutes?": 60,
    "h|hrs?|hours?": 3_600,
    "d|days?": 86_400,
    "w|wks?|weeks?": 604_800,
}
_TERM = r"(\d+\.?\d*|\.\d+) *([a-z]+)"
_ISO_8601 = re.compile(r"P([\d.]+W)?([\d.]+D)?(?:T([\d.]+H)?([\d.]+M)?([\d.]+S)?)?")
_CLOCK = re.compile(r"(\d+):(\d\d):(\d\d\.?\d*)$")  # as a printed timedelta ends


def span(horizon: Any) -> float | None:
    """In the time's own units, which for a duration are seconds. None if it is no horizon."""
    if (duration := seconds(horizon)) is not None:
        return duration
    if isinstance(horizon, numbers.Real | str) and not isinstance(horizon, np.timedelta64):
        with suppress(ValueError):
            return float(horizon)
    return None


def seconds(duration: Any) -> float | None:
    """Of a timedelta, or of text such as "7d", "1h 30min", "2 weeks" or "P7D". Otherwise None."""
    if isinstance(duration, datetime.timedelta):
        return duration.total_seconds()
    if isinstance(duration, np.timedelta64) and np.datetime_data(duration.dtype)[0] not in (
        "M",
        "Y",
    ):
        return float(duration / np.timedelta64(1, "s"))
    if not isinstance(duration, str):
        return None

    text = _CLOCK.sub(r"\1h \2m \3s", duration.strip())
    if iso := _ISO_8601.fullmatch(text):
        text = "".join(iso.groups("")).lower()
    if not re.fullmatch(f"(?:{_TERM},? *)+", text, re.IGNORECASE):
        return None
    total = 0.0
    for amount, unit in re.findall(_TERM, text, re.IGNORECASE):
        sizes = [
            size for names, size in _SECONDS.items() if re.fullmatch(names, unit, re.IGNORECASE)
        ]
        if not sizes:
            return None
        total += float(amount) * sizes[0]
    return total
