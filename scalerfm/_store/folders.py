"""A document on disk: a folder with `model.json` and NumPy arrays, each with a checksum. Nothing is pickled.

Each save puts its arrays in a new subfolder and then replaces `model.json` in one rename, so that at every
moment the folder holds one whole document.
"""

import itertools
import json
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scalerfm._runtime import LIBRARY_BYTES, flush, remove, staged
from scalerfm._store.documents import Node, decode, encode, rewrite
from scalerfm._store.migrations import FORMAT, check_format, migrate
from scalerfm_solvers._neighbours import RecordFile
from scalerfm_solvers._shards import BLOCK_ROWS

MANIFEST = "model.json"
# Smaller arrays are read. Each mapping holds a file descriptor, and a calibration by group has thousands of arrays.
_MAPPED_BYTES = 1 << 18
_INDEX_SHARE = 1 / 4  # of the budget, beyond which an index stays on disk: arbitrary


def holds_document(folder: Path) -> bool:
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as manifest:
        return b'"scalerfm_format"' in manifest.read(64)


def write_document(folder: Path, content: dict[str, Any]) -> None:
    if holds_document(folder):
        _write_into(folder, content)
    else:
        with staged(folder) as stage:
            stage.mkdir()
            _write_into(stage, content)


def read_document(folder: Path, budget: Callable[[dict[str, Any]], float]) -> dict[str, Any]:
    """An index that would crowd the ``budget``, which is a function of the undecoded content, stays on disk."""
    with _naming_damage(folder):
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        version = int(manifest["scalerfm_format"])
    check_format(version, folder)

    with _naming_damage(folder):
        content = manifest["content"]
        if _content_checksum(content) != manifest["crc32"]:
            raise ValueError(f"{MANIFEST} has been altered")
        arrays = folder / Path(manifest["arrays"]).name
        most_index_bytes = max(_INDEX_SHARE * (budget(content) - LIBRARY_BYTES), _MAPPED_BYTES)
        document = rewrite({"dict": content}, partial(_load_array, arrays))
        document = migrate(document, version)
        document = rewrite(document, partial(_leave_index_on_disk, most_index_bytes))
        return dict(decode(document))


@contextmanager
def _naming_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, FileNotFoundError) as error:
        raise ValueError(f"{folder} is damaged ({error!r}). Copy or save the model again.") from error


def _write_into(folder: Path, content: dict[str, Any]) -> None:
    stale = list(folder.glob("arrays-" + "[0-9a-f]" * 12))
    arrays = folder / f"arrays-{uuid.uuid4().hex[:12]}"
    paths = (arrays / f"{number}.npy" for number in itertools.count())
    try:
        arrays.mkdir()
        encoded = rewrite(encode(content), partial(_save_array, paths))["dict"]
        flush(arrays)
        header = {"scalerfm_format": FORMAT, "arrays": arrays.name, "crc32": _content_checksum(encoded)}
        with staged(folder / MANIFEST) as stage:
            stage.write_text(json.dumps(header | {"content": encoded}), encoding="utf-8")
    finally:
        # The manifest says which set is in use, wherever an interruption came.
        arrived = holds_document(folder) and arrays.name in (folder / MANIFEST).read_text(encoding="utf-8")
        for unused in stale if arrived else [arrays]:
            remove(unused)


def _save_array(paths: Iterator[Path], node: dict[str, Any]) -> Node:
    """Replace an array by the name of its file. Its order in memory is kept, which decides how a product rounds."""
    if "record" in node:
        return node
    ((kind, array),) = node.items()
    path = next(paths)
    if isinstance(array, RecordFile):
        _copy_records(array, path)
    else:
        np.save(path, array, allow_pickle=False)
    return {kind: path.name, "crc32": _file_checksum(path)}


def _copy_records(records: RecordFile, path: Path) -> None:
    with path.open("wb") as file:
        header = {"descr": "<i8", "fortran_order": False, "shape": records.shape}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(records), BLOCK_ROWS):
            file.write(records[start : start + BLOCK_ROWS].data)


def _load_array(arrays: Path, node: dict[str, Any]) -> Node:
    if "record" in node:
        return node
    kind = "tensor" if "tensor" in node else "array"
    file = arrays / Path(node[kind]).name
    if _file_checksum(file) != node["crc32"]:
        raise ValueError(f"{file.name} has been cut short or altered")
    mapped = file.stat().st_size > _MAPPED_BYTES
    return {kind: np.asarray(np.load(file, mmap_mode="c" if mapped else None, allow_pickle=False))}


def _leave_index_on_disk(most_bytes: float, node: dict[str, Any]) -> Node:
    if node.get("record") == "neighbour index":
        stored = node["fields"]["records"]
        if stored["array"].nbytes > most_bytes:
            mapping = stored["array"].base
            stored["array"] = RecordFile(Path(mapping.filename), mapping.offset, mapping.shape)
    return node


def _content_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
