"""A file or a folder at a URL, with as much of `Path`'s interface as a store can honour."""

import os
import posixpath
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from scalerfm._io.urls import StorageOptions, is_url, open_url, retrying, without_secrets

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Url:
    """Each request outlasts passing errors. A write appears whole, or not at all."""

    location: str
    options: StorageOptions = field(compare=False)

    def __repr__(self) -> str:
        return without_secrets(self.location)

    def __truediv__(self, name: str) -> Self:
        return replace(self, location=f"{self.location}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.location)

    @property
    def parents(self) -> list[Self]:
        """Up to the bucket or the host."""
        protocol, _, path = self.location.rpartition("://")
        names = path.split("/")
        above = ("/".join(names[:count]) for count in range(len(names) - 1, 0, -1))
        return [replace(self, location=f"{protocol}://{folder}") for folder in above if folder]

    def ask(self, request: Callable[[Any, str], T]) -> T:
        """Of the fsspec file system, and the path in it."""
        system, path = open_url(self.location, self.options)
        return retrying(self.location, lambda: request(system, path))

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() == "file"

    def iterdir(self) -> list[Self]:
        """Nothing, where there is no folder."""
        with suppress(FileNotFoundError):
            paths = self.ask(lambda system, path: set(system.ls(path, detail=False)) - {f"{path}/"})
            return [self / posixpath.basename(path.rstrip("/")) for path in sorted(paths)]
        return []

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return self.ask(lambda system, path: bytes(system.cat_file(path, start=start, end=end)))

    def size(self) -> int | None:
        """None if a web server does not say."""
        size = self.ask(lambda system, path: system.size(path))
        return None if size is None else int(size)

    def download(self, file: Path) -> None:
        self.ask(lambda system, path: system.get_file(path, str(file)))

    def check_bucket(self) -> None:
        """Before long work whose result is to go here. A user may have no right to ask."""
        bucket = [self, *self.parents][-1]
        with suppress(PermissionError):
            if self.ask(lambda system, _: system.async_impl) and not bucket.exists():
                raise FileNotFoundError(f"Cannot write {self}: {bucket} does not exist. Create it.")

    def write_bytes(self, content: bytes) -> None:
        self._write(lambda system, path: system.pipe_file(path, content))

    def upload(self, file: Path) -> None:
        self._write(lambda system, path: system.put_file(str(file), path))

    def copy_from(self, other: "Url") -> None:
        """Within one store, which does the copying."""
        _, source = open_url(other.location, other.options)
        self._write(lambda system, path: system.cp_file(source, path))

    def remove(self) -> None:
        """A file, or all that is under a folder. Not by `rm`, which would take the name for a glob."""

        def remove_each(system: Any, path: str) -> None:
            for file in system.find(path):
                system.rm_file(file)
            if not system.async_impl:
                for folder in sorted(system.find(path, withdirs=True), reverse=True):
                    system.rmdir(folder)

        with suppress(FileNotFoundError):
            self.ask(remove_each)

    def _write(self, request: Callable[[Any, str], object]) -> None:
        def with_folder(system: Any, path: str) -> None:
            if not system.async_impl:  # an object store has no folders, and would make a bucket
                system.makedirs(posixpath.dirname(path), exist_ok=True)
            request(system, path)

        self.ask(with_folder)

    def _kind(self) -> str | None:
        with suppress(FileNotFoundError):
            return str(self.ask(lambda system, path: system.info(path)["type"]))
        return None


def head(file: Path | Url, n_bytes: int) -> bytes:
    """Up to so many of its first bytes."""
    if isinstance(file, Url):
        size = file.size()
        end = None if size is None else min(n_bytes, size)  # a range must lie within the file
        return b"" if end == 0 else file.read_bytes(0, end)[:n_bytes]
    with file.open("rb") as handle:
        return handle.read(n_bytes)


def located(location: str | os.PathLike[str], options: StorageOptions) -> Path | Url:
    if is_url(location):
        return Url(str(location).rstrip("/"), options)
    return Path(os.fspath(location).removeprefix("file://")).expanduser()
