"""Clusters of equal size, by cutting across the principal direction again and again (Boley, 1998).

Unlike k-means, this leaves no outlying row in a cluster of its own. It costs n d log(count).
"""

import numpy as np
import torch
from torch import Tensor

from scalerfm_solvers._machine import Array

_POWER_STEPS = 3  # from the furthest row. Any direction of nearly the greatest variance will do


def equal_clusters(x: Tensor, count: int) -> Tensor:
    """The cluster of each of the (n, d) rows on the host. Each has at least ⌊n / count⌋ rows."""
    points = x.double().numpy()
    labels = np.empty(len(x), np.int64)
    pending = [(np.arange(len(x)), 0, count)]
    while pending:
        rows, first, parts = pending.pop()
        if parts == 1:
            labels[rows] = first
            continue
        ordered = rows[_along_principal_direction(points[rows]).argsort(kind="stable")]
        lower = parts // 2
        cut = len(rows) * lower // parts
        pending += [(ordered[:cut], first, lower), (ordered[cut:], first + lower, parts - lower)]
    return torch.from_numpy(labels)


def _along_principal_direction(points: Array) -> Array:
    centred = points - points.mean(0)
    direction = centred[np.square(centred).sum(1).argmax()]
    for _ in range(_POWER_STEPS):
        direction = centred @ direction @ centred
        direction /= np.linalg.norm(direction) or 1
    return np.asarray(centred @ direction)
