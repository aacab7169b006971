"""From the bytes of a text file to characters."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from scalerfm._tables.files import Listing, naming_file
from scalerfm._tables.formats import Suffix
from scalerfm_solvers._machine import warn

_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_EXAMINED_BYTES = 1 << 24  # arbitrary


@contextmanager
def open_text(listing: Listing, path: str, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """In the encoding that is given, or else in chardet's choice of Unicode's and Windows-1252."""
    name = listing.shown(path)
    stream = listing.filesystem.open_input_stream(path, Suffix.of(path).compression)
    with io.BufferedReader(stream, _EXAMINED_BYTES + 1) as buffered:
        encoding = _detected(name, buffered) if encoding is None else encoding
        try:
            text = io.TextIOWrapper(buffered, encoding, newline="")
        except (LookupError, TypeError) as error:
            raise ValueError(
                f"encoding={encoding!r} is not valid. Name one such as 'utf-8' or 'cp1252'."
            ) from error
        try:
            yield text
        except UnicodeError as error:
            raise ValueError(
                f"{name} is not text in {text.encoding}. "
                "Save it in UTF-8, or name its `encoding` (--encoding)."
            ) from error


def _detected(name: str, file: io.BufferedReader) -> str:
    import chardet

    with naming_file(name, "text"):
        top = file.peek()
    found = chardet.detect(
        top, max_bytes=_EXAMINED_BYTES, include_encodings=_ENCODINGS, no_match_encoding=None
    )["encoding"]
    if found == "Windows-1252":
        warn(
            f"{name} is not UTF-8, so it was read as {found}. To choose, set `encoding` (--encoding)."
        )
    return "utf-8" if found is None or found == "ascii" else found
