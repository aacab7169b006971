"""Scratch files, for blocks that do not stay in memory or that another process must read."""

import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from scalerfm_solvers._shards.blobs import Blob, Chunks, InFile, as_bytes

_COPIED_BYTES = 1 << 23  # at a time: arbitrary


class Folder:
    """A private `Store`, removed with its last reference. A pickled copy only borrows it."""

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

    def subfolder(self) -> "Folder":
        return Folder(self)

    def write(self, chunks: Chunks) -> InFile:
        path = self.path / uuid.uuid4().hex
        with naming_disk_errors(self.path), path.open("wb") as file:
            file.writelines(as_bytes(chunk).data for chunk in chunks)
            return InFile(path, file.tell(), owner=self)

    def copy(self, blob: Blob) -> InFile:
        """Copy a blob here a piece at a time, so that its size does not show in memory."""
        file = self.write([])
        for start in range(0, blob.size, _COPIED_BYTES):
            piece = blob.read(start, min(start + _COPIED_BYTES, blob.size))
            with naming_disk_errors(self.path), file.path.open("ab") as handle:
                handle.write(piece.data)
        return InFile(file.path, blob.size, owner=self)

    def clear(self, but: Sequence[Path]) -> None:
        """Remove at once all that is here, except the subfolders with the files in ``but``."""
        if not any(file.is_relative_to(self.path) for file in but):
            self.remove()
            return
        for child in self.path.iterdir():
            if not any(file.is_relative_to(child) for file in but):
                _remove(child)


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
