"""A large index as several .npy files, which workers can write and read apart.

In a manifest it is an array whose name, checksum, rows and bytes are each a list.
"""

import io
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scalerfm._io import AtUrl, Url
from scalerfm._runtime import Workspace
from scalerfm._store.arrays import check_file
from scalerfm_solvers._machine import Array
from scalerfm_solvers._neighbours import SHARD_BYTES, ShardedRecords, StoredRecords, rows_in
from scalerfm_solvers._shards import IN_MEMORY, Blob, InFile


class _File(NamedTuple):
    array: str  # its name
    crc32: int
    rows: int
    bytes: int


def save_shards(
    records: Array | StoredRecords, version: Path | Url, stem: str, workspace: Workspace
) -> dict[str, Any]:
    """By the workers, if they can both read the records and write there."""
    runner = workspace.writer(version) if isinstance(records, ShardedRecords) else IN_MEMORY
    sharded = ShardedRecords.of(records).nearest_to(runner)
    if not all(map(runner.reaches, sharded.blobs)):
        runner = IN_MEMORY
    words = sharded.shape[1]
    blocks = sharded.blocks(rows_in(SHARD_BYTES, words), runner)
    files = [file for own in blocks.map_parts(partial(_write, version, stem)) for file in own]
    return dict(zip(_File._fields, map(list, zip(*files, strict=True)), strict=True), words=words)


def open_shards(version: Path | Url, node: dict[str, Any]) -> ShardedRecords:
    """A file is checked now, and an object in a store when it is fetched."""
    blobs: list[Blob] = []
    for file in map(_File, *(node[field] for field in _File._fields)):
        place = version / Path(file.array).name  # a manifest cannot point outside its folder
        if isinstance(place, Url):
            blobs.append(AtUrl(place, file.bytes, file.crc32))
        else:
            check_file(place, file.crc32)
            blobs.append(InFile(place, file.bytes))
    return ShardedRecords.joining(blobs, node["rows"], node["words"])


def read_shards(records: ShardedRecords) -> Array:
    """Each file whole, so that it is checked."""
    whole = np.empty(records.shape, np.int64)
    for shard in records.shards:
        content = shard.blob.read()[shard.offset :].view(np.int64)
        whole[shard.first : shard.first + shard.n_rows] = content.reshape(-1, shard.words)
    return whole


def _write(version: Path | Url, stem: str, part: int, blocks: Iterator[Array]) -> list[_File]:
    files = []
    for number, block in enumerate(blocks):
        np.save(buffer := io.BytesIO(), block, allow_pickle=False)
        content = buffer.getvalue()
        name = f"{stem}-{part}-{number}.npy"
        (version / name).write_bytes(content)
        files.append(_File(name, zlib.crc32(content), len(block), len(content)))
    return files
