"""Which of the metadata files in an Iceberg table's folder is current.

Only a catalog knows for certain. A folder also keeps every earlier version, the files of failed
commits, and those of a table that was dropped there. Its hint is written late, if at all.
"""

import json
import posixpath
import re
from typing import Any, NamedTuple, Self

from scalerfm._io import without_secrets
from scalerfm._tables.files import Place

METADATA = re.compile(r"\.metadata\.json(\.gz)?$")

_NUMBERED = re.compile(r"v?(\d{1,7})[-.]")  # as in v7.metadata.json and 00007-<uuid>.metadata.json
_HINT = "version-hint.text"


class _Version(NamedTuple):
    table: str | None  # its UUID, which Iceberg's first format need not have
    time: int
    earlier: dict[str, int]  # the names and the times of the last versions that it descends from

    @classmethod
    def of(cls, metadata: dict[str, Any]) -> Self:
        log = metadata.get("metadata-log") or ()
        earlier = {posixpath.basename(each["metadata-file"]): each["timestamp-ms"] for each in log}
        return cls(metadata.get("table-uuid"), metadata.get("last-updated-ms", 0), earlier)


def read_metadata(place: Place, path: str) -> dict[str, Any]:
    compression = "gzip" if path.endswith((".gz.metadata.json", ".gz")) else None
    with place.filesystem.open_input_stream(path, compression) as stream:
        content = stream.read()
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{without_secrets(path)} is not Iceberg's metadata: {error}") from error


def current_metadata(place: Place) -> str:
    """The path of the latest version that no other descends from. The hint only settles a tie."""
    folder = posixpath.join(place.path, "metadata")
    names = place.names(folder)
    hint = _hint(place, folder) if _HINT in names else None
    files = list(filter(METADATA.search, names))
    hinted = [name for name in files if hint in (name, METADATA.sub("", name))]
    numbers = {name: _number(name) for name in files if name in hinted or _NUMBERED.match(name)}

    # A version lists about a hundred before it, which then need not be read.
    versions: dict[str, _Version] = {}
    superseded: dict[str, int] = {}
    for name in sorted(numbers, key=numbers.__getitem__, reverse=True):
        if name not in superseded:
            versions[name] = _Version.of(read_metadata(place, f"{folder}/{name}"))
            superseded |= versions[name].earlier
    if len({each.table for each in versions.values()} - {None}) > 1:
        raise _doubt(place, "holds several Iceberg tables, as when one is dropped and made again")

    # Numbers start again when a table moves to a catalog, so times rule out the older ones first.
    last_superseded = max(superseded.values(), default=0)
    ranks = {
        name: (version.time >= last_superseded, numbers[name], name in hinted)
        for name, version in versions.items()
        if name not in superseded
    }
    best = max(ranks.values(), default=None)
    latest = [name for name, rank in ranks.items() if rank == best]
    if len(latest) != 1 or (hint and hint.isdecimal() and int(hint) > max(numbers.values())):
        raise _doubt(place, "does not show which Iceberg metadata is current")
    return f"{folder}/{latest[0]}"


def _hint(place: Place, folder: str) -> str:
    """A version's number, or its file's name."""
    with place.filesystem.open_input_stream(f"{folder}/{_HINT}") as stream:
        return str(stream.read().decode(errors="replace").strip())


def _number(name: str) -> int:
    found = _NUMBERED.match(name)
    return int(found[1]) if found else -1


def _doubt(place: Place, problem: str) -> ValueError:
    return ValueError(
        f"The folder {without_secrets(place.location)} {problem}. "
        "Give the table from its catalog, or the path of its .metadata.json file."
    )
