"""Stage 3: the ranks of held-out scores, which give the guarantee, and their adaptation to later rows."""

from scalerfm._conformal.adaptive import Adaptation, Outcomes
from scalerfm._conformal.conformal import LEAST_GROUP_ROWS, MOST_GROUPS, Calibration, Scored, Scores
from scalerfm._conformal.coverage import RunningCoverage
from scalerfm._conformal.errors import Errors, Traits
from scalerfm._conformal.grid import on_a_grid
from scalerfm._conformal.offset import Offset
from scalerfm._conformal.recent import RECENT_ROWS, Recent
from scalerfm._conformal.widening import WATCHED_COVERAGE, Shortfall

__all__ = [
    "LEAST_GROUP_ROWS",
    "MOST_GROUPS",
    "RECENT_ROWS",
    "WATCHED_COVERAGE",
    "Adaptation",
    "Calibration",
    "Errors",
    "Offset",
    "Outcomes",
    "Recent",
    "RunningCoverage",
    "Scored",
    "Scores",
    "Shortfall",
    "Traits",
    "on_a_grid",
]
