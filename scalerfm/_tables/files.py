"""From a path, a glob, a URL or a list of them to files."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs as fs

from scalerfm._io import (
    StorageOptions,
    is_missing,
    is_url,
    is_web,
    open_url,
    retrying,
    without_secrets,
)
from scalerfm._tables.formats import without_query
from scalerfm._tables.remote import remote_filesystem
from scalerfm_solvers._machine import warn

Location = str | os.PathLike[str]
Locate = Callable[[str], tuple[fs.FileSystem, str]]  # from a URL to its file system, and its path
T = TypeVar("T")

_WILDCARD = re.compile(r"[*?\[]")
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


class Listing(NamedTuple):
    filesystem: fs.FileSystem
    base: str  # below this, a folder named like year=2024 is a column
    paths: list[str]
    side_files: Sequence[str] = ()  # which are not read
    searched: Sequence[tuple["Place", str]] = ()  # folders that were named, or where a glob matched
    origins: Mapping[str, str] = {}  # of the paths that are copies

    def shown(self, path: str) -> str:
        """A file's name in a message."""
        return without_secrets(self.origins.get(path, path))

    def partitions(self, path: str) -> list[str]:
        """The folders above a file that are named like year=2024."""
        folders = posixpath.relpath(without_query(path), self.base).split("/")[:-1]
        return [folder for folder in folders if "=" in folder]

    def partition_keys(self, path: str) -> dict[str, str | None]:
        """The columns that the folders above a file give it, as text."""
        pairs = (folder.split("=", 1) for folder in self.partitions(path))
        return {unquote(name): None if key == _NULL_KEY else unquote(key) for name, key in pairs}


class _Found(NamedTuple):
    place: "Place"
    root: str  # the folder that was named
    searched: list[str]
    sizes: dict[str, int | None]  # of each data file, in order of path. A web server may not say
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

    def is_folder(self, path: str) -> bool:
        return self.ask(partial(_kind, self.system, path)) == "directory"

    def names(self, folder: str) -> list[str]:
        """What is in the folder, if there is one."""
        if not self.is_folder(folder):
            return []
        return list(
            map(posixpath.basename, self.ask(partial(self.system.ls, folder, detail=False)))
        )


def locator(options: StorageOptions, log: Place | None = None) -> Locate:
    """For the files that a lake names, which may lie in other stores than its ``log``."""
    places: dict[str, Place] = {}  # by scheme
    if log is not None:  # whose store may have several, such as s3 and s3a
        schemes = log.system.protocol
        places = dict.fromkeys([schemes] if isinstance(schemes, str) else schemes, log)

    def locate(url: str) -> tuple[fs.FileSystem, str]:
        scheme = url.partition("://")[0] if is_url(url) else "file"
        if scheme not in places:
            places[scheme] = Place.of(url, options)
        place = places[scheme]
        return place.filesystem, place.system._strip_protocol(url)

    return locate


def is_location(data: object) -> bool:
    items = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


def locations_in(given: Location | Sequence[Location]) -> list[str]:
    several = [given] if isinstance(given, str | os.PathLike) else given
    return [os.fspath(each) for each in several]


def list_files(given: Location | Sequence[Location], options: StorageOptions = None) -> Listing:
    locations = locations_in(given)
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
    if not (paths := [path for path, size in sizes.items() if size != 0]):
        raise ValueError(f"{label} holds no files. Give a file, or a folder of them.")

    base = posixpath.commonpath([each.root for each in found])
    while len(locations) > 1 and "=" in posixpath.basename(base):
        base = posixpath.dirname(base)
    side_files = [path for each in found for path in each.side_files]
    searched = [(each.place, folder) for each in found for folder in each.searched]
    return Listing(found[0].place.filesystem, base, paths, side_files, searched)


@contextmanager
def naming_file(path: str, kind_of_file: str = "Parquet") -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError | ConnectionError):
            raise
        kind = type(error) if isinstance(error, FileNotFoundError | PermissionError) else ValueError
        problem = f"{path} cannot be read as {kind_of_file}. Convert, repair or remove it: {error}"
        shown = without_secrets(problem)
        raise kind(shown) from (error if shown == problem else None)


def _find(location: str, options: StorageOptions) -> _Found:
    place = Place.of(location, options)
    found = place.ask(partial(_search, place))
    if found is None:
        problem = f"{without_secrets(location)} does not exist."
        raise FileNotFoundError(f"{problem} Give the path of a file or a folder.")
    return found


def _search(place: Place) -> _Found | None:
    path = place.path
    kind = _kind(place.system, path)
    if kind is None and _WILDCARD.search(without_query(path)):
        root = _glob_root(path)
        matches = sorted(place.system.glob(path))
        searched = [] if is_web(path) else sorted(set(map(posixpath.dirname, matches)))
    else:
        root = path if kind == "directory" else posixpath.dirname(without_query(path))
        matches = [] if kind is None else [path]
        searched = [path.rstrip("/")] if kind == "directory" else []
    if not matches:
        return None

    sizes: dict[str, int | None] = {}
    for match in place.filesystem.get_file_info(matches):
        below = fs.FileSelector(match.path, recursive=True)
        inside = [match] if match.is_file else place.filesystem.get_file_info(below)
        sizes |= {each.path: each.size for each in inside if each.is_file}
    if is_web(path):  # where a reply to HEAD may give the length of its own empty body
        sizes = {name: size or None for name, size in sizes.items()}
    data_files = [name for name in sorted(sizes) if name == path or not _is_side_file(name, root)]
    data_sizes = {name: sizes.pop(name) for name in data_files}
    return _Found(place, root, searched, data_sizes, list(sizes))


def _glob_root(pattern: str) -> str:
    return posixpath.dirname(_WILDCARD.split(pattern)[0])


def _kind(system: Any, path: str) -> str | None:
    """Not by `exists`, for which a refusal or a 503 is a missing file."""
    try:
        kind = system.info(path)["type"]
    except (FileNotFoundError, NotADirectoryError) as error:
        if not is_missing(error):
            raise
        return None
    if is_web(path):  # where `isdir` would fetch the file, and look for links in it
        return "file"
    return "directory" if system.isdir(path) else str(kind)  # which follows a link


def _is_side_file(path: str, root: str) -> bool:
    """Such as _SUCCESS, .part-0.crc, _temporary/ and Hadoop's folder markers."""
    for part in posixpath.relpath(path, root).split("/"):
        private = part.startswith("_") and "=" not in part  # a partition's name may start with _
        if private or part.startswith(".") or part.endswith("_$folder$"):
            return True
    return False
