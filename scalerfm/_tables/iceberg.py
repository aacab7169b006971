"""An Iceberg table. `pyiceberg` says which files and rows count, and they are read where they lie."""

from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from scalerfm._io import StorageOptions, is_url, without_secrets
from scalerfm._tables.files import Locate, Place, locator
from scalerfm._tables.folders import from_data_files
from scalerfm._tables.iceberg_metadata import METADATA, current_metadata, read_metadata
from scalerfm._tables.parquet import DataFile, names_by_id
from scalerfm._tables.remote import remote_filesystem
from scalerfm._tables.stored import StoredTable


def open_iceberg(place: Place, options: StorageOptions) -> StoredTable:
    """From a metadata file, or from the table's folder. All is read through our own file systems."""
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO
    from pyiceberg.table import StaticTable
    from pyiceberg.table.metadata import TableMetadataUtil

    locate = locator(options, place)

    class Files(PyArrowFileIO):  # type: ignore[misc]
        def new_input(self, location: str) -> Any:
            filesystem, path = locate(location)
            return PyArrowFile(location, path, filesystem)

    path = place.path if METADATA.search(place.path) else current_metadata(place)
    metadata = TableMetadataUtil.parse_obj(read_metadata(place, path))
    table = StaticTable(("table",), metadata, path, Files(), NoopCatalog("none"))
    return _current_rows(table, locate)


def from_iceberg(table: Any) -> StoredTable:
    """At the table's current snapshot, and with its own credentials."""
    on_disk = locator(None)
    own = remote_filesystem(_TableFiles(table.io))
    return _current_rows(table, lambda url: (own, url) if is_url(url) else on_disk(url))


def _current_rows(table: Any, locate: Locate) -> StoredTable:
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    positions = cache(partial(_positions_in, table.io))
    stored_names = partial(_stored_names, table)

    def data_file(task: Any) -> DataFile:
        location = task.file.file_path
        if task.file.file_format != "PARQUET":
            raise ValueError(
                f"{without_secrets(location)} is not Parquet. Rewrite the table's files as Parquet."
            )
        found = (positions(file).get(location) for file in task.delete_files)
        deleted = [each.to_numpy() for each in found if each is not None]
        return DataFile(
            *locate(location),
            _constants(table, task.file),
            stored_names,
            np.unique(np.concatenate(deleted)) if deleted else None,
        )

    schema = schema_to_pyarrow(table.schema(), include_field_ids=False)
    return from_data_files(schema, list(map(data_file, table.scan().plan_files())))


def _stored_names(table: Any, in_file: pa.Schema) -> dict[str, str]:
    """A column is known by its ID, since it may have been renamed, or dropped and added again."""
    by_id = names_by_id(in_file)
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
