"""Scratch files, for blocks that do not stay in memory or that another process must read."""

import os
import pickle
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_OFFSET = np.dtype("<i8")


class Folder:
    """A private folder, removed with its last reference. A pickled copy only borrows it."""

    path: Path

    def __init__(self, parent: "Folder | str | os.PathLike[str] | None") -> None:
        self._parent = parent  # which must outlive this one
        place = parent.path if isinstance(parent, Folder) else Path(parent or tempfile.gettempdir()).expanduser()
        with naming_disk_errors(place):
            self.path = Path(tempfile.mkdtemp(prefix="scalerfm-", dir=place)).resolve()
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())

    def __getstate__(self) -> dict[str, Path]:
        return {"path": self.path}

    def write(self, items: Sequence[Any]) -> "Stored":
        """One file, of which each item can be read alone. A task that runs twice writes two files."""
        stored, offsets = Stored(self, uuid.uuid4().hex), np.zeros(len(items), _OFFSET)
        with naming_disk_errors(self.path), stored.path.open("wb") as file:
            file.seek(offsets.nbytes)
            for place, item in enumerate(items):
                offsets[place] = file.tell()
                pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)
            file.seek(0)
            file.write(offsets.tobytes())
        return stored

    def clear(self, but: Path | None) -> None:
        """Remove at once all that is here, except the subfolder with the file ``but``."""
        if but is None or not but.is_relative_to(self.path):
            self.remove()
            return
        for child in self.path.iterdir():
            if not but.is_relative_to(child):
                _remove(child, os.getpid()) if child.is_dir() else child.unlink()


@dataclass(frozen=True)
class Stored:
    folder: Folder
    name: str

    @property
    def path(self) -> Path:
        return self.folder.path / self.name

    def read(self, place: int = 0) -> Any:
        with self.path.open("rb") as file:
            file.seek(place * _OFFSET.itemsize)
            file.seek(int.from_bytes(file.read(_OFFSET.itemsize), "little"))
            return pickle.load(file)


@contextmanager
def naming_disk_errors(folder: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = (
            f"Cannot write scratch files in {folder}: {error.strerror or error}. Free space, or set `scratch_dir`."
        )
        raise OSError(error.errno, message) from error


def _remove(path: Path, owner: int) -> None:
    """The rename comes first, so that a task which is still running cannot add a file meanwhile."""
    if os.getpid() == owner and path.exists():  # a forked child owns nothing
        shutil.rmtree(path.rename(path.with_suffix(".removed")), ignore_errors=True)
