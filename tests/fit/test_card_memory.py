"""What stays on a card, what streams through it, and what happens when it is full."""

import pytest
import torch

import card
import oracles
from oracles import normal, relative_error
from scalerfm import RFMRegressor
from scalerfm_solvers._kernels import Products, TorchProducts
from scalerfm_solvers._linear import PRECONDITIONERS, KernelSystem, preconditioner
from scalerfm_solvers._linear.cg import conjugate_gradient
from scalerfm_solvers._linear.lazy_preconditioner import LazyPreconditioner
from scalerfm_solvers._machine import HOST, moved, tensor_bytes
from scalerfm_solvers._neighbours import solve_local
from scalerfm_solvers._shards import (
    Rows,
    cached_for_passes,
    gather,
    in_blocks,
    placed,
    reduce_with,
    sample,
)

needs_cuda = card.NEEDS_CUDA


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize(
    "devices", [[card.NAME], card.PAIR, pytest.param(["cuda"], marks=needs_cuda)], ids=str
)
def test_blocks_stay_on_their_cards_if_they_fit_and_stream_through_them_if_not(
    devices, resident, monkeypatch
):
    x = normal(20_000, 5, seed=0).float()
    v = normal(30, seed=1)
    rows = Rows.of(x, x[:, 0])
    products = Products("laplace", "torch", tuple(devices))
    if not resident:
        monkeypatch.setattr("scalerfm_solvers._shards.placement.spare_bytes", lambda _: rows.nbytes)
    with card.emulated_for(devices) as ledger:
        shards = placed(in_blocks(rows, 2_000), products.device_names).map(
            lambda block: block.at(2 * block.x)
        )
        shards = cached_for_passes(shards)
        assert [block.device for block in shards] == list(products.devices) * (
            1 if resident else 10 // len(devices)
        )
        function = moved((x[:30], v), products.device)
        before = ledger.total
        total = reduce_with(
            shards,
            function,
            lambda block, own: products.normal(block.x, *own, block.y, block.weight),
        )
        one_pass = ledger.total - before
        assert total.device == products.device
        dense = oracles.kernel("laplace", 2 * x, x[:30])
        assert relative_error(total.cpu(), dense.T @ (dense @ v - rows.y)) < 1e-10
        assert torch.equal(
            sample(shards, 99, seed=0).position.cpu(), sample(in_blocks(rows), 99, seed=0).position
        )
        whole = moved(gather(shards), HOST)
        assert torch.equal(whole.x[whole.position.argsort()], 2 * x)
    if devices != ["cuda"]:
        assert one_pass["uploaded bytes"] == (0 if resident else rows.nbytes)
        assert one_pass["waits"] == 0
        assert one_pass["crossed bytes"] == (len(devices) - 1) * tensor_bytes((function, total))


def test_rows_that_turn_out_not_to_fit_are_streamed():
    rows = Rows.of(torch.ones(1_000, 4), torch.ones(1_000))
    with card.emulated(largest=1_000):
        assert not placed(in_blocks(rows), (card.NAME,)).cards.resident


def test_tiles_stay_within_the_devices_free_memory(monkeypatch):
    monkeypatch.setattr("scalerfm_solvers._machine.card_memory.spare_bytes", lambda _: 1 << 20)
    x = normal(1_000, 3, seed=0)
    with card.emulated(largest=(1 << 20) / 6) as ledger:
        out = TorchProducts("laplace", torch.device(card.NAME)).matmul(x, x, x)
    assert ledger.operations["out of memory"] == 0
    assert relative_error(out, oracles.kernel("laplace", x, x) @ x) < 1e-10


def test_a_block_that_runs_out_of_memory_is_halved_and_counts_once():
    x = normal(1_000, 3, seed=0)
    y = normal(1_000, seed=1)
    z = x[:50]
    products = Products("laplace", "torch", (card.NAME,))
    dense = oracles.kernel("laplace", x, x[:50])
    with card.emulated(largest=dense.nbytes / 5) as ledger:
        assert relative_error(products.gram(x, z, y.abs()), dense.T * y.abs() @ dense) < 1e-10
        assert (
            relative_error(
                products.normal(x, z, y[:50], y, y), dense.T @ (y * (dense @ y[:50] - y))
            )
            < 1e-10
        )
    assert ledger.operations["out of memory"] == 2 * 3


def test_when_nothing_fits_the_error_says_what_was_needed(train):
    offsets = normal(4, 300, 1, seed=0)
    ones = torch.ones(4, 300).double()
    with card.emulated(largest=1e5):
        with pytest.raises(
            MemoryError, match=r"block of one row, which needs about 4.33 MB.*device='cpu'"
        ):
            solve_local(Products("laplace", "torch", (card.NAME,)), offsets, ones, ones)
        with pytest.raises(
            MemoryError, match=r"too little memory.*fewer centres.*Tried to allocate [\d,]+ bytes"
        ):
            RFMRegressor(backend="torch", device=card.NAME).fit(train[:300], "minutes")


@pytest.mark.parametrize("kind", [*PRECONDITIONERS, "lazy"])
@pytest.mark.parametrize("devices", [card.PAIR, pytest.param(["cuda"], marks=needs_cuda)], ids=str)
def test_the_exact_system_and_its_preconditioner_stay_on_the_cards(devices, kind):
    z = normal(700, 3, seed=0) / 8
    b = normal(700, 2, seed=1)
    noise = torch.full([700], 0.01).double()
    with card.emulated_for(devices) as ledger:
        products = Products("laplace", "torch", tuple(devices))
        system = KernelSystem(products, *moved((z, noise), products.device))
        sides = b.to(products.device)
        precondition = (
            LazyPreconditioner.build(system, 300, 0)
            if kind == "lazy"
            else preconditioner(system, kind, 0)
        )
        before = ledger.total
        solution = conjugate_gradient(
            system.multiply, sides, 1e-6, 40, precondition, check_every=system.check_every
        )
        solving = ledger.total - before
        assert solution.status == "converged"
        expected = torch.linalg.solve(oracles.kernel("laplace", z, z) + noise.diag(), b)
        assert relative_error(solution.value.cpu(), expected) < 1e-4
    assert solving["uploads"] == 0
    assert solving["waits"] <= 4 + solution.steps // 8
    assert solving["crossed bytes"] <= z.nbytes + noise.nbytes + 1.5 * b.nbytes * (
        solution.steps + 8
    )
