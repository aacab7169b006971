import functools
import threading

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import torch

from scalerfm._runtime import Workspace
from scalerfm._tables import open_source
from scalerfm_solvers._machine import available_threads, own_threads
from scalerfm_solvers._shards import (
    BLOCK_ROWS,
    Folder,
    InMemory,
    Rows,
    Runner,
    Shards,
    end_to_end,
    gather,
    in_blocks,
    pickled,
    sample,
    thinned,
    unpickled,
)

N = 2 * BLOCK_ROWS + 5


@pytest.mark.parametrize(
    "kind", ["array", "frame", "arrow", "one row group", "ragged folder", "filtered"]
)
def test_every_source_gives_the_same_blocks_on_every_pass(kind, tmp_path):
    table = pa.table({"x0": np.arange(N)})
    data = {"array": np.arange(N)[:, None], "frame": table.to_pandas(), "arrow": table}.get(
        kind, tmp_path
    )
    if kind == "one row group":
        pq.write_table(table, data := tmp_path / "all.parquet", row_group_size=N)
    elif kind == "ragged folder":
        for part, (start, stop) in enumerate([(0, 10), (10, 10), (10, 100_001), (100_001, N)]):
            pq.write_table(table[start:stop], tmp_path / f"{part}.parquet", row_group_size=7_001)
    elif kind == "filtered":
        pq.write_table(pa.table({"x0": np.arange(-70_000, N)}), tmp_path / "more.parquet")
        data = ds.dataset(tmp_path).filter(ds.field("x0") >= 0)

    source = open_source(data, Workspace())
    shards = source.read(["x0"], Runner())
    assert source.n_rows == N
    for _ in range(2):
        shapes = shards.reduce(lambda block: [(block[0], len(block[1]))])
        assert shapes == [(0, BLOCK_ROWS), (BLOCK_ROWS, BLOCK_ROWS), (2 * BLOCK_ROWS, 5)]
        assert pa.concat_tables(shards.map(lambda block: block[1])).equals(table)


def test_files_that_drift_lose_no_column_and_no_digit(tmp_path):
    for year, columns in (2023, {"a": np.float32([1])}), (2024, {"a": [1 + 1e-12], "b": ["new"]}):
        (tmp_path / f"year={year}").mkdir()
        pq.write_table(pa.table(columns), tmp_path / f"year={year}" / "part.parquet")
    (tmp_path / "_SUCCESS").touch()
    ((_, table),) = open_source(tmp_path, Workspace()).read(["a", "b", "year"], Runner())
    assert table.to_pydict() == {"a": [1, 1 + 1e-12], "b": [None, "new"], "year": [2023, 2024]}


def test_a_sample_is_uniform_and_does_not_depend_on_the_blocks():
    rows = Rows.of(torch.zeros(10_000, 1), torch.zeros(10_000))
    chosen = sample(in_blocks(rows, 333), 1_000, seed=5).position
    assert torch.equal(chosen[:200], sample(in_blocks(rows), 200, seed=5).position)
    assert len(chosen.unique()) == 1_000
    assert (chosen // 2_000).bincount().sub(200).abs().max() < 50
    assert torch.isin(chosen, sample(in_blocks(rows), 1_000, seed=6).position).sum() < 150


@pytest.mark.parametrize("count", [1, 8, 9, 64, 73, 600])
def test_results_are_combined_in_a_tree_of_fixed_shape(count):
    level = list(range(count))
    while len(level) > 1:
        level = [
            functools.reduce(lambda a, b: (a, b), level[start : start + 8])
            for start in range(0, len(level), 8)
        ]
    assert Shards.of(range(count)).reduce(int, lambda a, b: (a, b)) == level[0]


@pytest.mark.parametrize("on_disk", [False, True])
def test_partition_keeps_every_row_in_order(on_disk, tmp_path):
    rows = Rows.of(torch.zeros(100, 1), torch.zeros(100))
    runner = Runner(Folder(tmp_path) if on_disk else None)
    parts = in_blocks(rows, 40).on(runner).cache().partition(lambda block: block.position % 3, 4)
    assert [part.position.tolist() for part in parts] == [
        *(list(range(j, 100, 3)) for j in range(3)),
        [],
    ]
    assert len(gather(parts)) == 100


@pytest.mark.parametrize("block_rows", [10_000, 5_000, 333])
def test_thinning_keeps_exactly_the_rows_asked_for(block_rows):
    rows = Rows.of(torch.zeros(10_000, 1), torch.zeros(10_000))
    assert thinned(in_blocks(rows, block_rows), 1_000, seed=5).reduce(len) == 1_000


@pytest.mark.parametrize(("spare_bytes", "at_once"), [(1e8, 1), (1e10, 3)])
def test_blocks_share_the_threads_in_order_and_within_the_budget(spare_bytes, at_once):
    meeting = threading.Barrier(at_once, timeout=60)

    def work(block):
        meeting.wait()
        return block, available_threads()

    with own_threads(3):
        results = list(Shards.of(range(6), Runner(spare_bytes=spare_bytes)).map_on_threads(work))
    assert results == [(block, 3 // at_once) for block in range(6)]


def test_arrays_are_aligned_wherever_their_pickle_was_received():
    values = np.arange(100.0)
    received = end_to_end([bytes(3), *pickled([values])])[3:]
    opened = unpickled(InMemory(received))
    np.testing.assert_array_equal(opened, values)
    assert opened.flags.aligned
