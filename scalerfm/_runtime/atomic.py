"""Writing a file or a folder so that a failure leaves the previous one as it was."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scalerfm._runtime.places import Url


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
    """Yield a hidden sibling to write, which replaces ``path`` only if the block succeeds."""
    stage = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield stage
        flush(stage)
        if path.is_dir():
            _swap_folders(stage, path)
        else:
            stage.replace(path)
    finally:
        remove(stage)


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


def _swap_folders(new: Path, path: Path) -> None:
    """No rename replaces a folder, so the old one steps aside, and returns if the new one fails."""
    old = new.with_suffix(".previous")
    try:
        path.rename(old)
        new.rename(path)
    finally:
        if path.exists():
            remove(old)
        else:
            old.rename(path)
