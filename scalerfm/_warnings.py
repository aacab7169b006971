"""The package's warnings, attributed to the caller's own line."""

import inspect
import warnings


class ConvergenceWarning(UserWarning):
    """An iterative solve stopped short of its tolerance."""


class ExtrapolationWarning(UserWarning):
    """Many rows lie further from the training data than the calibration rows did."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "scalerfm":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
