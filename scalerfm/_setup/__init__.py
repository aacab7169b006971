"""What is settled before the first stage: the options, the plan, the survey and the schema."""

from scalerfm._setup.background import representatives, stratified
from scalerfm._setup.options import CheckpointOptions, FitOptions, SharingOptions, SpreadOptions
from scalerfm._setup.plan import Plan
from scalerfm._setup.schema import Schema
from scalerfm._setup.setup import Setup
from scalerfm._setup.workload import Workload

__all__ = [
    "CheckpointOptions",
    "FitOptions",
    "Plan",
    "Schema",
    "Setup",
    "SharingOptions",
    "SpreadOptions",
    "Workload",
    "representatives",
    "stratified",
]
