"""The package's kinds of warning."""


class ConvergenceWarning(UserWarning):
    """An iterative solve stopped short of its tolerance."""


class ExtrapolationWarning(UserWarning):
    """Many rows lie further from the training data than the calibration rows did."""
