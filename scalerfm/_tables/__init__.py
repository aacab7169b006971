"""From arrays, frames, Parquet and CSV to blocks of named columns."""

from scalerfm._tables.batches import (
    CALENDAR_SECONDS,
    Batch,
    count_classes,
    read_batches,
    target_label,
)
from scalerfm._tables.classes import Classes
from scalerfm._tables.formats import CODECS, SUFFIXES, Format, Suffix
from scalerfm._tables.levels import Label, Vocabulary, meaning, merge_spellings
from scalerfm._tables.lists import is_vector, lengths, vectors
from scalerfm._tables.mappings import is_mapped
from scalerfm._tables.opening import is_dask, is_dask_frame, open_source
from scalerfm._tables.roles import Outputs, Roles, as_outputs, attach_lazy_values, names_among
from scalerfm._tables.source import Source, listed
from scalerfm._tables.spellings import Kind
from scalerfm._tables.values import (
    Column,
    check_finite,
    content,
    decoded,
    instants,
    is_instant,
    is_label,
    is_number,
    labels,
    numbers,
)

__all__ = [
    "CALENDAR_SECONDS",
    "CODECS",
    "SUFFIXES",
    "Batch",
    "Classes",
    "Column",
    "Format",
    "Kind",
    "Label",
    "Outputs",
    "Roles",
    "Source",
    "Suffix",
    "Vocabulary",
    "as_outputs",
    "attach_lazy_values",
    "check_finite",
    "content",
    "count_classes",
    "decoded",
    "instants",
    "is_dask",
    "is_dask_frame",
    "is_instant",
    "is_label",
    "is_mapped",
    "is_number",
    "is_vector",
    "labels",
    "lengths",
    "listed",
    "meaning",
    "merge_spellings",
    "names_among",
    "numbers",
    "open_source",
    "read_batches",
    "target_label",
    "vectors",
]
