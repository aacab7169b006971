"""Blobs in an object store: scratch blocks, and the shards of a saved index."""

import asyncio
import os
import threading
import uuid
import weakref
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from scalerfm._io.places import Url
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Blob, Chunks, Folder, InFile, as_bytes


class AtUrl(Blob):
    distant = True

    def __init__(self, url: Url, size: int, checksum: int | None = None) -> None:
        self.url = url
        self.size = size
        self.checksum = checksum
        self._copy: InFile | None = None
        self._copying = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return AtUrl, (self.url, self.size, self.checksum)

    def read(self, start: int = 0, end: int | None = None) -> Array:
        """Only a read of the whole can be checked."""
        end = self.size if end is None else end
        if end <= start:
            return np.empty(0, np.uint8)
        content = self.url.read_bytes(start, end)
        checks = self.checksum is not None and end - start == self.size
        if len(content) != end - start or (checks and zlib.crc32(content) != self.checksum):
            raise ValueError(f"{self.url} has been cut short or altered. Save the model again.")
        return np.frombuffer(content, np.uint8).copy()  # which can be written to, as torch wants

    def at_hand(self) -> Path:
        """A copy in the temporary folder, made on first use."""
        with self._copying:
            if self._copy is None:
                self._copy = Folder(None).write([self.read()])
        return self._copy.path


class UrlFolder:
    """A private `Store`, as `Folder` is."""

    def __init__(self, parent: "UrlFolder | Url") -> None:
        self._parent = parent  # which must outlive this one
        place = parent.url if isinstance(parent, UrlFolder) else parent
        self.url: Url = place / f"scalerfm-{uuid.uuid4().hex[:12]}"
        self.remove = weakref.finalize(self, _remove_if_owner, self.url, os.getpid())

    def __getstate__(self) -> dict[str, Url]:
        return {"url": self.url}

    def subfolder(self) -> "UrlFolder":
        return UrlFolder(self)

    def write(self, chunks: Chunks) -> AtUrl:
        content = b"".join(as_bytes(chunk).data for chunk in chunks)
        blob = AtUrl(self.url / uuid.uuid4().hex, len(content))
        blob.url.write_bytes(content)
        blob.owner = self
        return blob


def _remove_if_owner(url: Url, owner: int) -> None:
    def remove() -> None:
        with suppress(OSError, RuntimeError):  # the store is out of reach, or Python is closing
            url.remove()

    if os.getpid() != owner:
        return
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        remove()
    else:  # the collector may run on the very loop that fsspec would wait for
        threading.Thread(target=remove).start()
