"""A Delta table. `deltalake` says which files and rows count, and they are read where they lie."""

import posixpath
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.fs as fs

from scalerfm._io import StorageOptions, is_url, options_for, without_secrets
from scalerfm._tables.files import Locate, Place, locator
from scalerfm._tables.folders import from_data_files
from scalerfm._tables.parquet import DataFile, names_by_id
from scalerfm._tables.stored import StoredTable
from scalerfm_solvers._machine import Array

_URI = re.compile(r"(?:([a-z][a-z\d+.-]*):(?=/))?(?://([^/]*))?(.*)", re.IGNORECASE | re.DOTALL)
_ID = b"delta.columnMapping.id"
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


def open_delta(place: Place, options: StorageOptions) -> StoredTable:
    """At the latest version. Its files are read through our own file systems."""
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    try:
        if is_url(place.location):
            own = _own_options(place.location, options)
            table = DeltaTable(place.location, storage_options=own)
        else:
            table = DeltaTable(place.path)
    except (DeltaError, OSError) as error:
        raise _unreadable(place.location, error) from None
    return _current_rows(table, locator(options, place))


def from_delta(table: Any) -> StoredTable:
    """At the version that the table has loaded, and with its own credentials."""
    from deltalake.fs import DeltaStorageHandler

    on_disk = locator(None)

    @cache
    def bucket(url: str) -> fs.FileSystem:
        return fs.PyFileSystem(DeltaStorageHandler(url, table._storage_options))

    def locate(url: str) -> tuple[fs.FileSystem, str]:
        if not is_url(url):
            return on_disk(url)
        scheme, _, name, path = url.split("/", 3)
        return bucket(f"{scheme}//{name}/"), path

    return _current_rows(table, locate)


def _current_rows(table: Any, locate: Locate) -> StoredTable:
    schema = pa.schema(table.schema().to_arrow())
    mode = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
    physical = {
        field.name: field.name if mode == "none" else field.metadata[_PHYSICAL_NAME].decode()
        for field in schema
    }
    partition_columns = table.metadata().partition_columns
    root = table.table_uri
    deleted = _deleted_rows(table)

    def data_file(action: dict[str, Any]) -> DataFile:
        url = _resolved(root, action["path"])
        keys = {
            name: action.get(f"partition.{name}", action.get(f"partition.{physical[name]}"))
            for name in partition_columns
        }
        stored_names: Callable[[pa.Schema], dict[str, str]] = partial(_by_name, physical)
        if mode == "id":
            stored_names = partial(_by_id, schema, url)
        return DataFile(*locate(url), keys, stored_names, deleted.pop(url, None))

    actions = pa.table(table.get_add_actions(flatten=True))
    needed = [
        name for name in actions.column_names if name.partition(".")[0] in ("path", "partition")
    ]
    files = list(map(data_file, actions.select(needed).to_pylist()))
    if deleted:
        raise _unreadable(root, f"the deleted rows of {next(iter(deleted))} match no file.")
    return from_data_files(schema, files)


def _resolved(root: str, reference: str) -> str:
    """The decoded URL of a path in the log, which is an absolute URI or relative to the table.

    `urljoin` would leave it relative, since it does not know schemes such as s3.
    """
    root_scheme, root_host, folder = _parts(root)
    scheme, host, path = _parts(reference)
    scheme = (scheme or root_scheme or "file").lower()
    host = "" if scheme == "file" else host or root_host
    return f"{scheme}://{host}{posixpath.normpath(posixpath.join('/', folder, path))}"


def _parts(uri: str) -> list[str]:
    """The scheme, the host and the path."""
    parts = _URI.fullmatch(uri)
    assert parts is not None
    return list(map(unquote, parts.groups("")))


def _by_name(physical: dict[str, str], in_file: pa.Schema) -> dict[str, str]:
    """Delta's names ignore case, and a converted table's files may differ in it."""
    spelt = {name.lower(): name for name in in_file.names}
    return {name: spelt.get(stored.lower(), stored) for name, stored in physical.items()}


def _by_id(schema: pa.Schema, url: str, in_file: pa.Schema) -> dict[str, str]:
    if not (names := names_by_id(in_file)):
        raise ValueError(
            f"{without_secrets(url)} has no field IDs, by which its Delta table finds its columns. "
            "Rewrite that file."
        )
    ids = {field.name: int(field.metadata[_ID]) for field in schema}
    return {name: names[number] for name, number in ids.items() if number in names}


def _deleted_rows(table: Any) -> dict[str, Array]:
    """The positions in each file that has a deletion vector, by the file's URL."""
    from deltalake.exceptions import DeltaError

    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    try:
        batches = pa.RecordBatchReader.from_stream(table.deletion_vectors())
    except (DeltaError, OSError) as error:
        raise _unreadable(table.table_uri, error) from None
    deleted = {}
    for batch in batches:
        for uri, kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
            url = _resolved(table.table_uri, uri.as_py())
            deleted[url] = np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
    return deleted


def _unreadable(location: str, cause: object) -> ValueError:
    return ValueError(without_secrets(f"{location} cannot be read as a Delta table: {cause}"))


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
