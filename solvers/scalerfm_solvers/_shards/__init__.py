"""Blocks of rows that can be read again and again, and the runners that pass over them."""

from scalerfm_solvers._shards.blobs import (
    Blob,
    Chunks,
    InFile,
    InMemory,
    Store,
    as_bytes,
    end_to_end,
    pickled,
    unpickled,
)
from scalerfm_solvers._shards.cards import upload
from scalerfm_solvers._shards.hashing import normals, scramble, uniform
from scalerfm_solvers._shards.placement import (
    cached_for_passes,
    in_host_blocks,
    placed,
    reduce_with,
)
from scalerfm_solvers._shards.rows import Rows
from scalerfm_solvers._shards.runner import FAN_IN, IN_MEMORY, Part, Runner
from scalerfm_solvers._shards.sampling import capped, sample, take, thinned
from scalerfm_solvers._shards.scratch import Folder, naming_disk_errors
from scalerfm_solvers._shards.shards import BLOCK_ROWS, Shards, gather, in_blocks

__all__ = [
    "BLOCK_ROWS",
    "FAN_IN",
    "IN_MEMORY",
    "Blob",
    "Chunks",
    "Folder",
    "InFile",
    "InMemory",
    "Part",
    "Rows",
    "Runner",
    "Shards",
    "Store",
    "as_bytes",
    "cached_for_passes",
    "capped",
    "end_to_end",
    "gather",
    "in_blocks",
    "in_host_blocks",
    "naming_disk_errors",
    "normals",
    "pickled",
    "placed",
    "reduce_with",
    "sample",
    "scramble",
    "take",
    "thinned",
    "uniform",
    "unpickled",
    "upload",
]
