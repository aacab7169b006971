"""From the bytes of a text file to characters."""

import codecs
import io
import re

import pyarrow as pa

from scalerfm_solvers._machine import warn

_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_BLOCK_BYTES = 1 << 16  # arbitrary
_CONTEXT_BYTES = 64  # enough for a few characters; arbitrary

# In a cell, a byte that cannot be decoded becomes its line's number between two noncharacters.
_FENCE = "\uffff"
UNDECODABLE = rf"{_FENCE}(?P<line>\d+){_FENCE}"
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def choose_encoding(path: str, stream: pa.NativeFile, given: str | None) -> str:
    """The one that was given, or else chardet's choice among Unicode's and Windows-1252."""
    import chardet

    if given is not None:
        try:
            b"a".decode(given, "ignore")
        except (LookupError, TypeError) as error:
            raise ValueError(
                f"encoding={given!r} is not valid. Name one such as 'utf-8' or 'cp1252'."
            ) from error
        return given
    sample = _telling_bytes(stream)
    detected = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    encoding = codecs.lookup(detected["encoding"] or "utf-8").name
    if encoding == "cp1252":
        warn(
            f"{path} is not UTF-8, so it was read as Windows-1252. To choose, set `encoding` (--encoding)."
        )
    return encoding


def not_text(path: str, encoding: str) -> ValueError:
    return ValueError(
        f"{path} is not text in {encoding}. Save it as CSV in UTF-8, or name its `encoding`."
    )


def _telling_bytes(stream: pa.NativeFile) -> bytes:
    """Up to just past the first byte that is not ASCII, since all before it reads alike."""
    first = block = stream.read(_BLOCK_BYTES)
    while block and block.isascii():
        block = stream.read(_BLOCK_BYTES)
    if (telling := re.search(rb"[\x80-\xff]", block)) is None:
        return bytes(first)
    return bytes(block + stream.read(_CONTEXT_BYTES))[: telling.start() + _CONTEXT_BYTES]


class Utf8Stream(io.RawIOBase):
    """A text file as the UTF-8 that Arrow reads, with ``header`` in place of its first lines.

    A byte that cannot be decoded is marked as `UNDECODABLE`, so that it harms only its own column.
    """

    def __init__(
        self,
        stream: pa.NativeFile,
        encoding: str,
        skipped_lines: int,
        header: str,
    ) -> None:
        self._text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
        self._pending = header
        self._line = skipped_lines + 1
        for _ in range(skipped_lines):
            self._text.readline()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        text = self._text.read(size // 8)  # a character takes up to 4 bytes, and a mark more
        header = self._pending
        self._pending = ""
        line_end = "\n" if "\n" in text else "\r"
        marked = text
        if not text.isascii() and _ESCAPED_BYTE.search(text):
            lines = enumerate(text.split(line_end), self._line)
            marked = line_end.join(_marked(line, number) for number, line in lines)
        self._line += text.count(line_end)
        return (header + marked).encode()


def _marked(line: str, number: int) -> str:
    return _ESCAPED_BYTE.sub(f"{_FENCE}{number}{_FENCE}", line)
