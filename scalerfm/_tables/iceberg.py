"""An Iceberg table. `pyiceberg` says which files and rows count, and they are read where they lie."""

import posixpath
import re
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from scalerfm._runtime import is_url, without_secrets
from scalerfm._tables.files import Place
from scalerfm._tables.folders import from_data_files
from scalerfm._tables.parquet import DataFile
from scalerfm._tables.remote import remote_filesystem
from scalerfm._tables.stored import StoredTable

METADATA = re.compile(r"\.metadata\.json$")

_VERSION = re.compile(r"v?(\d+)[-.]")  # as in v7.metadata.json and 00007-<uuid>.metadata.json
_HINT = "version-hint.text"
_FIELD_ID = b"PARQUET:field_id"


def open_iceberg(place: Place) -> Any:
    """From a metadata file, or from the table's folder. All is read through our own file system."""
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO
    from pyiceberg.serializers import FromInputFile
    from pyiceberg.table import StaticTable

    class Files(PyArrowFileIO):  # type: ignore[misc]
        def new_input(self, location: str) -> Any:
            return PyArrowFile(location, place.path_of(location), place.filesystem)

    files = Files()
    path = place.path if METADATA.search(place.path) else _current_metadata(place)
    metadata = FromInputFile.table_metadata(files.new_input(path))
    return StaticTable(("table",), metadata, path, files, NoopCatalog("none"))


def from_iceberg(table: Any, place: Place | None = None) -> StoredTable:
    """At the table's current snapshot. Without a place, its own credentials serve."""
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    if place is None and not is_url(table.location()):
        place = Place.of(table.location(), None)
    filesystem = remote_filesystem(_TableFiles(table.io)) if place is None else place.filesystem
    positions = cache(partial(_positions_in, table.io))
    stored_names = partial(_stored_names, table)

    def data_file(task: Any) -> DataFile:
        location = task.file.file_path
        if task.file.file_format != "PARQUET":
            raise ValueError(f"{without_secrets(location)} is not Parquet. Rewrite the table so.")
        found = (positions(file).get(location) for file in task.delete_files)
        deleted = [each.to_numpy() for each in found if each is not None]
        return DataFile(
            location if place is None else place.path_of(location),
            _constants(table, task.file),
            stored_names,
            np.unique(np.concatenate(deleted)) if deleted else None,
        )

    schema = schema_to_pyarrow(table.schema(), include_field_ids=False)
    return from_data_files(filesystem, schema, list(map(data_file, table.scan().plan_files())))


def _current_metadata(place: Place) -> str:
    """The file that the hint names, or else the last. Only a catalog knows for certain."""
    folder = posixpath.join(place.path, "metadata")
    names = place.names(folder)
    numbered = filter(_VERSION.match, filter(METADATA.search, names))
    versions = {name: int(re.findall(r"\d+", name)[0]) for name in numbered}
    latest = max(versions.values(), default=None)
    hint = None
    if _HINT in names:
        with place.filesystem.open_input_stream(f"{folder}/{_HINT}") as stream:
            hint = stream.read().decode().strip()
        latest = int(hint) if hint.isdigit() else None
    named = [name for name in names if hint in (name, METADATA.sub("", name))]
    current = named or [name for name, version in versions.items() if version == latest]
    if len(current) != 1:
        raise ValueError(
            f"The folder {without_secrets(place.location)} does not show which Iceberg metadata is "
            "current. Give the table from its catalog, or the path of its .metadata.json file."
        )
    return f"{folder}/{current[0]}"


def _stored_names(table: Any, in_file: pa.Schema) -> dict[str, str]:
    """A column is known by its ID, since it may have been renamed, or dropped and added again."""
    by_id = {
        int(field.metadata[_FIELD_ID]): field.name
        for field in in_file
        if _FIELD_ID in (field.metadata or {})
    }
    if not by_id:  # a file that was written elsewhere, and then added to the table
        mapping = table.name_mapping() or table.schema().name_mapping
        by_id = {
            each.field_id: name for each in mapping for name in each.names if name in in_file.names
        }
    fields = table.schema().fields
    return {field.name: by_id[field.field_id] for field in fields if field.field_id in by_id}


def _constants(table: Any, file: Any) -> dict[str, object]:
    """For the columns that a file may lack: its partition's values, and the defaults."""
    fields = table.schema().fields
    by_id = {field.field_id: field.initial_default for field in fields}
    for place, key in enumerate(table.specs()[file.spec_id].fields):
        if str(key.transform) == "identity":
            by_id[key.source_id] = file.partition[place]
    return {field.name: by_id[field.field_id] for field in fields}


def _positions_in(files: Any, delete_file: Any) -> dict[str, pa.ChunkedArray]:
    """The rows that it deletes from each data file. pyiceberg has no public way to ask."""
    from pyiceberg.io.pyarrow import _read_deletes
    from pyiceberg.manifest import DataFileContent

    if delete_file.content != DataFileContent.POSITION_DELETES:
        raise ValueError("The Iceberg table has equality deletes. Compact it first.")
    return dict(_read_deletes(files, delete_file))


class _TableFiles:
    """A table's own `FileIO`, as much of an fsspec file system as `remote` needs."""

    def __init__(self, files: Any) -> None:
        self._files = files

    def invalidate_cache(self, path: str) -> None:
        pass

    def info(self, path: str) -> dict[str, Any]:
        return {"type": "file", "size": len(self._files.new_input(path))}

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        with self._files.new_input(path).open() as file:
            file.seek(start)
            return bytes(file.read(end - start))
