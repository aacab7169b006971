"""Stage 3: from a mean and a variance to quantiles that keep their promise."""

from scalerfm._calibration.adaptive import Adaptation, Outcomes
from scalerfm._calibration.conformal import (
    LEAST_GROUP_ROWS,
    MOST_GROUPS,
    Calibration,
    Scored,
    Scores,
)
from scalerfm._calibration.curves import Curves, Shape, Symmetric
from scalerfm._calibration.errors import Errors, Traits
from scalerfm._calibration.sharing import Partitions, Sharing, cell_sums, combined, merged
from scalerfm._calibration.sharp import Sharp
from scalerfm._calibration.sharp_gp import SharpGP
from scalerfm._calibration.totals import TotalsCalibration
from scalerfm._calibration.tree_quantiles import TreeQuantiles

__all__ = [
    "LEAST_GROUP_ROWS",
    "MOST_GROUPS",
    "Adaptation",
    "Calibration",
    "Curves",
    "Errors",
    "Outcomes",
    "Partitions",
    "Scored",
    "Scores",
    "Shape",
    "Sharing",
    "Sharp",
    "SharpGP",
    "Symmetric",
    "TotalsCalibration",
    "Traits",
    "TreeQuantiles",
    "cell_sums",
    "combined",
    "merged",
]
