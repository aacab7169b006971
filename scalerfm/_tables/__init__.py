"""From arrays, frames, Parquet and CSV to blocks of named columns."""

from scalerfm._tables.batches import Batch, Roles, attach_lazy_values, read_batches
from scalerfm._tables.levels import Label, Vocabulary, meaning, merge_spellings
from scalerfm._tables.mappings import is_mapped
from scalerfm._tables.opening import is_dask, is_dask_frame, open_source
from scalerfm._tables.source import Source, listed
from scalerfm._tables.spellings import Kind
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
    "Kind",
    "Label",
    "Roles",
    "Source",
    "Vocabulary",
    "attach_lazy_values",
    "check_finite",
    "content",
    "instants",
    "is_dask",
    "is_dask_frame",
    "is_instant",
    "is_label",
    "is_mapped",
    "is_number",
    "labels",
    "listed",
    "meaning",
    "merge_spellings",
    "numbers",
    "open_source",
    "read_batches",
]
