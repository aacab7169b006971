"""The host's index against every distance in float64."""

import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

from oracles import normal
from scalerfm_solvers._kernels import ON_HOST
from scalerfm_solvers._neighbours import (
    RecordFile,
    ShardedRecords,
    assign,
    build_index,
    extend_index,
)
from scalerfm_solvers._shards import BLOCK_ROWS, Folder, InMemory, Rows, Runner, as_bytes, in_blocks


def table(n, d, decay=1.0):
    x = normal(n, d, seed=0, dtype=torch.float32) * decay ** torch.arange(d)
    return Rows.of(x, x[:, 0])


def with_groups_and_times(rows):
    return replace(rows, group=(rows.x[:, 1] > 0).long(), time=rows.x[:, 0].double())


def index_of(rows, block_rows=BLOCK_ROWS):
    return build_index(ON_HOST, in_blocks(rows, block_rows), seed=0)


def nearest(rows, queries, k, allowed=True):
    distances = torch.cdist(queries.double(), rows.x.double())
    distances = torch.where(torch.as_tensor(allowed), distances, torch.inf)
    return distances.topk(k, largest=False).indices


def recall(found, truth):
    return float((found[:, :, None] == truth[:, None]).any(1).double().mean())


@pytest.mark.parametrize(("n", "d"), [(1, 1), (17, 3), (2_000, 30)])
def test_a_small_table_is_searched_exactly(n, d):
    rows = table(n, d)
    queries = normal(50, d, seed=1, dtype=torch.float32)
    found = index_of(rows).query(ON_HOST, queries, 64)
    expected = rows[nearest(rows, queries, min(n, 64))]
    assert torch.equal(found.position, expected.position)
    assert torch.equal(found.x, expected.x)
    assert torch.equal(found.y, expected.y)


@pytest.mark.parametrize(
    ("d", "decay", "least"), [(3, 1.0, 0.99), (20, 0.7, 0.95), (60, 0.85, 0.8)]
)
def test_recall_on_a_large_table(d, decay, least):
    rows = table(60_300, d, decay)
    queries = rows.x[:300]
    rows = rows[300:]
    found = index_of(rows).query(ON_HOST, queries, 64).position - 300
    assert recall(found, nearest(rows, queries, 64)) > least


def test_tied_distances_neither_drop_nor_repeat_a_row():
    grid = torch.cartesian_prod(*[torch.arange(9.0)] * 3)
    found = index_of(Rows.of(grid, grid[:, 0])).query(ON_HOST, grid[::7], 64)
    expected = (grid[::7, None] - grid).square().sum(2).topk(64, largest=False).values
    assert torch.equal((found.x - grid[::7, None]).square().sum(2), expected)
    assert found.position.sort().values.diff().gt(0).all()


def test_the_index_does_not_depend_on_the_blocks():
    rows = table(20_000, 8)
    assert np.array_equal(index_of(rows, 777).records, index_of(rows, 20_000).records)


def test_repeated_rows_become_one_weighted_row():
    x = torch.tensor([[0.0], [1.0], [0.0], [0.0]])
    rows = Rows.of(x, torch.tensor([1.0, 9.0, 2.0, 6.0]), torch.tensor([1.0, 1.0, 1.0, 2.0]))
    found = index_of(replace(rows, identity=x[:, 0].long()), 2).query(ON_HOST, x[:1], 3)
    assert (found.y.tolist(), found.weight.tolist()) == ([[3.75, 9.0]], [[4.0, 1.0]])


def test_a_query_avoids_its_group_and_the_future_even_when_they_surround_it():
    rows = with_groups_and_times(table(30_000, 2))
    index = index_of(rows)
    queries = rows[:100]
    before = queries.time.clamp_min(-1) - 1
    found = index.query(ON_HOST, queries.x, 16, outside=queries.group, before=before)
    allowed = (rows.group != queries.group[:, None]) & (rows.time < before[:, None])
    assert allowed.gather(1, found.position).all()
    assert recall(found.position, nearest(rows, queries.x, 16, allowed)) > 0.9
    assert index.query(ON_HOST, queries.x, 16, before=queries.time - 99).weight.eq(0).all()


def test_rows_are_assigned_to_the_nearest_centroid():
    rows = table(23, 5)
    x = normal(1_001, 5, seed=1, dtype=torch.float32)
    assert torch.equal(assign(x, rows.x), nearest(rows, x, 1)[:, 0])


class Scattered(InMemory):
    """As if three workers held the blobs in turn."""

    @classmethod
    def visit(cls, blobs, request):
        holders = [list(range(len(blobs))[first::3]) for first in range(min(3, len(blobs)))]
        return [request(own)([blobs[number] for number in own]) for own in reversed(holders)]


@pytest.mark.parametrize("n_shards", [1, 7, 300])
def test_shards_cut_anywhere_give_the_same_answers_ties_included(n_shards, tmp_path):
    grid = torch.cartesian_prod(*[torch.arange(20.0) - 10] * 3)
    rows = with_groups_and_times(Rows.of(grid, grid[:, 0]))
    whole = index_of(rows)
    pieces = np.array_split(whole.records, n_shards)
    queries = rows[::37]
    for keep in lambda chunks: Scattered(as_bytes(chunks[0])), Folder(tmp_path).write:
        blobs = [keep([piece]) for piece in pieces]
        records = ShardedRecords.joining(blobs, list(map(len, pieces)), whole.records.shape[1])
        assert np.array_equal(records[5:-9], whole.records[5:-9])
        sharded = replace(whole, records=records)
        for limits in (), (queries.group, queries.time - 1):
            found, expected = (i.query(ON_HOST, queries.x, 20, *limits) for i in (sharded, whole))
            assert torch.equal(found.position, expected.position)
            assert torch.equal(found.weight, expected.weight)


def test_tiers_answer_as_one_index_of_all_their_rows_would():
    rows = with_groups_and_times(table(900, 4))
    repeats = replace(rows[::20], y=rows.y[::20] + 1, weight=3 * rows.weight[::20])
    index = first = index_of(rows[:820])
    for added in Rows.concatenate([rows[820:], repeats[10:30]]), repeats[:12]:
        index = extend_index(ON_HOST, index, in_blocks(added), seed=0)
    assert [len(tier.records) for tier in index.tiers] == [12, 100, 820]
    assert index.tiers[-1] is first

    whole = index_of(Rows.concatenate([rows, repeats[10:30], repeats[:12]]))
    queries = rows[:200]
    for limits in (), (queries.group, queries.time - 1):
        found, expected = (each.query(ON_HOST, queries.x, 64, *limits) for each in (index, whole))
        assert torch.equal(found.identity, expected.identity)
        assert torch.equal(found.weight, expected.weight)
        torch.testing.assert_close(found.y, expected.y)


def test_many_small_additions_leave_few_tiers_and_seldom_touch_the_old_rows():
    rows = table(5_000, 2)
    index = index_of(rows[:3_000])
    indexed = 0
    for start in range(3_000, 5_000, 10):
        index = extend_index(ON_HOST, index, in_blocks(rows[start : start + 10]), seed=0)
        indexed += len(index.records)
        assert len(index.tiers) <= 3
    assert len(index) == 5_000
    assert indexed < 200 * 3_000 / 10  # a tenth of what rebuilding would take


def test_an_index_on_disk_gives_the_same_answers_and_leaves_with_its_files(tmp_path):
    rows = with_groups_and_times(table(30_000, 5))
    held = index_of(rows, 7_000)
    filed = build_index(ON_HOST, in_blocks(rows, 7_000).on(Runner(Folder(tmp_path))), seed=0)
    assert isinstance(filed.records, RecordFile)
    copied = pickle.loads(pickle.dumps(filed))
    queries = rows[:300]
    for limits in (), (queries.group, queries.time - 1):
        expected = held.query(ON_HOST, queries.x, 20, *limits)
        assert torch.equal(filed.query(ON_HOST, queries.x, 20, *limits).x, expected.x)
    del filed
    assert list(tmp_path.iterdir()) == []
    assert torch.equal(copied.query(ON_HOST, queries.x, 20, *limits).x, expected.x)


def test_a_few_records_of_an_unaligned_shard_are_read_without_copying_the_rest():
    """Bytes that came from another worker may start at any address."""
    records = np.arange(1_000_000, dtype=np.int64).reshape(-1, 10)
    received = np.concatenate([np.zeros(3, np.uint8), as_bytes(records)])[3:]
    sharded = ShardedRecords.joining([InMemory(received)], [len(records)], words=10)
    tracemalloc.start()
    try:
        found = sharded.runs(np.array([5, 900]), np.array([7, 901]))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(found, records[[5, 6, 900]])
    assert peak_bytes < records.nbytes / 100
