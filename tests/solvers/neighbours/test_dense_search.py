"""A card's search against every distance in float64."""

from dataclasses import replace

import pytest
import torch

import card
from oracles import normal
from scalerfm_solvers._kernels import ON_HOST, Products
from scalerfm_solvers._neighbours import (
    TritonSearcher,
    build_index,
    build_search,
    dense_search,
    triton_search,
)
from scalerfm_solvers._neighbours.dense_search import DenseSearch
from scalerfm_solvers._neighbours.torch_search import TorchSearcher
from scalerfm_solvers._shards import Rows, in_blocks, placed


def table(x):
    x = x.float()
    group = (x[:, -1] > x[:, -1].median()).long()
    return replace(Rows.of(x, x[:, 0]), group=group, time=1e9 + normal(len(x), seed=9))


def limits_of(queries):
    """None, each alone, and both with a time that leaves some queries too few rows."""
    return [
        (None, None),
        (queries.group, None),
        (None, queries.time),
        (queries.group, queries.time - 2),
    ]


def recall(found, rows, queries, outside=None, before=None):
    """By distance, so that ties count. Rows must be eligible and whole, and none may be missing."""
    found = replace(found, **{name: value.cpu() for name, value in vars(found).items()})
    squared = (queries.double()[:, None] - rows.x).square().sum(2)
    if outside is not None:
        squared[rows.group == outside[:, None]] = torch.inf
    if before is not None:
        squared[rows.time >= before[:, None]] = torch.inf
    best = squared.topk(found.y.shape[1], largest=False).values
    present = found.weight > 0
    actual = squared.gather(1, found.position).masked_fill(~present, torch.inf)
    assert torch.equal(actual.isfinite(), best.isfinite())
    assert torch.equal(present, best.isfinite())
    assert torch.equal(found.x[present], rows.x[found.position[present]])
    assert (actual[:, 1:] >= actual[:, :-1] * (1 - 1e-6)).all()
    for positions, kept in zip(found.position, present, strict=True):
        assert len(positions[kept].unique()) == kept.sum()
    return float((actual <= best[:, -1:] * (1 + 1e-6)).double().mean())


@pytest.fixture(params=["torch", "triton by differences", "triton on cores"])
def products(request, device, monkeypatch):
    if request.param != "torch":
        request.getfixturevalue("triton")
    if request.param == "triton on cores":
        monkeypatch.setattr(triton_search, "_PAIRS_FOR_CORES", 0)
    return Products("laplace", request.param.split()[0], (device,))


def search_of(products, rows):
    search = build_search(products, placed(in_blocks(rows, 400), products.device_names), seed=0)
    assert isinstance(search, DenseSearch)
    return search


def test_the_search_is_exact_under_every_mask(products):
    rows = table(normal(1_100, 3, seed=0))
    search = search_of(products, rows)
    queries = rows[:40]
    for limits in limits_of(queries):
        found = search.query(products, queries.x, 20, *limits)
        assert recall(found, rows, queries.x, *limits) == 1


def two_clusters():
    return 1e3 * normal(600, 1, seed=0).sign() + 1e-2 * normal(600, 2, seed=1)


TABLES = {
    "fewer rows than neighbours": lambda: normal(7, 2, seed=0),
    "wide": lambda: normal(300, 35, seed=0),
    "tied": lambda: torch.cartesian_prod(*[torch.arange(8.0)] * 3),
    "tight clusters far apart": two_clusters,
    "tiny": lambda: 1e-9 * normal(300, 2, seed=0),
}


@pytest.mark.parametrize("name", TABLES)
def test_the_search_is_exact_on_awkward_tables(products, name):
    rows = table(TABLES[name]())
    queries = torch.cat([rows.x[::7], 1e3 * rows.x[:2]])
    assert recall(search_of(products, rows).query(products, queries, 10), rows, queries) == 1


def test_tensor_cores_settle_ordinary_queries_by_themselves(device, triton, monkeypatch):
    monkeypatch.setattr(triton_search, "_PAIRS_FOR_CORES", 0)
    monkeypatch.delattr(TritonSearcher, "_by_differences")
    rows = table(5 + normal(900, 10, seed=0))
    products = Products("laplace", "triton", (device,))
    found = search_of(products, rows).query(products, rows.x[:50], 32)
    assert recall(found, rows, rows.x[:50]) == 1


def test_rows_are_read_once_and_no_further_than_can_be_searched_whole(device, monkeypatch):
    products = Products("laplace", "torch", (device,))
    read = []

    def counted(block):
        read.append(len(block))
        return block

    shards = placed(in_blocks(table(normal(1_000, 2, seed=0)), 400), (device,)).map(counted)
    for exact_rows, blocks in (1_000, [400, 400, 200]), (999, [400, 400, 200]), (500, [400, 400]):
        monkeypatch.setattr(TorchSearcher, "exact_rows", exact_rows)
        read.clear()
        search = DenseSearch.of_shards(products, shards)
        assert (search is None) == (exact_rows < 1_000)
        assert read == blocks


@pytest.fixture(scope="module")
def indexed():
    rows = table(normal(20_000, 4, seed=0))
    return rows, build_index(ON_HOST, in_blocks(rows), seed=0)


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("by_leaves", [False, True])
@pytest.mark.parametrize(
    "devices",
    [[card.NAME], card.PAIR, pytest.param(["cuda"], marks=card.NEEDS_CUDA)],
    ids=str,
)
def test_an_index_is_searched_whole_or_by_leaves_from_the_cards_or_through_them(
    devices, by_leaves, fits, indexed, monkeypatch
):
    rows, index = indexed
    index = replace(index)  # without what an earlier test left on the cards
    products = Products("laplace", "torch", tuple(devices))
    queries = rows[:40]
    if by_leaves:
        monkeypatch.setattr(TorchSearcher, "exact_rows", 1_000)
    if not fits:
        monkeypatch.setattr(
            dense_search, "spare_bytes", lambda _: 2 * index.records.nbytes // len(devices)
        )
    with card.emulated_for(devices) as ledger:
        for limits in limits_of(queries):
            found = index.query(products, queries.x, 20, *limits)
            assert recall(found, rows, queries.x, *limits) >= (0.95 if by_leaves else 1)
        assert index._on_cards(products).exact != by_leaves
    if devices != ["cuda"]:
        assert (ledger.total["uploaded bytes"] < 1.1 * index.records.nbytes) == fits
        assert len(ledger.by_card) >= len(devices)


@pytest.fixture
def by_leaves(monkeypatch):
    for searcher in TorchSearcher, TritonSearcher:
        monkeypatch.setattr(searcher, "exact_rows", 1_000)


def test_each_back_end_ranks_the_leaves(products, indexed, by_leaves):
    rows, index = indexed
    queries = rows[:20]
    limits = queries.group, queries.time
    found = replace(index).query(products, queries.x, 20, *limits)
    assert recall(found, rows, queries.x, *limits) >= 0.95


def test_a_query_whose_group_fills_its_leaves_goes_on_to_the_last_row(indexed, by_leaves):
    x = indexed[0].x
    rows = replace(table(x), group=(x[:, 0] > 3.3).long())
    assert 0 < rows.group.sum() < 20
    index = build_index(ON_HOST, in_blocks(rows), seed=0)
    queries = rows[x[:, 0].argsort()[:5]]
    with card.emulated():
        found = index.query(
            Products("laplace", "torch", (card.NAME,)), queries.x, 20, queries.group
        )
    assert recall(found, rows, queries.x, queries.group) == 1


def test_the_operations_of_a_search_do_not_grow_with_the_cells(indexed, by_leaves):
    longer = build_index(ON_HOST, in_blocks(table(normal(150_000, 4, seed=0))), seed=0)
    products = Products("laplace", "torch", (card.NAME,))
    queries = normal(500, 4, seed=1).float()
    counts = []
    for index in replace(indexed[1]), longer:
        with card.emulated() as ledger:
            index.query(products, queries, 64)
        counts.append(ledger.total["operations"])
    assert counts[1] < 5 * len(longer.cells.earliest)
    uploads_of_two_more_blocks = 6
    assert counts[1] <= counts[0] + uploads_of_two_more_blocks


def test_a_long_index_is_held_where_three_times_its_records_are_free(indexed, by_leaves):
    rows, index = indexed
    index = replace(index)
    products = Products("laplace", "torch", (card.NAME,))
    with card.emulated(spare_bytes=3 * index.records.nbytes) as ledger:
        for _ in range(2):
            assert recall(index.query(products, rows.x[:40], 20), rows, rows.x[:40]) >= 0.95
    assert index.records.nbytes < ledger.total["uploaded bytes"] < 1.1 * index.records.nbytes


def test_a_few_queries_do_not_stream_a_whole_index_through_the_card(indexed):
    rows, index = indexed
    products = Products("laplace", "torch", (card.NAME,))
    with card.emulated(spare_bytes=index.records.nbytes) as ledger:
        found = replace(index).query(products, rows.x[:3].to(card.NAME), 20)
        assert found.device.type == card.NAME
        assert recall(found, rows, rows.x[:3]) == 1
    assert ledger.total["uploaded bytes"] < 0.01 * index.records.nbytes


def test_two_cards_each_hold_half_the_rows_and_send_only_their_nearest(indexed):
    rows, index = indexed
    with card.emulated() as ledger:
        products = Products("laplace", "torch", tuple(card.PAIR))
        index = replace(index)
        index.query(products, rows.x[:10], 5)
        held = [share().records for share in index._on_cards(products).shares]
        assert [str(each.device) for each in held] == card.PAIR
        assert [len(each) for each in held] == [10_000, 10_000]
    assert ledger.total["crossed bytes"] < 2 * 10 * 5 * index.records[0].nbytes


def test_a_search_in_little_memory_finds_the_same_rows(indexed):
    rows, index = indexed
    products = Products("laplace", "torch", (card.NAME,))
    with card.emulated(largest=2 * index.records.nbytes) as ledger:
        assert recall(replace(index).query(products, rows.x[:100], 20), rows, rows.x[:100]) == 1
    assert ledger.operations["out of memory"] > 0
