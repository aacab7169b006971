"""Giving a new file or folder the permissions of the one that it replaces."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path


def copy_permissions(old: Path, new: Path) -> None:
    """Copy the mode, the owners and the access list, as far as this user and the file system allow.

    A folder stays open to its owner, who has yet to fill it or to move it.
    """
    with suppress(OSError):  # the old one has gone, or the file system has no modes
        before = old.stat()
        mode = stat.S_IMODE(before.st_mode) | (stat.S_IRWXU if new.is_dir() else 0)
        if not _change_owners(new, user=-1, group=before.st_gid):
            mode &= ~stat.S_IRWXG  # or another group would gain these rights
        _change_owners(new, user=before.st_uid, group=-1)
        shutil.copystat(old, new)  # for the access list. The times are put back below
        new.chmod(mode)
        os.utime(new)


def copy_permissions_of_files(old: Path, new: Path) -> None:
    """Give each file in the new folder the permissions of the most private file in the old one.

    Names are no guide, since the same rows may now lie in another file.
    """
    with suppress(FileNotFoundError):
        if files := [file for file in old.iterdir() if file.is_file()]:
            most_private = min(files, key=_rights_of_others)
            for file in new.iterdir():
                copy_permissions(most_private, file)


def _rights_of_others(file: Path) -> tuple[int, int]:
    mode = file.stat().st_mode
    return mode & stat.S_IRWXO, mode & stat.S_IRWXG


def _change_owners(path: Path, user: int, group: int) -> bool:
    """Whether that was allowed. Only root may give a file away, and only a member to a group."""
    if not hasattr(os, "chown"):  # Windows has no such owners
        return True
    with suppress(OSError):
        os.chown(path, user, group)
        return True
    return False
