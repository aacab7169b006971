"""What every stage runs in: its context, memory, scratch folder, progress bars and warnings."""

from scalerfm._runtime.context import Context
from scalerfm._runtime.memory import LIBRARY_BYTES, budget, parse_size
from scalerfm._runtime.progress import Progress
from scalerfm._runtime.side_by_side import small_fits
from scalerfm._runtime.warnings import ConvergenceWarning, ExtrapolationWarning
from scalerfm._runtime.workspace import Workspace

__all__ = [
    "LIBRARY_BYTES",
    "Context",
    "ConvergenceWarning",
    "ExtrapolationWarning",
    "Progress",
    "Workspace",
    "budget",
    "parse_size",
    "small_fits",
]
