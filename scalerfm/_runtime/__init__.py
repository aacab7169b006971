"""What every stage runs in: its context, memory, progress bars, warnings and safe writes."""

from scalerfm._runtime.atomic import check_parent, flush, remove, staged
from scalerfm._runtime.context import Context
from scalerfm._runtime.memory import LIBRARY_BYTES, budget, parse_size
from scalerfm._runtime.progress import Progress
from scalerfm._runtime.urls import (
    StorageOptions,
    is_passing,
    is_url,
    open_url,
    options_for,
    retrying,
    without_secrets,
)
from scalerfm._runtime.warnings import ConvergenceWarning, ExtrapolationWarning
from scalerfm._runtime.workspace import Workspace

__all__ = [
    "LIBRARY_BYTES",
    "Context",
    "ConvergenceWarning",
    "ExtrapolationWarning",
    "Progress",
    "StorageOptions",
    "Workspace",
    "budget",
    "check_parent",
    "flush",
    "is_passing",
    "is_url",
    "open_url",
    "options_for",
    "parse_size",
    "remove",
    "retrying",
    "staged",
    "without_secrets",
]
