"""From a path, a glob, a URL or a list of them to files, and to a Parquet dataset with one schema."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import fsspec
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs as fs

from scalerfm_solvers._machine import warn

Location = str | os.PathLike[str]

INT96_UNIT = "ms"  # Spark's INT96 times overflow as nanoseconds
_FORMAT = ds.ParquetFileFormat(read_options=ds.ParquetReadOptions(coerce_int96_timestamp_unit=INT96_UNIT))
_WILDCARD = re.compile(r"[*?\[]")


def is_location(data: object) -> bool:
    items = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


class Listing(NamedTuple):
    filesystem: fs.FileSystem
    base: str  # below this, a folder named like year=2024 is a column
    paths: list[str]


def list_files(given: Location | Sequence[Location]) -> Listing:
    locations = [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]
    listings = [_list(location) for location in locations]
    filesystem, label = listings[0][0], ", ".join(locations[:3])
    if len({location.rpartition("://")[0] for location in locations}) > 1:
        raise ValueError(f"The paths {label} are on different kinds of storage. Give paths on one kind.")
    sizes = {path: size for _, _, files in listings for path, size in files.items()}
    if empty := [path for path, size in sizes.items() if size == 0]:
        warn(f"Skipped {len(empty):,} of {len(sizes):,} files that have no bytes, such as {empty[0]}.")
    if not (paths := [path for path, size in sizes.items() if size]):
        raise ValueError(f"{label} holds no files. Give a Parquet or CSV file, or a folder of them.")

    base = posixpath.commonpath([root for _, root, _ in listings])
    while len(locations) > 1 and "=" in posixpath.basename(base):
        base = posixpath.dirname(base)
    return Listing(filesystem, base, paths)


def open_parquet(listing: Listing) -> ds.FileSystemDataset:
    filesystem, base, paths = listing
    options = {"format": _FORMAT, "filesystem": filesystem, "partitioning": "hive", "partition_base_dir": base}
    with naming_file(paths[0]):
        dataset = ds.dataset(paths, **options)
    return ds.dataset(paths, _unified(dataset, base), **options)


@contextmanager
def naming_file(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError):
            raise
        kind = type(error) if isinstance(error, FileNotFoundError | PermissionError) else ValueError
        raise kind(f"{path} cannot be read as Parquet. Convert, repair or remove it: {error}") from error


def _list(location: str) -> tuple[fs.FileSystem, str, dict[str, int]]:
    """The file system, the folder that was named, and each data file's size, in order of path."""
    remote = "://" in location and not location.startswith("file://")
    system, path = fsspec.core.url_to_fs(location if "://" in location else str(Path(location).expanduser().absolute()))
    system.invalidate_cache()
    if _WILDCARD.search(path) and not system.exists(path):
        root, matches = posixpath.dirname(_WILDCARD.split(path)[0]), sorted(system.glob(path))
    else:
        root, matches = path if system.isdir(path) else posixpath.dirname(path), [path] * system.exists(path)
    if not matches:
        raise FileNotFoundError(f"{location} does not exist. Give the path of a file or a folder.")

    arrow = fs.PyFileSystem(fs.FSSpecHandler(system)) if remote else fs.LocalFileSystem()
    files: dict[str, int] = {}
    for match in arrow.get_file_info(matches):
        inside = [match] if match.is_file else arrow.get_file_info(fs.FileSelector(match.path, recursive=True))
        files |= {each.path: each.size for each in inside if each.is_file}
    return arrow, root, {name: files[name] for name in sorted(files) if name == path or not _is_side_file(name, root)}


def _is_side_file(path: str, root: str) -> bool:
    """Such as _SUCCESS, .part-0.crc, _temporary/ and Hadoop's folder markers. A partition may start with _."""
    parts = posixpath.relpath(path, root).split("/")
    return any(
        part[0] == "." or (part[0] == "_" and "=" not in part) or fnmatch.fnmatch(part, "*_$folder$") for part in parts
    )


def _unified(dataset: ds.FileSystemDataset, label: str) -> pa.Schema:
    """Left alone, the first file's schema wins: later columns vanish, and wider numbers are rounded."""
    schemas, stored = [], set()
    for fragment in dataset.get_fragments():
        with naming_file(fragment.path):
            stored |= set(fragment.physical_schema.names)
            schemas += [fragment.physical_schema] * bool(
                fragment.metadata.num_rows
            )  # an empty file's types are guesses
    schemas = [*(schemas or [dataset.schema]), pa.schema(field for field in dataset.schema if field.name not in stored)]
    try:
        return pa.unify_schemas([pa.schema(map(_plain, schema)) for schema in schemas], promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise ValueError(f"The files in {label} disagree on a column's type. Make them agree: {error}") from error


def _plain(field: pa.Field) -> pa.Field:
    """Text is the same whether or not a file keeps it as a dictionary."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    return pa.field(field.name, pa.large_string() if pa.types.is_string_view(kind) else kind)
