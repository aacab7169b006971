"""Each query's nearest rows, and the local GP on them.

The host searches an `index` approximately, and cards take a `dense_search`. Both read the same
`records`. `local` then conditions each query on the rows that were found.
"""

from scalerfm_solvers._neighbours.beam_search import Layer
from scalerfm_solvers._neighbours.bisection import equal_clusters
from scalerfm_solvers._neighbours.building import build_index, build_search, extend_index
from scalerfm_solvers._neighbours.index import Neighbours
from scalerfm_solvers._neighbours.k_means import assign, cluster_means
from scalerfm_solvers._neighbours.local import Local, neighbour_noise, solve_local
from scalerfm_solvers._neighbours.nested import NestedSamples, side_by_side, with_rows_at
from scalerfm_solvers._neighbours.one_output import OneOutput
from scalerfm_solvers._neighbours.records import RecordFile, StoredRecords, sharing_files
from scalerfm_solvers._neighbours.sharded import SHARD_BYTES, SMALL_BYTES, ShardedRecords, rows_in
from scalerfm_solvers._neighbours.triton_search import TritonSearcher

__all__ = [
    "SHARD_BYTES",
    "SMALL_BYTES",
    "Layer",
    "Local",
    "Neighbours",
    "NestedSamples",
    "OneOutput",
    "RecordFile",
    "ShardedRecords",
    "StoredRecords",
    "TritonSearcher",
    "assign",
    "build_index",
    "build_search",
    "cluster_means",
    "equal_clusters",
    "extend_index",
    "neighbour_noise",
    "rows_in",
    "sharing_files",
    "side_by_side",
    "solve_local",
    "with_rows_at",
]
