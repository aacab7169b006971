"""Every stage on a device: an emulated one everywhere, and CUDA where there is a card."""

import copy
import threading
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

import card
import oracles
from oracles import normal, relative_error
from scalerfm import RFMGPRegressor
from scalerfm_solvers import _neighbours, _products_torch, _search_torch, kernel_matmul
from scalerfm_solvers._indexing import build_index
from scalerfm_solvers._keops import keops_installed
from scalerfm_solvers._products import ON_HOST, Products
from scalerfm_solvers._products_torch import TorchProducts
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import in_blocks
from tables import PLAIN, QUICK, rmse

needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.fixture(params=[card.NAME, pytest.param("cuda", marks=needs_cuda)])
def device(request):
    with card.emulated() if request.param == card.NAME else nullcontext():
        yield request.param


def test_the_emulated_card_catches_a_stray_tensor():
    with card.emulated():
        there = torch.ones(3).to(card.NAME)
        assert float((there + there).sum()) == 6
        with pytest.raises(RuntimeError, match="mixes the card with a CPU tensor"):
            there + torch.ones(3)
        with pytest.raises((RuntimeError, TypeError)):
            there.numpy()


@pytest.mark.parametrize(
    "parameters",
    [
        {"posterior": "vecchia", "solver": "nystrom", "refine": True, "noise": "varying", "calibration": "sharp"},
        {"posterior": "nystrom", "solver": "eigenpro"},
        {"posterior": "exact", "solver": "direct", "calibration": "sharp-gp"},
        {"posterior": "exact", "solver": "cg"},
    ],
)
def test_a_fit_on_a_device_is_the_fit_on_the_host(device, parameters, train, test):
    def outputs(where):
        options = {"n_centres": 60, "n_rounds": 1, "n_neighbours": 12, "tolerance": 1e-5, "backend": "torch"}
        model = RFMGPRegressor(**PLAIN | options | parameters, device=where).fit(train[:300], "minutes")
        model.update(train[300:330])
        return np.c_[model.predict_interval(test[:50], 0.8), model.predict(test[:50], return_cov=True)[1]]

    assert rmse(outputs(device), outputs("cpu")) < 0.01 * train.minutes.std()


def test_each_stage_really_runs_on_the_device(train):
    with card.emulated() as seen:
        options = {"backend": "torch", "posterior": "vecchia", "n_neighbours": 8, "calibration_fraction": 0.2}
        RFMGPRegressor(**QUICK, **options, device=card.NAME).fit(train[:200], "minutes")
    # Products, factorisations, the neighbour search, refinement's gradients, and the quantiles' pinball loss.
    assert all(seen[name] for name in ("addmm", "linalg_cholesky_ex", "sort", "_cdist_backward", "exp2_", "lt"))


@pytest.mark.parametrize("spare", [1 << 30, 1 << 20])
def test_the_search_on_a_device_finds_the_hosts_neighbours_in_any_memory(device, spare, monkeypatch):
    x = normal(20_000, 6, seed=0, dtype=torch.float32)
    rows = replace(Rows.of(x, x[:, 0]), group=(x[:, 1] > 0).long(), time=x[:, 0].double())
    products, queries = Products("laplace", "torch", (device,)), rows[:60]
    for module in _neighbours, _search_torch:
        monkeypatch.setattr(module, "spare_bytes", lambda _: spare)
    index = build_index(products, in_blocks(rows), seed=0)
    for limits in (), (queries.group, queries.time - 1.5):
        found, expected = (index.query(each, queries.x, 20, *limits) for each in (products, ON_HOST))
        assert torch.equal(found.position, expected.position)
        assert torch.equal(found.weight, expected.weight)
    assert (index._resident(products.device) is None) == (spare < 1 << 30)


def test_tiles_stay_within_the_devices_free_memory(device, monkeypatch):
    monkeypatch.setattr(_products_torch, "spare_bytes", lambda _: 1 << 20)
    x, backend = normal(1_000, 3, seed=0), TorchProducts("laplace", torch.device(device))
    assert max(tile.nbytes for _, tile in backend._distances(x, x)) <= (1 << 20) / 16
    assert relative_error(backend.matmul(x, x, x), oracles.kernel("laplace", x, x) @ x) < 1e-10


def test_two_devices_both_get_work_at_the_same_time(model, test, monkeypatch):
    meeting, shares, multiply = threading.Barrier(2, timeout=60), [], TorchProducts.matmul

    def after_meeting(self, x, z, v):
        meeting.wait()  # which only returns once the other device is here too
        shares.append(len(x))
        return multiply(self, x, z, v)

    monkeypatch.setattr(TorchProducts, "matmul", after_meeting)
    both = copy.copy(model).set_params(backend="torch", device=["cpu:0", "cpu:1"])
    np.testing.assert_allclose(both.predict_interval(test[:1_000]), model.predict_interval(test[:1_000]), rtol=1e-6)
    assert shares[:2] == [500, 500]


def test_a_fit_on_two_devices_is_the_fit_on_one(train, test):
    options = PLAIN | {"refine": True, "posterior": "vecchia", "backend": "torch", "n_neighbours": 12}
    one, two = (RFMGPRegressor(**options, device=["cpu"] * count).fit(train[:400], "minutes") for count in (1, 2))
    assert rmse(one.predict(test[:200]), two.predict(test[:200])) < 0.001 * train.minutes.std()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("interface", ["old", "new"])
def test_reduced_precision_left_on_changes_nothing(where, interface, train, test):
    def predictions():
        options = {
            "posterior": "vecchia",
            "calibration_fraction": 0.2,
            "backend": "auto" if where == "cpu" else "torch",
        }
        return (
            RFMGPRegressor(**QUICK, **options, device=where)
            .fit(train[:500], "minutes")
            .predict_interval(test[:99], 0.8)
        )

    expected, switches = predictions(), (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    try:
        if interface == "old":
            torch.set_float32_matmul_precision("medium")
        else:
            switches[0].fp32_precision, switches[1].fp32_precision = "tf32", "bf16"
        with torch.autocast(where):
            np.testing.assert_allclose(predictions(), expected, rtol=0 if where == "cpu" else 1e-4)
        assert [switch.fp32_precision for switch in switches] == ["tf32", "bf16"]
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("backend", [pytest.param(name, marks=needs_cuda) for name in ("auto", "torch", "keops")])
@pytest.mark.parametrize("kernel", oracles.PROFILES)
@pytest.mark.filterwarnings("ignore:Falling back")
def test_products_on_cuda(backend, kernel):
    if backend == "keops" and not keops_installed():
        pytest.skip("KeOps is not installed")
    x, v = normal(900, 8, seed=0, dtype=torch.float32) / 3, normal(900, 1, seed=1, dtype=torch.float32)
    out = kernel_matmul(x.cuda(), x.cuda(), v.cuda(), kernel, backend)
    assert out.is_cuda
    assert relative_error(out.cpu(), oracles.kernel(kernel, x, x) @ v.double()) < 1e-5
