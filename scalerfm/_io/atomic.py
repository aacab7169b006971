"""Writing a file or a folder so that a failure leaves the previous one as it was."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scalerfm._io.permissions import copy_permissions, copy_permissions_of_files
from scalerfm._io.places import Url

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # a full disk, a quota, or a limit on a file


def check_parent(path: Path | Url) -> None:
    if isinstance(path, Url):
        path.check_bucket()
        return
    problem = f"Cannot write {path}: the folder {path.parent}"
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{problem} does not exist. Create it first.")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"{problem} is read-only. Choose another.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a path to write, which replaces ``path`` only if the block succeeds.

    It takes the permissions of what it replaces. Until then it lies in a hidden folder beside that,
    which is no more open.
    """
    hidden = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    stage = hidden / path.name
    try:
        with naming_lack_of_room(path):
            hidden.mkdir()
            copy_permissions(path, hidden)
            yield stage
            flush(stage)
        copy_permissions(path, stage)
        if path.is_dir():
            copy_permissions_of_files(path, stage)
            _swap_folders(stage, path, aside=hidden.with_suffix(".previous"))
        else:
            stage.replace(path)
    finally:
        remove(hidden)


@contextmanager
def naming_lack_of_room(path: Path | Url) -> Iterator[None]:
    """Add the path and a remedy to the error of a write that runs out of room, which has neither."""
    try:
        yield
    except OSError as error:
        is_explained = error.__cause__ is not None  # as that of a scratch file is
        if error.errno not in _NO_ROOM or is_explained:
            raise
        problem = f"Cannot write {path}: {os.strerror(error.errno)}."
        raise OSError(error.errno, f"{problem} Free space, or choose another path.") from error


def flush(path: Path) -> None:
    """Push a file, or all the files in a folder, to the disk."""
    entries = path.rglob("*") if path.is_dir() else [path]
    for file in filter(Path.is_file, entries):
        with file.open("rb+") as handle:  # Windows syncs only a file that is open for writing
            os.fsync(handle.fileno())


def remove(path: Path) -> None:
    """A file, or as much of a folder as will go. It need not exist."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _swap_folders(new: Path, path: Path, aside: Path) -> None:
    """No rename replaces a folder, so the old one steps aside, and returns if the new one fails."""
    try:
        path.rename(aside)
        new.rename(path)
    finally:
        if path.exists():
            remove(aside)
        else:
            aside.rename(path)
