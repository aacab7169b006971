"""A document on disk: a folder with a manifest in JSON, and a file for each array.

In the manifest, an array is its file's name and checksum, and the content has a checksum too.
`versions` and `url_versions` say how the folder stays whole while it is saved over.
"""

import itertools
import json
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from scalerfm._io import AtUrl, Url, naming_lack_of_room, remove
from scalerfm._runtime import LIBRARY_BYTES, Workspace
from scalerfm._store.arrays import MAPPED_BYTES, as_record_file, load_array, save_array
from scalerfm._store.documents import Node, decode, encode, rewrite
from scalerfm._store.index_files import open_shards, read_shards, save_shards
from scalerfm._store.migrations import FORMAT, check_format, migrate
from scalerfm._store.url_versions import for_each, write_version
from scalerfm._store.versions import (
    MANIFEST,
    can_take_document,
    check_parent_is_current,
    keep_version,
    new_version,
    read_manifest,
)
from scalerfm_solvers._neighbours import SMALL_BYTES, ShardedRecords, StoredRecords
from scalerfm_solvers._shards import Folder, naming_disk_errors

Budget: TypeAlias = Callable[[dict[str, Any]], float]  # bytes, given the undecoded content

_INDEX = "neighbour index"  # its tag
_INDEX_SHARE = 1 / 4  # of the budget, beyond which an index stays on disk: arbitrary
_SIGNS_OF_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, EOFError, FileNotFoundError)


def write_document(
    folder: Path | Url, content: dict[str, Any], workspace: Workspace, parent: str | None = None
) -> str:
    """Save the content, and return the name of its version. With a ``parent``, replace no other version.

    A new folder appears whole or not at all. One that exists is written in place.
    """
    check_parent_is_current(folder, parent)  # a refusal need not wait for the arrays
    document = encode(content)
    with naming_lack_of_room(folder):
        if isinstance(folder, Url):
            fill = partial(_fill, document, workspace)
            return write_version(folder, fill, _versions_in_use(document), parent)
        created = None if folder.exists() else _create(folder, document, workspace)
        return created or _write_into(folder, document, workspace, parent)


def read_document(folder: Path | Url, budget: Budget) -> dict[str, Any]:
    """The content, with the name of the version that was read under "version".

    An index that would crowd the budget stays on disk, or in its store.
    """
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


def _create(folder: Path, document: Node, workspace: Workspace) -> str | None:
    """The version's name, or None if another save created the folder first."""
    stage = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        stage.mkdir()
        name = _write_into(stage, document, workspace, parent=None)
        stage.rename(folder)  # which never replaces a folder that holds anything
    except OSError:
        if can_take_document(folder):
            return None
        raise
    finally:
        remove(stage)
    return name


def _write_into(folder: Path, document: Node, workspace: Workspace, parent: str | None) -> str:
    with new_version(folder, parent) as version:
        manifest = _fill(document, workspace, version)
        (version / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
    return version.name


def _fill(document: Node, workspace: Workspace, version: Path | Url) -> dict[str, Any]:
    """Write the arrays, and give their manifest. To a store they go by way of local files."""
    stems = (f"index-{number}" for number in itertools.count())
    document = rewrite(document, partial(_to_shards, version, stems, workspace))
    staging = None if isinstance(version, Path) else Folder(workspace.own_folder)
    local = staging.path if staging else version
    assert isinstance(local, Path)
    files = (local / f"{number}.npy" for number in itertools.count())
    with naming_disk_errors(local) if staging else nullcontext():
        encoded = rewrite(document, partial(_to_file, files))["dict"]
    if isinstance(version, Url):
        for_each(lambda file: (version / file.name).upload(file), local.iterdir())
    return {
        "scalerfm_format": FORMAT,
        "arrays": version.name,
        "crc32": _checksum(encoded),
        "content": encoded,
    }


def _read_version(folder: Path | Url, manifest_json: bytes, budget: Budget) -> dict[str, Any]:
    with _naming_damage(folder):
        manifest = json.loads(manifest_json)
        saved_format = int(manifest["scalerfm_format"])
    check_format(saved_format, folder)

    with _naming_damage(folder):
        content = manifest["content"]
        if _checksum(content) != manifest["crc32"]:
            raise ValueError(f"{MANIFEST} has been altered")
        root = folder if isinstance(folder, Url) else folder.resolve()
        version = root / Path(manifest["arrays"]).name
        spare_bytes = budget(content) - LIBRARY_BYTES
        most_index_bytes = max(_INDEX_SHARE * spare_bytes, MAPPED_BYTES)

        copies = _downloaded(version, content) if isinstance(version, Url) else None
        document = rewrite({"dict": content}, partial(_from_file, version, copies))
        document = migrate(document, saved_format)
        document = rewrite(document, partial(_place_index, version, copies, most_index_bytes))
        return dict(decode(document), version=version.name)


@contextmanager
def _naming_damage(folder: Path | Url) -> Iterator[None]:
    try:
        yield
    except _SIGNS_OF_DAMAGE as error:
        message = f"{folder} is damaged ({error!r}). Copy or save the model again."
        raise ValueError(message) from error


def _to_shards(
    version: Path | Url, stems: Iterator[str], workspace: Workspace, node: dict[str, Any]
) -> Node:
    """An index that is in shards stays so, and a large one that goes to a store becomes so."""
    if node.get("record") == _INDEX:
        records = node["fields"]["records"]["array"]
        large = isinstance(records, StoredRecords) or records.nbytes > SMALL_BYTES
        if isinstance(records, ShardedRecords) or (large and isinstance(version, Url)):
            node["fields"]["records"] = save_shards(records, version, next(stems), workspace)
    return node


def _to_file(files: Iterator[Path], node: dict[str, Any]) -> Node:
    if "record" in node or _is_sharded(node):
        return node
    ((kind, array),) = node.items()
    file = next(files)
    return {kind: file.name, "crc32": save_array(array, file)}


def _from_file(version: Path | Url, copies: Folder | None, node: dict[str, Any]) -> Node:
    if "record" in node:
        return node
    if _is_sharded(node):
        return {"array": open_shards(version, node)}
    local = copies.path if copies else version
    assert isinstance(local, Path)
    kind = "tensor" if "tensor" in node else "array"
    return {kind: load_array(local / _file_name(node), node["crc32"])}


def _downloaded(version: Url, content: dict[str, Any]) -> Folder:
    """With a copy of every array but the shards of an index."""
    copies = Folder(None)
    names = [_file_name(node) for node in _arrays({"dict": content}) if not _is_sharded(node)]
    for_each(lambda name: (version / name).download(copies.path / name), names)
    return copies


def _place_index(
    version: Path | Url, copies: Folder | None, most_bytes: float, node: dict[str, Any]
) -> Node:
    if node.get("record") != _INDEX:
        return node
    records = node["fields"]["records"]
    sharded = isinstance(records["array"], ShardedRecords)
    if records["array"].nbytes <= most_bytes:
        if sharded:
            records["array"] = read_shards(records["array"])
        return node
    if not sharded:
        records["array"] = as_record_file(records["array"], owner=copies)
    if isinstance(version, Path):
        keep_version(version, user=records["array"])
    return node


def _versions_in_use(document: Node) -> set[str]:
    arrays = (node.get("array") for node in _arrays(document))
    blobs = [blob for each in arrays if isinstance(each, ShardedRecords) for blob in each.blobs]
    return {blob.url.parents[0].name for blob in blobs if isinstance(blob, AtUrl)}


def _arrays(document: Node) -> list[dict[str, Any]]:
    nodes: list[dict[str, Any]] = []
    rewrite(document, nodes.append)
    return [node for node in nodes if "record" not in node]


def _is_sharded(node: dict[str, Any]) -> bool:
    return isinstance(node.get("array"), list)


def _file_name(node: dict[str, Any]) -> str:
    """A manifest cannot point outside its folder."""
    return Path(node["tensor"] if "tensor" in node else node["array"]).name


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())
