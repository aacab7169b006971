"""What a file's name says of its format, for reading and for writing."""

import posixpath
import re
from enum import Enum
from typing import NamedTuple, Self

from scalerfm._io import is_web


class Format(Enum):
    PARQUET = "Parquet"
    CSV = "CSV"
    JSON_LINES = "JSON Lines"
    FEATHER = "Feather"
    ORC = "ORC"


SUFFIXES = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), Format.PARQUET),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), Format.CSV),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), Format.JSON_LINES),  # Spark writes the last
    **dict.fromkeys((".feather", ".arrow", ".ipc"), Format.FEATHER),
    ".orc": Format.ORC,
}
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}  # as Arrow names them
TEXT_FORMATS = (Format.CSV, Format.JSON_LINES)  # the others compress within the file


class Suffix(NamedTuple):
    """How a file's name ends, in any case: ``.csv`` and gzip for ``trips.CSV.gz``."""

    text: str
    compression: str | None

    @classmethod
    def of(cls, path: str) -> Self:
        stem, last = posixpath.splitext(without_query(path).lower())
        inner = posixpath.splitext(stem)[1]
        if last in CODECS and SUFFIXES.get(inner) in TEXT_FORMATS:
            return cls(inner, CODECS[last])
        return cls(last, None)

    @property
    def format(self) -> Format | None:
        return SUFFIXES.get(self.text)


def without_query(path: str) -> str:
    """Only on the web is what follows a ? or a # no part of the file's name."""
    return re.split("[?#]", path)[0] if is_web(path) else path
