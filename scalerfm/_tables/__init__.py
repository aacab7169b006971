"""From arrays, frames, Parquet and CSV to blocks of named columns."""

from scalerfm._tables.batches import Batch, Roles, attach_lazy_values, read_batches
from scalerfm._tables.source import Source, is_dask, is_dask_frame, listed, open_source
from scalerfm._tables.values import (
    Column,
    check_finite,
    content,
    instants,
    is_instant,
    is_label,
    is_number,
    labels,
    numbers,
)

__all__ = [
    "Batch",
    "Column",
    "Roles",
    "Source",
    "attach_lazy_values",
    "check_finite",
    "content",
    "instants",
    "is_dask",
    "is_dask_frame",
    "is_instant",
    "is_label",
    "is_number",
    "labels",
    "listed",
    "numbers",
    "open_source",
    "read_batches",
]
