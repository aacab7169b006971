"""Weighing the corrections to a local GP's mean, on the tuning rows."""

import numpy as np
from scipy.optimize import lsq_linear
from torch import Tensor

_TREES = 3  # the place of the correction that turns the local mean into the trees'
_EVIDENCE = 1.5  # standard errors, by which a share must exceed 0. Arbitrary


def fit_blend(error: Tensor, corrections: Tensor, size: Tensor) -> tuple[float, ...]:
    """The weights, from 0 to 1, with which (n, c) corrections explain the local mean's errors.

    Each row counts by the ``size`` of its neighbours' own errors, or the noisiest few would choose
    for all. But beside a step those errors are large too, and there the trees are right. So the
    blend then moves towards the trees, if that clearly lowers the plain squared error.
    """
    design = (corrections / size[:, None]).numpy()
    blend = lsq_linear(design, (error / size).numpy(), bounds=(0, 1), method="bvls").x
    if corrections.shape[1] > _TREES:
        towards_trees = np.eye(len(blend))[_TREES] - blend
        remaining = error - corrections @ error.new_tensor(blend)
        gap = corrections @ error.new_tensor(towards_trees)
        share, is_clear = share_of(gap, remaining)
        if is_clear:
            blend = blend + share * towards_trees
    return tuple(blend.tolist())


def share_of(gap: Tensor, errors: Tensor, weight: Tensor | float = 1.0) -> tuple[float, bool]:
    """The s from 0 to 1 with the least squares of errors - s gap, and whether it is clearly above 0."""
    weighted = weight * gap
    size = weighted @ gap + 1e-300
    share = float((weighted @ errors / size).clamp(0, 1))
    standard_error = float((weighted * (errors - share * gap)).norm() / size)
    return share, share > _EVIDENCE * standard_error
