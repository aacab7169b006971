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
_PASSING_STATUSES = (408, 425, 429)  # beside those from 500 on
_STATUSES: dict[int, type[Exception]] = {
    **dict.fromkeys((401, 403, 407), PermissionError),
    **dict.fromkeys((404, 410), FileNotFoundError),
}
# `Path` leaves one slash of a URL's two. In Azure's URLs, a container's name precedes the @.
_USER = re.compile(
    r"""
    \b(?!(?:abfss?|wasbs?)://[\w-]+@) ([a-z][a-z\d+]+://?)
    (?: [^/\s:]*:(?!\d+/|:)[^\s@]*@ (?:[^/\s]*@)?  # a password, which may hold a slash
      | [^/\s]*@                                 # a token
    )
    """,
    re.IGNORECASE | re.VERBOSE,
)
# A presigned URL's signature is in its query. Off the web, a ? without a name is a wildcard.
_WEB_QUERY = re.compile(r"""(\bhttps?:/[^\s?#]*)[?#]\S*[^\s'".,:)]""", re.IGNORECASE)
_QUERY = re.compile(r"""[?&][\w.%-]+=\S*[^\s'".,:)]""")

T = TypeVar("T")


class UnreachableError(ConnectionError):
    """Of a request that has had its tries, within another that must not multiply them."""


def is_url(location: object) -> bool:
    """Of anything but this machine's own files."""
    return isinstance(location, str) and "://" in location and not location.startswith("file://")


def is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def without_secrets(text: object) -> str:
    """For a message: any URL in the text loses its user, its password and its query."""
    shown = os.fspath(text) if isinstance(text, os.PathLike) else str(text)
    if ":/" not in shown:
        return shown
    shown = _USER.sub(r"\1...@", shown)
    return _QUERY.sub("?...", _WEB_QUERY.sub(r"\1?...", shown))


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
    own = options_for(url, options)
    if is_web(url) and "?" in url and url.isascii() and " " not in url:
        own.setdefault("encoded", True)  # or aiohttp respells what may have been signed
    system, path = fsspec.core.url_to_fs(url, **own)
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
            truth = _unwrapped(error)
            cause = without_secrets(f"{type(truth).__name__}: {truth}")
            kind = _lasting_kind(error)
        if kind is not None:
            raise kind(f"{without_secrets(location)} cannot be used: {cause}")
        if (pause := next(pauses, None)) is None:
            raise UnreachableError(
                f"{without_secrets(location)} could not be reached in {len(_PAUSES) + 1} tries. "
                f"Check the network and `storage_options`. The last error was {cause}"
            )
        time.sleep(pause)


def is_missing(error: BaseException) -> bool:
    """Whether the file is really not there, and was not just refused or out of reach."""
    return _lasting_kind(error) in (FileNotFoundError, NotADirectoryError)


def _unwrapped(error: BaseException) -> BaseException:
    """fsspec reports any failure of a web server as a missing file, with the truth as its cause."""
    cause = error.__cause__
    of_the_web = type(cause).__module__.startswith("aiohttp")
    if cause is not None and (of_the_web or isinstance(cause, ConnectionError | TimeoutError)):
        return cause
    return error


def _lasting_kind(error: BaseException) -> type[Exception] | None:
    error = _unwrapped(error)
    status = getattr(error, "status", None)
    if isinstance(status, int) and 400 <= status < 500 and status not in _PASSING_STATUSES:
        return _STATUSES.get(status, ValueError)
    return next((kind for kind in _LASTING if isinstance(error, kind)), None)
