"""Noticing that a file has changed. A fit reads it many times, and must find the same rows."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self, TypeVar

import pyarrow.fs as fs

from scalerfm._runtime import without_secrets
from scalerfm._tables.remote import RemoteHandler

# What fsspec's file systems call a file's version or time, the surest first.
_VERSIONS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")

T = TypeVar("T")


@dataclass(frozen=True)
class Stamp:
    """A file, as it was when the table was opened."""

    path: str
    state: tuple[int, str] | None  # its size and version, if it exists

    @classmethod
    def of(cls, filesystem: fs.FileSystem, path: str) -> Self:
        handler = getattr(filesystem, "handler", None)
        if not isinstance(handler, RemoteHandler):
            found = filesystem.get_file_info(path)
            return cls(path, (found.size, str(found.mtime_ns)) if found.is_file else None)
        try:
            info = handler.info(path)
        except FileNotFoundError:
            return cls(path, None)
        version = next((str(info[name]) for name in _VERSIONS if name in info), "")
        return cls(path, (info["size"], version))

    def check(self, filesystem: fs.FileSystem) -> None:
        now = Stamp.of(filesystem, self.path)
        if now == self:
            return
        path = without_secrets(self.path)
        if now.state is None:
            raise FileNotFoundError(
                f"{path} has been removed, or a worker cannot see it. "
                "Keep the data in place, where every worker can read it."
            )
        raise OSError(f"{path} changed while it was in use. Run again once it is left alone.")

    @contextmanager
    def blamed(self, filesystem: fs.FileSystem) -> Iterator[None]:
        """If the block fails and the file has changed, then that is the error."""
        try:
            yield
        except (ValueError, OSError) as error:
            if not isinstance(error, ConnectionError):  # or there is no telling
                self.check(filesystem)
            raise

    def watch(self, filesystem: fs.FileSystem, contents: Iterable[T]) -> Iterator[T]:
        """What is read from the file, each piece once it is known to be of this version."""
        with self.blamed(filesystem):
            for piece in contents:
                self.check(filesystem)
                yield piece
