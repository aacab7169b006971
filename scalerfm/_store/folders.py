"""A document on disk: a folder with a manifest in JSON, and a file for each array.

In the manifest, an array is its file's name and checksum, and the content has a checksum too.
`versions` says how the folder stays whole while it is saved over.
"""

import itertools
import json
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from scalerfm._runtime import LIBRARY_BYTES, remove
from scalerfm._store.arrays import MAPPED_BYTES, as_record_file, load_array, save_array
from scalerfm._store.documents import Node, decode, encode, rewrite
from scalerfm._store.migrations import FORMAT, check_format, migrate
from scalerfm._store.versions import (
    MANIFEST,
    can_take_document,
    keep_version,
    new_version,
    read_manifest,
)

Budget: TypeAlias = Callable[[dict[str, Any]], float]  # bytes, given the undecoded content

_INDEX_SHARE = 1 / 4  # of the budget, beyond which an index stays on disk: arbitrary
_SIGNS_OF_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, EOFError, FileNotFoundError)


def write_document(folder: Path, content: dict[str, Any]) -> None:
    """A new folder appears whole or not at all. One that exists is written in place."""
    if folder.exists() or not _create(folder, content):
        _write_into(folder, content)


def read_document(folder: Path, budget: Budget) -> dict[str, Any]:
    """An index that would crowd the budget stays on disk."""
    with _naming_damage(folder):
        manifest = read_manifest(folder)
    while True:
        try:
            return _read_version(folder, manifest, budget)
        except (ValueError, OSError):
            with _naming_damage(folder):
                latest = read_manifest(folder)
            if latest == manifest:
                raise
            manifest = latest  # a save has removed the arrays that were being read


def _create(folder: Path, content: dict[str, Any]) -> bool:
    """False if another save created the folder first."""
    stage = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        stage.mkdir()
        _write_into(stage, content)
        stage.rename(folder)  # which never replaces a folder that holds anything
    except OSError:
        if can_take_document(folder):
            return False
        raise
    finally:
        remove(stage)
    return True


def _write_into(folder: Path, content: dict[str, Any]) -> None:
    with new_version(folder) as version:
        files = (version / f"{number}.npy" for number in itertools.count())
        encoded = rewrite(encode(content), partial(_to_file, files))["dict"]
        manifest = {
            "scalerfm_format": FORMAT,
            "arrays": version.name,
            "crc32": _checksum(encoded),
            "content": encoded,
        }
        (version / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")


def _read_version(folder: Path, manifest_json: bytes, budget: Budget) -> dict[str, Any]:
    with _naming_damage(folder):
        manifest = json.loads(manifest_json)
        saved_format = int(manifest["scalerfm_format"])
    check_format(saved_format, folder)

    with _naming_damage(folder):
        content = manifest["content"]
        if _checksum(content) != manifest["crc32"]:
            raise ValueError(f"{MANIFEST} has been altered")
        version = folder.resolve() / Path(manifest["arrays"]).name
        spare_bytes = budget(content) - LIBRARY_BYTES
        most_index_bytes = max(_INDEX_SHARE * spare_bytes, MAPPED_BYTES)

        document = rewrite({"dict": content}, partial(_from_file, version))
        document = migrate(document, saved_format)
        document = rewrite(document, partial(_leave_index_on_disk, version, most_index_bytes))
        return dict(decode(document))


@contextmanager
def _naming_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except _SIGNS_OF_DAMAGE as error:
        message = f"{folder} is damaged ({error!r}). Copy or save the model again."
        raise ValueError(message) from error


def _to_file(files: Iterator[Path], node: dict[str, Any]) -> Node:
    if "record" in node:
        return node
    ((kind, array),) = node.items()
    file = next(files)
    return {kind: file.name, "crc32": save_array(array, file)}


def _from_file(version: Path, node: dict[str, Any]) -> Node:
    if "record" in node:
        return node
    kind = "tensor" if "tensor" in node else "array"
    file = version / Path(node[kind]).name  # a manifest cannot point outside its folder
    return {kind: load_array(file, node["crc32"])}


def _leave_index_on_disk(version: Path, most_bytes: float, node: dict[str, Any]) -> Node:
    if node.get("record") == "neighbour index":
        records = node["fields"]["records"]
        if records["array"].nbytes > most_bytes:
            records["array"] = as_record_file(records["array"])
            keep_version(version, user=records["array"])
    return node


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())
