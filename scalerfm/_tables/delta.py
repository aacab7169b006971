"""A Delta table. `deltalake` says which files and rows count, and they are read where they lie."""

import posixpath
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.fs as fs

from scalerfm._runtime import StorageOptions, is_url, options_for, without_secrets
from scalerfm._tables.files import Place
from scalerfm._tables.folders import from_data_files
from scalerfm._tables.parquet import DataFile
from scalerfm._tables.stored import StoredTable
from scalerfm_solvers._machine import Array

_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
# deltalake has its own client. These are its names for the options of s3fs and gcsfs.
_S3_OPTIONS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "region_name": "aws_region",
    "endpoint_url": "aws_endpoint_url",
    "anon": "aws_skip_signature",
}
_GCS_OPTIONS = {"token": "google_service_account"}
_RENAMED = {"s3": _S3_OPTIONS, "s3a": _S3_OPTIONS, "gs": _GCS_OPTIONS, "gcs": _GCS_OPTIONS}


def open_delta(place: Place, options: StorageOptions) -> Any:
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    try:
        if not is_url(place.location):
            return DeltaTable(place.path)
        return DeltaTable(place.location, storage_options=_own_options(place.location, options))
    except (DeltaError, OSError) as error:
        problem = f"{place.location} cannot be read as a Delta table: {error}"
        raise ValueError(without_secrets(problem)) from None


def from_delta(table: Any, place: Place | None = None) -> StoredTable:
    """At the version that the table has loaded. Without a place, its own credentials serve."""
    if place is None and not is_url(table.table_uri):
        place = Place.of(unquote(table.table_uri), None)
    if place is None:
        from deltalake.fs import DeltaStorageHandler

        handler = DeltaStorageHandler(table.table_uri, table._storage_options)
        filesystem = fs.PyFileSystem(handler)
    else:
        filesystem = place.filesystem

    schema = pa.schema(table.schema().to_arrow())
    mapped = table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"
    stored = {
        field.name: field.metadata[_PHYSICAL_NAME].decode() if mapped else field.name
        for field in schema
    }
    partition_columns = table.metadata().partition_columns
    deleted = _deleted_rows(table)

    def data_file(action: dict[str, Any]) -> DataFile:
        path = unquote(action["path"])
        keys = {
            name: action.get(f"partition.{name}", action.get(f"partition.{stored[name]}"))
            for name in partition_columns
        }
        gone = deleted.pop(posixpath.basename(path), None)
        if place is not None:
            path = place.path_of(path) if "://" in path else posixpath.join(place.path, path)
        return DataFile(path, keys, lambda _: stored, gone)

    actions = pa.table(table.get_add_actions(flatten=True))
    needed = [
        name for name in actions.column_names if name.partition(".")[0] in ("path", "partition")
    ]
    files = list(map(data_file, actions.select(needed).to_pylist()))
    if deleted:
        raise ValueError(f"The deleted rows of {next(iter(deleted))} match no file of its table.")
    return from_data_files(filesystem, schema, files)


def _deleted_rows(table: Any) -> dict[str, Array]:
    """The positions in each file that has a deletion vector, by its name, which holds a UUID."""
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    deleted = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
            name = posixpath.basename(unquote(uri.as_py()))
            deleted[name] = np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
    return deleted


def _own_options(url: str, options: StorageOptions) -> dict[str, str]:
    given = options_for(url, options)
    given |= given.pop("client_kwargs", {})
    renamed = _RENAMED.get(url.partition("://")[0], {})
    own = {
        renamed.get(name, name): str(value).lower() if isinstance(value, bool) else value
        for name, value in given.items()
        if isinstance(value, str | bool)
    }
    if own.get("aws_endpoint_url", "").startswith("http://"):
        own["allow_http"] = "true"
    return own
