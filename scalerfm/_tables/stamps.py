"""Noticing that a file has changed. A fit reads it many times, and must find the same rows."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self, TypeVar

import pyarrow.fs as fs

from scalerfm._io import without_secrets
from scalerfm._tables.remote import RemoteHandler

# What fsspec's file systems call a file's version or time, the surest first.
_VERSIONS = (
    *("ETag", "etag", "generation", "blob_id", "sha", "CRC"),
    *("mtime", "LastModified", "last_modified", "modified", "modificationTime", "modify"),
    "created",
)
# All of these count, since a web server's ETag may be weak, and its time is in whole seconds.
_WEB_VERSIONS = ("Last-Modified", "Content-MD5", "Digest")

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Stamp:
    """A file, as it was when the table was opened."""

    filesystem: fs.FileSystem = field(compare=False)
    path: str
    exists: bool
    size: int | None = None
    version: tuple[str, ...] = ()

    @classmethod
    def of(cls, filesystem: fs.FileSystem, path: str) -> Self:
        handler = getattr(filesystem, "handler", None)
        if not isinstance(handler, RemoteHandler):
            found = filesystem.get_file_info(path)
            return cls(filesystem, path, found.is_file, found.size, (str(found.mtime_ns),))
        try:
            info = handler.info(path)
        except FileNotFoundError:
            return cls(filesystem, path, exists=False)
        surest = [name for name in _VERSIONS if info.get(name)][:1]
        version = tuple(str(info[name]) for name in (*surest, *_WEB_VERSIONS) if name in info)
        return cls(filesystem, path, True, info["size"], version)

    def __repr__(self) -> str:
        return without_secrets(self.path)

    def check(self) -> None:
        now = Stamp.of(self.filesystem, self.path)
        if now == self:
            return
        if not now.exists:
            raise FileNotFoundError(
                f"{self} has been removed, or a worker cannot see it. "
                "Keep the data in place, where every worker can read it."
            )
        raise OSError(
            f"{self} changed while it was in use. Run again when nothing is writing to it."
        )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """If the block fails and the file has changed, then that is the error."""
        try:
            yield
        except (ValueError, OSError) as error:
            if not isinstance(error, ConnectionError):  # or there is no telling
                self.check()
            raise

    def watch(self, contents: Iterable[T]) -> Iterator[T]:
        """What is read from the file, each piece once it is known to be of this version."""
        with self.blamed():
            for piece in contents:
                self.check()
                yield piece
