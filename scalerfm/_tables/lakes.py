"""Telling a Delta or an Iceberg table from plain Parquet.

Such a folder keeps the files of deleted and rewritten rows, and only its log says which count.
"""

import importlib
import os
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from scalerfm._runtime import StorageOptions, Workspace, without_secrets
from scalerfm._tables.delta import from_delta, open_delta
from scalerfm._tables.files import Place, is_location
from scalerfm._tables.iceberg import METADATA, from_iceberg, open_iceberg
from scalerfm._tables.stored import StoredTable

_LIBRARIES = {"Delta": "deltalake", "Iceberg": "pyiceberg"}
_LOGS = {
    "Delta": re.compile(r"(.*)/_delta_log/"),
    "Iceberg": re.compile(rf"(.*)/metadata/[^/]*{METADATA.pattern}"),
}


class _Lake(NamedTuple):
    kind: str
    root: str


def from_lake(data: Any, workspace: Workspace) -> StoredTable | None:
    """The rows of the snapshot that is current now. None if the data is no such table."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(data).__mro__}
    if "deltalake" in libraries and hasattr(data, "get_add_actions"):
        return from_delta(data)
    if "pyiceberg" in libraries and hasattr(data, "scan"):
        return from_iceberg(data)
    if not is_location(data):
        return None

    locations = list(data) if isinstance(data, list | tuple) else [data]
    for location in map(os.fspath, locations):
        if location.endswith(".parquet") and "*" not in location:
            continue  # a file that the user has picked, or a folder that `refuse_lakes` will see
        place = Place.of(location, workspace.storage_options)
        if (lake := _lake_around(place)) is None:
            continue
        if len(locations) > 1 or not (
            lake.root == place.path.rstrip("/") or METADATA.search(place.path)
        ):
            raise _refusal(lake)
        return _opened(lake, place, workspace.storage_options)
    return None


def refuse_lakes(paths: Iterable[str]) -> None:
    """For all the files of a folder that is about to be read as plain Parquet."""
    for path in paths:
        for kind, log in _LOGS.items():
            if found := log.match(path):
                raise _refusal(_Lake(kind, found[1]))


def _lake_around(place: Place) -> _Lake | None:
    """The table at this place, or the one of which it names a partition or a glob."""
    if METADATA.search(place.path):
        return _Lake("Iceberg", place.path)
    folder = place.folder
    while folder is not None:
        with suppress(PermissionError):  # a reader may have no right to a folder above its own
            if place.is_folder(f"{folder}/_delta_log"):
                return _Lake("Delta", folder)
            if any(map(METADATA.search, place.names(f"{folder}/metadata"))):
                return _Lake("Iceberg", folder)
        above, name = posixpath.split(folder)
        folder = above if above and ("=" in name or name == "data") else None
    return None


def _opened(lake: _Lake, place: Place, options: StorageOptions) -> StoredTable:
    library = _LIBRARIES[lake.kind]
    try:
        importlib.import_module(library)
    except ImportError as error:
        raise ImportError(
            f"{without_secrets(place.location)} is a {lake.kind} table, which needs {library}. "
            f"Install scalerfm's `{lake.kind.lower()}` extra."
        ) from error
    if lake.kind == "Delta":
        return from_delta(open_delta(place, options), place)
    return from_iceberg(open_iceberg(place), place)


def _refusal(lake: _Lake) -> ValueError:
    return ValueError(
        f"{without_secrets(lake.root)} is a {lake.kind} table, whose files may hold rows that have "
        "been deleted or rewritten. Give that folder itself, and nothing beside it."
    )
