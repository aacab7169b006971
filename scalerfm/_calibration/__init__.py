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
from scalerfm._calibration.offset import Offset
from scalerfm._calibration.recent import RECENT_ROWS, Recent
from scalerfm._calibration.sharp import LEVELS, Sharp
from scalerfm._calibration.sharp_gp import SharpGP
from scalerfm._calibration.stretch import Fold, Stretch, shared_stretches, spread_of
from scalerfm._calibration.tree_quantiles import TreeQuantiles
from scalerfm._calibration.widening import WATCHED_COVERAGE, Shortfall

__all__ = [
    "LEAST_GROUP_ROWS",
    "LEVELS",
    "MOST_GROUPS",
    "RECENT_ROWS",
    "WATCHED_COVERAGE",
    "Adaptation",
    "Calibration",
    "Curves",
    "Errors",
    "Fold",
    "Offset",
    "Outcomes",
    "Recent",
    "Scored",
    "Scores",
    "Shape",
    "Sharp",
    "SharpGP",
    "Shortfall",
    "Stretch",
    "Symmetric",
    "Traits",
    "TreeQuantiles",
    "shared_stretches",
    "spread_of",
]
