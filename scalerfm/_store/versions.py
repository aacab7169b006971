"""How a folder holds one whole document at every moment, whoever is saving to it or reading it.

    model.json             the manifest, which names the current version
    arrays-<12 digits>/    a version: the arrays of one save, never changed once it is current

A save claims a new version, fills it, and makes it current by one rename of the manifest. So a
version becomes current at most once, and only while it is claimed. One that is neither claimed nor
current is of no more use, and whoever finds it removes it. Of saves that overlap, none waits, and
the last to finish wins, unless it names a parent that is no longer current: see `lineage`.
A reader needs no right to write: if its version goes, it starts again.
"""

import json
import re
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import Timeout

from scalerfm._io import Url, copy_permissions, copy_permissions_of_files, flush, head, remove
from scalerfm._store.claims import claim, is_claimed, right_to_replace
from scalerfm._store.lineage import OvertakenError

MANIFEST = "model.json"

_VERSION = re.compile(r"arrays-[0-9a-f]{12}")
_VERSION_OR_CLAIM = re.compile(rf"{_VERSION.pattern}|\.{_VERSION.pattern}\.\w+\.lock")
_HEADER_BYTES = 256  # twice what a manifest takes to reach the first key of its content
_PAUSES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0)  # seconds between tries at a busy manifest: arbitrary

T = TypeVar("T")


def read_manifest(folder: Path | Url) -> bytes:
    return _patiently((folder / MANIFEST).read_bytes)


def manifest_header(folder: Path | Url) -> bytes:
    """How the manifest begins, or nothing if there is none."""
    manifest = folder / MANIFEST
    return _patiently(lambda: head(manifest, _HEADER_BYTES)) if manifest.is_file() else b""


def holds_document(folder: Path | Url) -> bool:
    return b'"scalerfm_format"' in manifest_header(folder)


def named_versions(folder: Path | Url) -> list[str]:
    """Those that the manifest names, with the current one first."""
    try:
        manifest = json.loads(read_manifest(folder))
        return list(filter(is_version_name, [manifest["arrays"], *manifest.get("kept", [])]))
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # there is none, or it is damaged
        return []


def check_parent_is_current(folder: Path | Url, parent: str | None) -> None:
    """Refuse a save that would undo another. A folder with no document has nothing to lose."""
    if parent is not None and named_versions(folder)[:1] not in ([], [parent]):
        raise OvertakenError.at(folder)


def can_take_document(folder: Path | Url) -> bool:
    """Whether it holds a document already, or nothing but what unfinished saves have put there."""
    if not folder.is_dir():
        return False
    vacant = all(_VERSION_OR_CLAIM.fullmatch(entry.name) for entry in folder.iterdir())
    return vacant or holds_document(folder)


def is_version_name(name: str) -> bool:
    return bool(_VERSION.fullmatch(name))


def is_version(path: Path | Url) -> bool:
    """Whether a later save would take this path for an old version, and remove it."""
    return is_version_name(path.name) and any(map(holds_document, path.parents[:1]))


@contextmanager
def new_version(folder: Path, parent: str | None) -> Iterator[Path]:
    """Yield a subfolder for arrays and their manifest. It becomes current if the block succeeds.

    It takes the permissions of the version that it replaces, which must be ``parent`` if that is given.
    """
    version = folder / f"arrays-{uuid.uuid4().hex[:12]}"
    try:
        with claim(version):
            version.mkdir()
            for name in named_versions(folder)[:1]:
                copy_permissions(folder / name, version)
            yield version
            flush(version)
            for name in named_versions(folder)[:1]:
                copy_permissions_of_files(folder / name, version)
            copy_permissions(folder / MANIFEST, version / MANIFEST)
            with _succeeding(folder, parent):
                _patiently(lambda: (version / MANIFEST).replace(folder / MANIFEST))
    except BaseException:
        _remove_if_unused(version)  # an interruption may come after the rename, too
        raise
    for entry in folder.iterdir():
        if _VERSION.fullmatch(entry.name):
            _remove_if_unused(entry)


def keep_version(version: Path, user: object) -> None:
    """Keep a version's files for as long as ``user`` lives, even if the folder is saved over.

    An open file outlives its removal, but Dask's workers open an index by its path.
    """
    claims = ExitStack()
    with suppress(OSError):  # the folder is read-only
        claims.enter_context(claim(version))
        weakref.finalize(user, _let_go, version, claims)


@contextmanager
def _succeeding(folder: Path, parent: str | None) -> Iterator[None]:
    """Of the saves that name one parent, only one runs this block while the parent is current."""
    if parent is None:
        yield
        return
    try:
        with right_to_replace(folder / parent):
            check_parent_is_current(folder, parent)
            yield
    except Timeout:
        raise OvertakenError.at(folder) from None
    finally:
        _remove_if_unused(folder / parent)  # with the lock's file


def _let_go(version: Path, claims: ExitStack) -> None:
    claims.close()
    if holds_document(version.parent):
        _remove_if_unused(version)


def _remove_if_unused(version: Path) -> None:
    # The manifest is asked twice, since a save may finish while its claim is being looked for.
    if not (_is_current(version) or is_claimed(version) or _is_current(version)):
        remove(version)  # Windows keeps files that are mapped, and a later save tries again


def _is_current(version: Path) -> bool:
    folder = version.parent
    return holds_document(folder) and version.name.encode() in read_manifest(folder)


def _patiently(action: Callable[[], T]) -> T:
    """Windows refuses to replace a file while it is being read, and to read it meanwhile."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return action()
        time.sleep(pause)
    return action()
