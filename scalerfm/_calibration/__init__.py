"""Stage 3: from a mean and a variance to quantiles that keep their promise."""

from scalerfm._calibration.conformal import MOST_GROUPS, Calibration, Scored, Scores
from scalerfm._calibration.curves import Curves, Shape, Symmetric
from scalerfm._calibration.sharp import Sharp
from scalerfm._calibration.sharp_gp import SharpGP
from scalerfm._calibration.tree_quantiles import TreeQuantiles

__all__ = [
    "MOST_GROUPS",
    "Calibration",
    "Curves",
    "Scored",
    "Scores",
    "Shape",
    "Sharp",
    "SharpGP",
    "Symmetric",
    "TreeQuantiles",
]
