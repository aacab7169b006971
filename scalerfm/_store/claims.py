"""Marking a folder as in use, in a way that other processes see and that ends with the process.

A claim is a locked file beside the folder. Each has a name of its own, so nobody ever waits for
one, and the system unlocks it if its holder is killed.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """The folder need not exist yet. The block may end in another thread than it began in."""
    file = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.lock")
    holder = os.getpid()
    try:
        with FileLock(file, timeout=0, thread_local=False):
            yield
    finally:
        if os.getpid() == holder:  # a forked child must not end its parent's claim
            _delete(file)


def right_to_replace(folder: Path) -> BaseFileLock:
    """A claim that only one can hold. Entering it raises `filelock.Timeout` if another does.

    Its file must stay for as long as the folder can be replaced, and so `is_claimed` clears it.
    """
    return FileLock(folder.with_name(f".{folder.name}.next.lock"), timeout=0)


def is_claimed(folder: Path) -> bool:
    """Claims whose holders have died are cleared on the way."""
    for file in folder.parent.glob(f".{folder.name}.*.lock"):
        try:
            with FileLock(file, timeout=0):
                pass
        except OSError:  # it is held, or it is another user's and there is no telling
            return True
        _delete(file)
    return False


def _delete(file: Path) -> None:
    with suppress(OSError):  # unlocked, it claims nothing
        file.unlink()
