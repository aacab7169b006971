"""From a path, a glob, a URL or a list of them to files."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs as fs

from scalerfm._runtime import (
    StorageOptions,
    is_passing,
    is_url,
    open_url,
    retrying,
    without_secrets,
)
from scalerfm._tables.remote import remote_filesystem
from scalerfm_solvers._machine import warn

Location = str | os.PathLike[str]
T = TypeVar("T")

_WILDCARD = re.compile(r"[*?\[]")
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


class Listing(NamedTuple):
    filesystem: fs.FileSystem
    base: str  # below this, a folder named like year=2024 is a column
    paths: list[str]
    side_files: Sequence[str] = ()  # which are not read

    def partition_keys(self, path: str) -> dict[str, str | None]:
        """The columns that the folders above a file give it, as text."""
        folders = posixpath.relpath(path, self.base).split("/")[:-1]
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
        return {unquote(name): None if key == _NULL_KEY else unquote(key) for name, key in pairs}


class _Found(NamedTuple):
    filesystem: fs.FileSystem
    root: str  # the folder that was named
    sizes: dict[str, int]  # of each data file, in order of path
    side_files: list[str]


class Place(NamedTuple):
    """A path, a glob or a URL, and the file system that it is in."""

    location: str  # as it was given
    system: Any  # fsspec's
    filesystem: fs.FileSystem  # the same, for Arrow
    path: str

    @classmethod
    def of(cls, location: str, options: StorageOptions) -> "Place":
        if is_url(location):
            system, path = open_url(location, options)
            return cls(location, system, remote_filesystem(system), path)
        url = location if "://" in location else str(Path(location).expanduser().absolute())
        system, path = open_url(url, None)
        return cls(location, system, fs.LocalFileSystem(), path)

    def ask(self, request: Callable[[], T]) -> T:
        return retrying(self.location, request) if is_url(self.location) else request()

    def path_of(self, url: str) -> str:
        """Of another file in the same file system."""
        return str(self.system._strip_protocol(url))

    def is_folder(self, path: str) -> bool:
        return self.ask(partial(_kind, self.system, path)) == "directory"

    def names(self, folder: str) -> list[str]:
        """What is in the folder, if there is one."""
        if not self.is_folder(folder):
            return []
        return list(
            map(posixpath.basename, self.ask(partial(self.system.ls, folder, detail=False)))
        )

    @property
    def folder(self) -> str | None:
        """The one that is named, or in which a glob begins. A web server has none."""
        if self.location.startswith(("http://", "https://")):
            return None
        kind = self.ask(partial(_kind, self.system, self.path))
        if kind is None and _WILDCARD.search(self.path):
            return _glob_root(self.path)
        return self.path.rstrip("/") if kind == "directory" else None


def is_location(data: object) -> bool:
    items = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


def list_files(given: Location | Sequence[Location], options: StorageOptions = None) -> Listing:
    several = [given] if isinstance(given, str | os.PathLike) else given
    locations = [os.fspath(each) for each in several]
    found = [_find(location, options) for location in locations]
    label = ", ".join(map(without_secrets, locations[:3]))
    if len({location.rpartition("://")[0] for location in locations}) > 1:
        raise ValueError(
            f"The paths {label} are on different kinds of storage. Give paths on one kind."
        )
    sizes = {path: size for each in found for path, size in each.sizes.items()}
    if empty := [path for path, size in sizes.items() if size == 0]:
        skipped = f"Skipped {len(empty):,} of {len(sizes):,} files that have no bytes"
        warn(f"{skipped}, such as {without_secrets(empty[0])}.")
    if not (paths := [path for path, size in sizes.items() if size]):
        raise ValueError(
            f"{label} holds no files. Give a Parquet or CSV file, or a folder of them."
        )

    base = posixpath.commonpath([each.root for each in found])
    while len(locations) > 1 and "=" in posixpath.basename(base):
        base = posixpath.dirname(base)
    side_files = [path for each in found for path in each.side_files]
    return Listing(found[0].filesystem, base, paths, side_files)


@contextmanager
def naming_file(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError | ConnectionError):
            raise
        kind = type(error) if isinstance(error, FileNotFoundError | PermissionError) else ValueError
        problem = f"{path} cannot be read as Parquet. Convert, repair or remove it: {error}"
        shown = without_secrets(problem)
        raise kind(shown) from (error if shown == problem else None)


def _find(location: str, options: StorageOptions) -> _Found:
    place = Place.of(location, options)
    found = place.ask(partial(_search, place.system, place.filesystem, place.path))
    if found is None:
        problem = f"{without_secrets(location)} does not exist."
        raise FileNotFoundError(f"{problem} Give the path of a file or a folder.")
    return found


def _search(system: Any, arrow: fs.FileSystem, path: str) -> _Found | None:
    kind = _kind(system, path)
    if kind is None and _WILDCARD.search(path):
        root = _glob_root(path)
        matches = sorted(system.glob(path))
    else:
        root = path if kind == "directory" else posixpath.dirname(path)
        matches = [] if kind is None else [path]
    if not matches:
        return None

    sizes: dict[str, int] = {}
    for match in arrow.get_file_info(matches):
        below = fs.FileSelector(match.path, recursive=True)
        inside = [match] if match.is_file else arrow.get_file_info(below)
        sizes |= {each.path: each.size for each in inside if each.is_file}
    data_files = [name for name in sorted(sizes) if name == path or not _is_side_file(name, root)]
    data_sizes = {name: sizes.pop(name) for name in data_files}
    return _Found(arrow, root, data_sizes, list(sizes))


def _glob_root(pattern: str) -> str:
    return posixpath.dirname(_WILDCARD.split(pattern)[0])


def _kind(system: Any, path: str) -> str | None:
    """Not by `exists`, for which a refusal or a 503 is a missing file."""
    try:
        kind = system.info(path)["type"]
    except (FileNotFoundError, NotADirectoryError) as error:
        if is_passing(error):
            raise
        return None
    return "directory" if system.isdir(path) else str(kind)  # which follows a link


def _is_side_file(path: str, root: str) -> bool:
    """Such as _SUCCESS, .part-0.crc, _temporary/ and Hadoop's folder markers."""
    for part in posixpath.relpath(path, root).split("/"):
        private = part.startswith("_") and "=" not in part  # a partition's name may start with _
        if private or part.startswith(".") or part.endswith("_$folder$"):
            return True
    return False
