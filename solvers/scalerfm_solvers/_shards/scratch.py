"""Scratch files, for blocks that do not stay in memory or that another process must read."""

import os
import pickle
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_OFFSET = np.dtype("<i8")  # a file is the offset of each item, and then their pickles


class Folder:
    """A private folder, removed with its last reference. A pickled copy only borrows it."""

    path: Path

    def __init__(self, parent: "Folder | str | os.PathLike[str] | None") -> None:
        self._parent = parent  # which must outlive this one
        given = parent.path if isinstance(parent, Folder) else parent
        place = Path(given or _temporary_folder()).expanduser()
        with naming_disk_errors(place):
            self.path = Path(tempfile.mkdtemp(prefix="scalerfm-", dir=place)).resolve()
        self.remove = weakref.finalize(self, _remove_if_owner, self.path, os.getpid())

    def __getstate__(self) -> dict[str, Path]:
        return {"path": self.path}

    def write(self, items: Sequence[Any]) -> "Stored":
        """One file, of which each item can be read alone. A task that runs twice writes two."""
        stored = Stored(self, uuid.uuid4().hex)
        offsets = np.zeros(len(items), _OFFSET)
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
                _remove(child)


@dataclass(frozen=True)
class Stored:
    """A file that `Folder.write` made. It keeps its folder alive."""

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

    def remove(self) -> None:
        _remove(self.path)


@contextmanager
def naming_disk_errors(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Add the folder and a remedy to an error in writing there."""
    try:
        yield
    except OSError as error:
        cause = f"Cannot write scratch files in {folder}: {error.strerror or error}."
        raise OSError(error.errno, f"{cause} Free space, or set `scratch_dir`.") from error


def _temporary_folder() -> str:
    """A container whose root is read-only may have none."""
    with naming_disk_errors("a temporary folder"):
        return tempfile.gettempdir()


def _remove_if_owner(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child owns nothing
        _remove(path)


def _remove(path: Path) -> None:
    """A file or a folder, as far as can be: Windows neither renames nor removes what is open."""
    if not path.is_dir():
        with suppress(FileNotFoundError, PermissionError):
            path.unlink()
        return
    # The rename comes first, so that a task which is still running cannot add a file meanwhile.
    with suppress(PermissionError):
        path = path.rename(path.with_suffix(".removed"))
    shutil.rmtree(path, ignore_errors=True)
