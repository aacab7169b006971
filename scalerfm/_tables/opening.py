"""From whatever the user passed to a source."""

import uuid
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from scipy.sparse import issparse

from scalerfm._runtime import Workspace
from scalerfm._tables.conversion import untracked, wide_integers_as_text
from scalerfm._tables.copies import as_parquet, downloaded
from scalerfm._tables.delimited import from_delimited
from scalerfm._tables.files import Listing, is_location, list_files
from scalerfm._tables.folders import from_parquet, within_reach
from scalerfm._tables.formats import Format, Suffix
from scalerfm._tables.lakes import from_lake, refuse_lakes
from scalerfm._tables.mappings import from_mapped, is_mapped
from scalerfm._tables.remote import BlobFiles, remote_filesystem
from scalerfm._tables.source import Source
from scalerfm._tables.stored import (
    StoredTable,
    from_array,
    from_arrow,
    from_dataset,
    from_pandas,
    from_polars,
)
from scalerfm_solvers._shards import IN_MEMORY


def is_dask(data: Any) -> bool:
    return hasattr(data, "__dask_graph__")


def is_dask_frame(data: Any) -> bool:
    return is_dask(data) and hasattr(data, "columns")


def open_source(data: Any, workspace: Workspace, skip_empty_rows: bool = False) -> Source:
    """A CSV row of empty cells is a record, unless ``skip_empty_rows``."""
    table = _stored(data, workspace, skip_empty_rows)
    return Source.of(table if table.delimited else within_reach(table, workspace))


def _stored(data: Any, workspace: Workspace, skip_empty_rows: bool) -> StoredTable:
    if is_dask_frame(data):
        return from_parquet(_computed(data, workspace), workspace.runner)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return from_pandas(data)
    if hasattr(data, "sink_parquet"):  # a lazy Polars query, which is run once
        query, wide = wide_integers_as_text(data)
        query.sink_parquet(path := workspace.scratch.path / f"{uuid.uuid4().hex}.parquet")
        return replace(from_parquet(list_files(path), workspace.runner), untyped=wide)
    if hasattr(data, "get_column") and hasattr(data, "collect_schema"):
        return from_polars(data)
    if is_mapped(data):
        return from_mapped(data)
    if (lake := from_lake(data, workspace)) is not None:
        return lake
    if is_location(data):
        return _from_files(list_files(data, workspace.storage_options), workspace, skip_empty_rows)
    if isinstance(data, ds.Dataset):
        seen = all(map(workspace.workers_can_read, getattr(data, "files", [])[:1]))
        return from_dataset(data, workspace.runner if seen else IN_MEMORY)
    if hasattr(data, "__arrow_c_stream__") and not hasattr(data, "iloc"):
        return from_arrow(data if isinstance(data, pa.Table) else pa.table(data))
    return from_array(_matrix(data))


def _from_files(listing: Listing, workspace: Workspace, skip_empty_rows: bool) -> StoredTable:
    refuse_lakes(listing)
    kind = _format(listing)
    listing = downloaded(listing, kind, workspace)
    if kind is Format.CSV:
        return from_delimited(listing, workspace, skip_empty_rows)
    if kind is Format.PARQUET:
        return from_parquet(listing, workspace.runner)
    table = from_parquet(as_parquet(listing, kind, workspace), workspace.runner)
    return replace(table, files=(*table.files, *listing.paths))  # no output may replace those


def _format(listing: Listing) -> Format:
    """Parquet, unless the names say otherwise: Hive and Trino give its files no suffix."""
    examples = {Suffix.of(path).format or Format.PARQUET: path for path in listing.paths}
    if len(examples) > 1:
        one, other, *_ = map(listing.shown, examples.values())
        raise ValueError(
            f"{one} and {other} are of different formats. Give files of one format, for example with a glob."
        )
    return next(iter(examples))


def _computed(frame: Any, workspace: Workspace) -> Listing:
    """A Parquet file for each partition of a Dask DataFrame."""
    from scalerfm_dask._frames import hold_frame, write_frame

    if workspace.client is None or workspace.cluster.shares_files:
        return list_files(write_frame(frame, workspace.scratch, workspace.client))
    blobs = hold_frame(frame, workspace.cluster.workers)
    named = {f"frame/partition-{number}": blob for number, blob in enumerate(blobs)}
    return Listing(remote_filesystem(BlobFiles(named)), "frame", list(named))


def _matrix(data: Any) -> Any:
    if issparse(data):
        raise TypeError("Sparse input is not supported. Convert it with .toarray().")
    array = data if isinstance(data, np.ma.MaskedArray) else np.asarray(untracked(data))
    if array.dtype.kind in "US" and not isinstance(data, np.ndarray):
        array = np.asarray(data, dtype=object)  # or a list's numbers would become text
    if array.ndim != 2:
        raise ValueError(
            "The data must be a 2D array, a frame, an Arrow table or dataset, records, or a path. "
            f"Got a {type(data).__name__} of shape {array.shape}. Reshape your data with "
            ".reshape(-1, 1) for one column, or .reshape(1, -1) for one row."
        )
    return array
