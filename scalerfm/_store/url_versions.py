"""How a folder in an object store holds one whole document at every moment.

The layout is that of `versions`. A store can neither rename nor lock, but it replaces an object in
one step, so the manifest is written last. A save cannot tell another's unfinished version from an
abandoned one, so it removes only versions that an earlier manifest has named.

The version that is replaced is kept until the next save, for models that read their index from it.
"""

import json
import posixpath
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from scalerfm._io import Url
from scalerfm._store.lineage import OvertakenError
from scalerfm._store.versions import MANIFEST, check_parent_is_current, named_versions

_REQUESTS_AT_ONCE = 8  # arbitrary
_SUCCESSOR = "successor"  # in a version, the name of the one that is about to replace it

T = TypeVar("T")


def write_version(
    folder: Url, fill: Callable[[Url], dict[str, Any]], in_use: Collection[str], parent: str | None
) -> str:
    """Write a new version, make it current, and return its name.

    Args:
        folder: Where.
        fill: Writes the version's arrays, and gives its manifest.
        in_use: The names of versions from which the model that is being saved still reads.
        parent: The only version that may be replaced, or None for any.
    """
    version = folder / f"arrays-{uuid.uuid4().hex[:12]}"
    with ExitStack() as succession:
        try:
            manifest = fill(version)
            if parent is not None:
                succession.enter_context(_succeeding(folder, parent, version.name))
            earlier = named_versions(folder)
        except BaseException:
            with suppress(OSError):
                version.remove()
            raise
        kept = [name for name in earlier if name == earlier[0] or name in in_use]
        # If this fails, it may yet have been written, and so the version stays.
        (folder / MANIFEST).write_bytes(json.dumps(manifest | {"kept": kept}).encode())
    with suppress(OSError):  # the model is saved, whatever is left beside it
        for name in set(earlier).difference(kept):
            (folder / name).remove()
    return version.name


def for_each(request: Callable[[T], object], items: Iterable[T]) -> None:
    """Several at a time, since a model has a hundred small arrays or more."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(request, items))


@contextmanager
def _succeeding(folder: Url, parent: str, name: str) -> Iterator[None]:
    """Of the saves that name one parent, only one runs this block while the parent is current.

    That is the one that creates a mark, which S3 and its like grant to a single writer.
    """
    mark = folder / parent / _SUCCESSOR

    def create(system: Any, path: str) -> None:
        if not system.async_impl:  # it has real folders, and the parent's may have been removed
            system.makedirs(posixpath.dirname(path), exist_ok=True)
        try:
            system.pipe_file(path, name.encode(), mode="create")
        except OSError:  # stores differ in how they say that it exists
            if not system.exists(path):
                raise

    mark.ask(create)
    if mark.read_bytes() != name.encode():
        raise OvertakenError(
            f"Another save is replacing {folder}, and this one would undo it. Load the model again "
            f"and repeat the change. If that save was killed, remove {mark} first."
        )
    try:
        check_parent_is_current(folder, parent)
        yield
    finally:
        with suppress(OSError):
            mark.remove()
