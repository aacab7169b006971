"""An fsspec file system for Arrow, which fetches only the bytes that are asked for, and tries again."""

import io
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.fs as fs

from scalerfm._io import retrying
from scalerfm_solvers._shards import Blob

_STREAM_BYTES = 1 << 22  # fetched at a time from a file that is read from top to bottom: arbitrary


class RemoteHandler(fs.FSSpecHandler):  # type: ignore[misc]
    def info(self, path: str) -> dict[str, Any]:
        """As the store has it now."""
        self.fs.invalidate_cache(path)
        return dict(retrying(path, partial(self.fs.info, path)))

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return list(map(self._file_info, paths))

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.PythonFile(self._open(path), mode="r")

    def open_input_stream(self, path: str) -> pa.NativeFile:
        return pa.PythonFile(io.BufferedReader(self._open(path), _STREAM_BYTES), mode="r")

    def _file_info(self, path: str) -> fs.FileInfo:
        try:
            return self._create_file_info(path, self.info(path))
        except FileNotFoundError:
            return fs.FileInfo(path, fs.FileType.NotFound)

    def _open(self, path: str) -> "_Ranges":
        return _Ranges(self.fs, path, self.info(path)["size"])


def remote_filesystem(system: Any) -> fs.FileSystem:
    return fs.PyFileSystem(RemoteHandler(system))


def without_readahead(filesystem: fs.FileSystem) -> fs.FileSystem:
    """For the file system of a user's dataset, if it is one of fsspec's."""
    handler: Any = getattr(filesystem, "handler", None)
    return remote_filesystem(handler.fs) if type(handler) is fs.FSSpecHandler else filesystem


class BlobFiles:
    """Blobs by name, as much of an fsspec file system as `RemoteHandler` needs."""

    protocol = "blobs"

    def __init__(self, blobs: dict[str, Blob]) -> None:
        self._blobs = blobs

    def invalidate_cache(self, path: str) -> None:
        pass

    def info(self, path: str) -> dict[str, Any]:
        return {"type": "file", "size": self._blobs[path].size}

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        return self._blobs[path].read(start, end).tobytes()


class _Ranges(io.RawIOBase):
    """Each read is one request for just that range."""

    def __init__(self, system: Any, path: str, size: int) -> None:
        self._system = system
        self._path = path
        self._size = size
        self._position = 0
        self._whole: bytes | None = None  # from a server that ignores ranges

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        end = min(start + len(buffer), self._size)
        if end <= start:
            return 0
        content = retrying(self._path, partial(self._fetch, start, end))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _fetch(self, start: int, end: int) -> bytes:
        if self._whole is None:
            content: bytes = self._system.cat_file(self._path, start=start, end=end)
            if len(content) <= end - start:
                return content
            self._whole = content
        return self._whole[start:end]
