"""From a mean and a variance to the shape of each row's distribution, before the conformal step."""

from scalerfm._quantiles.curves import Curves, Shape, Symmetric
from scalerfm._quantiles.sharp import LEVELS, Sharp
from scalerfm._quantiles.sharp_gp import SharpGP
from scalerfm._quantiles.stretch import Fold, Stretch, shared_stretches, spread_of
from scalerfm._quantiles.tree_quantiles import TreeQuantiles

__all__ = [
    "LEVELS",
    "Curves",
    "Fold",
    "Shape",
    "Sharp",
    "SharpGP",
    "Stretch",
    "Symmetric",
    "TreeQuantiles",
    "shared_stretches",
    "spread_of",
]
