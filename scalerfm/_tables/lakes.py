"""Telling a Delta, an Iceberg or a Hudi table from plain Parquet.

Such a folder keeps the files of deleted and rewritten rows, and only its log says which count.
"""

import importlib
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from scalerfm._io import StorageOptions, without_secrets
from scalerfm._runtime import Workspace
from scalerfm._tables.delta import from_delta, open_delta
from scalerfm._tables.files import Listing, Place, is_location, locations_in
from scalerfm._tables.iceberg import from_iceberg, open_iceberg
from scalerfm._tables.iceberg_metadata import METADATA
from scalerfm._tables.stored import StoredTable

_LIBRARIES = {"Delta": "deltalake", "Iceberg": "pyiceberg"}
_LOGS = {
    "Delta": re.compile(r"(.*)/_delta_log/"),
    "Iceberg": re.compile(rf"(.*)/metadata/[^/]*{METADATA.pattern}"),
    "Hudi": re.compile(r"(.*?)/\.hoodie/"),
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
    if not is_location(data) or len(locations := locations_in(data)) > 1:
        return None

    place = Place.of(locations[0], workspace.storage_options)
    if METADATA.search(place.path):
        lake: _Lake | None = _Lake("Iceberg", place.path)
    else:
        lake = _lake_at(place, place.path.rstrip("/")) if place.is_folder(place.path) else None
    return None if lake is None else _opened(lake, place, workspace.storage_options)


def refuse_lakes(listing: Listing) -> None:
    """For files that are about to be read as they are. Those that were named one by one may be."""
    for path in *listing.paths, *listing.side_files:
        for kind, log in _LOGS.items():
            if found := log.match(path):
                raise _refusal(_Lake(kind, found[1]))

    asked: set[str] = set()
    for place, folder in listing.searched:
        for each, may_be_iceberg in _upwards(folder):
            if each not in asked and (lake := _lake_at(place, each, may_be_iceberg)):
                raise _refusal(lake)
            asked.add(each)


def _upwards(folder: str) -> Iterator[tuple[str, bool]]:
    """The folder and those above it, each with whether an Iceberg table there would hold it."""
    yield folder, True
    above, name = posixpath.split(folder)
    while above and name:
        yield above, name == "data" or "=" in name
        above, name = posixpath.split(above)


def _lake_at(place: Place, folder: str, may_be_iceberg: bool = True) -> _Lake | None:
    with suppress(PermissionError):  # a reader may have no right to a folder above its own
        if place.is_folder(posixpath.join(folder, "_delta_log")):
            return _Lake("Delta", folder)
        metadata = place.names(posixpath.join(folder, "metadata")) if may_be_iceberg else []
        if any(map(METADATA.search, metadata)):
            return _Lake("Iceberg", folder)
        if place.is_folder(posixpath.join(folder, ".hoodie")):
            return _Lake("Hudi", folder)
    return None


def _opened(lake: _Lake, place: Place, options: StorageOptions) -> StoredTable:
    if (library := _LIBRARIES.get(lake.kind)) is None:
        raise _refusal(lake)
    try:
        importlib.import_module(library)
    except ImportError as error:
        raise ImportError(
            f"{without_secrets(place.location)} is a {lake.kind} table, which needs {library}. "
            f"Install scalerfm's `{lake.kind.lower()}` extra."
        ) from error
    return open_delta(place, options) if lake.kind == "Delta" else open_iceberg(place, options)


def _refusal(lake: _Lake) -> ValueError:
    remedy = "Give that folder itself, and nothing beside it."
    if lake.kind not in _LIBRARIES:
        remedy = "scalerfm cannot read its log. Export its current rows to Parquet, and give those."
    return ValueError(
        f"{without_secrets(lake.root)} is a {lake.kind} table, whose files may hold rows that have "
        f"been deleted or rewritten. {remedy}"
    )
