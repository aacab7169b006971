"""Paths that are URLs: their file systems, keeping their secrets, and outlasting passing errors."""

import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import fsspec

StorageOptions: TypeAlias = Mapping[str, Any] | None

_PAUSES = (0.2, 1.0, 5.0)  # seconds before each further try: arbitrary
_LASTING = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    ImportError,
    MemoryError,
    NotImplementedError,
    TypeError,
    ValueError,
)
_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^/\s]*@")
_QUERY = re.compile(r"\?[\w.%-]+=[^\s'\"]*")  # which holds a presigned URL's signature

T = TypeVar("T")


class UnreachableError(ConnectionError):
    """Of a request that has had its tries, within another that must not multiply them."""


def is_url(location: object) -> bool:
    """Of anything but this machine's own files."""
    return isinstance(location, str) and "://" in location and not location.startswith("file://")


def without_secrets(text: object) -> str:
    """For a message: any URL in the text loses its password and its query."""
    shown = os.fspath(text) if isinstance(text, os.PathLike) else str(text)
    return _QUERY.sub("?...", _PASSWORD.sub(r"\1...@", shown)) if "://" in shown else shown


def options_for(url: str, options: StorageOptions) -> dict[str, Any]:
    """The options are for every URL, unless they are keyed by protocol: ``{"s3": {...}}``."""
    if not isinstance(options, Mapping | None):  # whose value must not be quoted
        raise TypeError(f"storage_options must be None or a dict. Got a {type(options).__name__}.")
    options = options or {}
    keyed = all(
        name in fsspec.available_protocols() and isinstance(value, Mapping)
        for name, value in options.items()
    )
    if not keyed or "::" in url:  # fsspec shares them out along a chain of protocols
        return dict(options)
    return dict(options.get(url.partition("://")[0], {}))


def open_url(url: str, options: StorageOptions) -> tuple[Any, str]:
    """An fsspec file system that remembers no earlier listing, and the path in it."""
    system, path = fsspec.core.url_to_fs(url, **options_for(url, options))
    system.invalidate_cache()
    return system, path


def retrying(location: str, request: Callable[[], T]) -> T:
    """Try a request four times if need be. The errors name the location, and no secret.

    Each file system has its own classes for a 503 or a reset connection, so whatever is not known
    to last is taken to pass. Their errors may quote the URL, so none is chained.
    """
    pauses = iter(_PAUSES)
    while True:
        try:
            return request()
        except UnreachableError:
            raise
        except Exception as error:
            cause = without_secrets(f"{type(error).__name__}: {error}")
            kind = _lasting_kind(error)
        if kind is not None:
            raise kind(f"{without_secrets(location)} cannot be used: {cause}")
        if (pause := next(pauses, None)) is None:
            raise UnreachableError(
                f"{without_secrets(location)} could not be reached in {len(_PAUSES) + 1} tries. "
                f"Check the network and `storage_options`. The last error was {cause}"
            )
        time.sleep(pause)


def is_passing(error: BaseException) -> bool:
    return _lasting_kind(error) is None


def _lasting_kind(error: BaseException) -> type[Exception] | None:
    """fsspec reports any failure of an HTTP server as a missing file, with the truth as its cause."""
    cause = error.__cause__
    status = getattr(cause, "status", None)
    overloaded = isinstance(status, int) and (status == 429 or status >= 500)
    if overloaded or isinstance(cause, ConnectionError | TimeoutError):
        return None
    return next((kind for kind in _LASTING if isinstance(error, kind)), None)
