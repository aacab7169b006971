"""How a folder in an object store holds one whole document at every moment.

The layout is that of `versions`. A store can neither rename nor lock, but it replaces an object in
one step, so the manifest is written last. A save cannot tell another's unfinished version from an
abandoned one, so it removes only versions that an earlier manifest has named.

The version that is replaced is kept until the next save, for models that read their index from it.
"""

import json
import uuid
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from scalerfm._runtime import Url
from scalerfm._store.versions import MANIFEST, is_version_name

_REQUESTS_AT_ONCE = 8  # arbitrary

T = TypeVar("T")


def write_version(
    folder: Url, fill: Callable[[Url], dict[str, Any]], in_use: Collection[str]
) -> None:
    """``fill`` writes a new version's arrays, and gives its manifest.

    ``in_use`` are the names of versions from which the model that is being saved still reads.
    """
    version = folder / f"arrays-{uuid.uuid4().hex[:12]}"
    try:
        manifest = fill(version)
        earlier = _named_versions(folder)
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


def for_each(request: Callable[[T], object], items: Iterable[T]) -> None:
    """Several at a time, since a model has a hundred small arrays or more."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(request, items))


def _named_versions(folder: Url) -> list[str]:
    """The current one first."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return list(filter(is_version_name, [manifest["arrays"], *manifest.get("kept", [])]))
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # there is none, or it is damaged
        return []
