"""What every stage runs in: its context, memory, progress bars, warnings and safe writes."""

from scalerfm._runtime.atomic import check_parent, flush, remove, staged
from scalerfm._runtime.context import Context
from scalerfm._runtime.memory import LIBRARY_BYTES, budget, parse_size
from scalerfm._runtime.places import Url, head, located
from scalerfm._runtime.progress import Progress
from scalerfm._runtime.url_blobs import AtUrl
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
    "AtUrl",
    "Context",
    "ConvergenceWarning",
    "ExtrapolationWarning",
    "Progress",
    "StorageOptions",
    "Url",
    "Workspace",
    "budget",
    "check_parent",
    "flush",
    "head",
    "is_passing",
    "is_url",
    "located",
    "open_url",
    "options_for",
    "parse_size",
    "remove",
    "retrying",
    "staged",
    "without_secrets",
]
