"""Every stage on a device: an emulated one everywhere, and CUDA where there is a card."""

import copy
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import card
import oracles
import scalerfm
from oracles import normal, relative_error
from scalerfm import RFMGPRegressor, RFMRegressor
from scalerfm._posteriors import choice
from scalerfm._quantiles.curves import normal_scores
from scalerfm._trees import TreeMean
from scalerfm_solvers import kernel_matmul
from scalerfm_solvers._kernels import Products, TorchProducts
from scalerfm_solvers._kernels.keops.loading import KeopsError
from scalerfm_solvers._machine import HOST, moved, tensor_bytes
from scalerfm_solvers._machine.devices import _found
from scalerfm_solvers._neighbours import solve_local
from scalerfm_solvers._shards import (
    Rows,
)
from synthetic import PLAIN, QUICK, rmse, rules, trips

needs_cuda = card.NEEDS_CUDA
SMALL = PLAIN | {"n_centres": 60, "n_rounds": 1, "n_neighbours": 12, "tolerance": 1e-5}


def test_the_emulated_card_catches_a_stray_tensor_and_counts():
    with card.emulated() as ledger:
        there = torch.ones(3).to(card.NAME)
        assert float((there + there).sum()) == 6
        assert len(there[there > 0].cpu()) == 3
        assert ledger.total == {"operations": 7, "waits": 3, "uploads": 1, "uploaded bytes": 12}
        with pytest.raises(RuntimeError, match="mixes the card with a CPU tensor"):
            there + torch.ones(3)
        with pytest.raises(RuntimeError, match="mixes two cards"):
            there.to(card.PAIR[0]) + there.to(card.PAIR[1])
        with pytest.raises((RuntimeError, TypeError)):
            there.numpy()


@pytest.mark.parametrize(
    "parameters",
    [
        {
            "posterior": "vecchia",
            "solver": "nystrom",
            "refine": True,
            "noise": "varying",
            "calibration": "sharp",
        },
        {"posterior": "vecchia", "order_by": "start", "horizon": 86_400},
        {"posterior": "nystrom", "solver": "eigenpro"},
        {"posterior": "exact", "solver": "direct", "calibration": "sharp-gp"},
        {"posterior": "exact", "solver": "cg"},
    ],
)
@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
def test_a_fit_on_a_device_is_the_fit_on_the_host(device, parameters, train, test):
    def outputs(where):
        model = RFMGPRegressor(**SMALL | parameters, backend="torch", device=where).fit(
            train[:300], "minutes"
        )
        model.update(train[300:330])
        on_host = copy.copy(model).set_params(device="cpu")
        draws = (each.sample_y(test[:50], 3, include_noise=False) for each in (model, on_host))
        np.testing.assert_allclose(*draws, atol=0.01 * train.minutes.std())
        return np.c_[
            model.predict_interval(test[:50], 0.8), model.predict(test[:50], return_cov=True)[1]
        ]

    assert rmse(outputs(device), outputs("cpu")) < 0.01 * train.minutes.std()


@pytest.mark.parametrize("posterior", ["exact", "vecchia"])
def test_groups_on_a_device_are_left_out_as_on_the_host(device, posterior, train, test):
    def intervals(where):
        model = RFMGPRegressor(
            **SMALL | {"calibration": "sharp"}, posterior=posterior, backend="torch", device=where
        )
        return model.fit(train[:300], "minutes", groups="zone").predict_interval(test[:50], 0.8)

    assert rmse(intervals(device), intervals("cpu")) < 0.01 * train.minutes.std()


def test_trees_train_on_the_host_beside_a_device_and_give_the_hosts_model(device, monkeypatch):
    x, y, _ = rules(900, seed=0)
    queries, _, truth = rules(200, seed=1)
    options = SMALL | {"posterior": "vecchia", "backend": "torch", "effort": "balanced"}
    on_host = RFMGPRegressor(**options, device="cpu").fit(x, y)

    # Refinement cannot start until the trees have, so a fit that ran them afterwards would fail.
    boosting = threading.Event()
    boost = TreeMean.fit
    refine = choice.refine

    def announced(*arguments):
        boosting.set()
        return boost(*arguments)

    def refine_once_boosting(*arguments, **named):
        assert boosting.wait(60)
        return refine(*arguments, **named)

    monkeypatch.setattr(TreeMean, "fit", announced)
    monkeypatch.setattr(choice, "refine", refine_once_boosting)
    on_card = RFMGPRegressor(**options, device=device).fit(x, y)
    assert on_card.has_trees_
    assert rmse(on_card.predict(queries), on_host.predict(queries)) < 0.01 * truth.std()


def test_no_fold_is_trained_beside_a_card_when_the_pilot_shows_no_promise(monkeypatch):
    x = normal(1_500, 3, seed=0).numpy()
    folds = []
    monkeypatch.setattr(TreeMean, "fit", lambda *arguments: folds.append(arguments))
    options = SMALL | {"posterior": "vecchia", "backend": "torch", "effort": "balanced"}
    with card.emulated():
        model = RFMGPRegressor(**options, device=card.NAME).fit(x, np.sin(x.sum(1)))
    assert not model.has_trees_
    assert not folds


def test_a_fit_by_triton_is_the_hosts_and_either_model_predicts_on_the_other(
    device, triton, train, test, tmp_path
):
    options = SMALL | {
        "posterior": "vecchia",
        "solver": "nystrom",
        "tolerance": 0.003,
        "features": ["km", "rain"],
    }
    on_card = RFMGPRegressor(**options, backend="triton", device=device).fit(train[:250], "minutes")
    on_host = RFMGPRegressor(**options, device="cpu").fit(train[:250], "minutes")
    assert tensor_bytes(on_card._model) > 0
    assert moved(on_card._model, HOST) is on_card._model
    queries = test[:50]
    sd = train.minutes.std()
    expected = on_card.predict_interval(queries, 0.8)
    assert rmse(on_host.predict_interval(queries, 0.8), expected) < 0.01 * sd

    on_card.save(tmp_path / "model")
    assert scalerfm.load(tmp_path / "model").backend == "auto"
    for copied in (
        scalerfm.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(on_card)).set_params(backend="auto"),
    ):
        assert (
            rmse(copied.set_params(device="cpu").predict_interval(queries, 0.8), expected)
            < 1e-5 * sd
        )
    expected = on_host.predict_interval(queries, 0.8)
    on_host.save(tmp_path / "model")
    loaded = scalerfm.load(tmp_path / "model").set_params(backend="triton", device=device)
    assert rmse(loaded.predict_interval(queries, 0.8), expected) < 1e-5 * sd


def ties_for_its_last_neighbour(model, queries):
    """To within float32's rounding, so that either of two rows is a right answer."""
    posterior = model._head.posterior
    k = posterior.n_neighbours + 1
    wider = copy.copy(model)
    wider._model = model._model.with_heads(
        [replace(model._head, posterior=replace(posterior, n_neighbours=k))]
    )
    distances = wider.neighbours(queries, k)["distance"].to_numpy().reshape(-1, k)
    return distances[:, -1] < distances[:, -2] * (1 + 2 * np.finfo(np.float32).eps)


@pytest.mark.filterwarnings("ignore:Falling back")
def test_a_default_model_predicts_on_a_device_what_it_has_on_the_host(device, model, test):
    normal_scores.cache_clear()
    # Most of them are far out, where far neighbours serve.
    queries = test[:200].assign(km=np.linspace(0, 30, 200))
    queries = queries[~ties_for_its_last_neighbour(model, queries)]
    assert len(queries) >= 198
    with pytest.warns(scalerfm.ExtrapolationWarning):
        expected = copy.copy(model).set_params(device="cpu").predict_interval(queries)
        actual = (
            copy.copy(model).set_params(device=device, backend="torch").predict_interval(queries)
        )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_a_point_model_resumes_on_a_device_from_a_checkpoint_of_either(
    device, train, test, tmp_path
):
    model = RFMRegressor(
        n_centres=60, n_rounds=1, solver="cg", backend="torch", checkpoint_dir=tmp_path
    )
    expected = model.set_params(device=device).fit(train[:300], "minutes").predict(test[:50])
    for where in "cpu", device:
        (tmp_path / "round-1").rename(tmp_path / f"lost on {where}")
        actual = model.set_params(device=where).fit(train[:300], "minutes").predict(test[:50])
        assert rmse(actual, expected) < 0.01 * train.minutes.std()


def test_a_default_fit_keeps_within_its_budget_of_operations_waits_and_uploads():
    """From about this size on, the counts hardly grow with the rows. `benchmarks/gpu.py` gives them for any table."""
    table = trips(5_000, seed=0)
    with card.emulated() as ledger:
        model = RFMGPRegressor(
            n_centres=200, n_neighbours=8, backend="torch", device=card.NAME, random_state=0
        )
        model.fit(table, "minutes")
        total = ledger.total
        stages = dict(ledger.stages)
    assert total["operations"] < 100_000
    assert total["waits"] < 300
    assert total["uploads"] < 300
    assert total["uploaded bytes"] < 50e6 * len(table) / 25_000
    # The rows go up once, a field at a time. Each stage runs there, and waits for each of its parts but not each step.
    assert stages["Encoding"]["uploads"] == 9
    rounds = sum(solve.stage.startswith("round") for solve in model.solves_)
    phases = 5
    models = 2
    for stage, most in {
        "Learning the metric": 16 * rounds,
        "Refining": 16 * phases,
        "Learning the spread": 16 * models,
    }.items():
        assert stages[stage]["operations"] > (900 * rounds if "metric" in stage else 5_000)
        assert stages[stage]["waits"] + stages[stage]["uploads"] <= most
    assert stages["Calibrating"]["waits"] <= 2  # and none for the trees


def test_a_card_draws_the_hosts_random_numbers(device):
    rows = replace(
        Rows.of(torch.zeros(999, 1), torch.zeros(999)),
        position=(2**60 * normal(999, seed=0)).long(),
    )
    for seed in 0, 2**62 + 5:
        assert torch.equal(moved(rows, torch.device(device)).draws(seed).cpu(), rows.draws(seed))


@pytest.mark.parametrize("posterior", ["nystrom", "vecchia"])
def test_a_fit_that_streams_through_two_cards_is_the_fit_on_the_host(
    posterior, big, test, monkeypatch
):
    options = SMALL | {
        "posterior": posterior,
        "features": ["km", "rain"],
        "n_centres": 20,
        "max_tuning_rows": 100,
    }
    options |= {
        "max_calibration_rows": 100,
        "max_refine_rows": 500,
        "max_global_rows": None,
        "max_round_rows": None,
    }
    options |= {"n_rounds": 0, "tolerance": 1e-3}
    monkeypatch.setattr("scalerfm._heads.regression.spread.QUERY_ROWS", 100)
    expected = RFMGPRegressor(**options).fit(big, "minutes").predict_interval(test[:50], 0.8)
    monkeypatch.setattr("scalerfm_solvers._shards.placement.spare_bytes", lambda _: 1 << 20)
    with card.emulated():
        model = RFMGPRegressor(**options, backend="torch", device=card.PAIR).fit(big, "minutes")
        assert rmse(model.predict_interval(test[:50], 0.8), expected) < 0.01 * big.minutes.std()


@pytest.mark.parametrize("devices", [[card.NAME, "cpu"], ["cpu", card.NAME]], ids=str)
def test_a_list_of_devices_may_have_the_host_among_them(devices, train, test):
    options = SMALL | {
        "posterior": "vecchia",
        "solver": "nystrom",
        "features": ["km", "rain"],
        "backend": "torch",
    }
    expected = (
        RFMGPRegressor(**options, device="cpu")
        .fit(train[:250], "minutes")
        .predict_interval(test[:50], 0.8)
    )
    with card.emulated():
        model = RFMGPRegressor(**options, device=devices).fit(train[:250], "minutes")
        assert rmse(model.predict_interval(test[:50], 0.8), expected) < 0.01 * train.minutes.std()


def test_one_thread_alone_makes_the_first_call_into_each_cards_linear_algebra(monkeypatch):
    """As torch's lazy loading does, this fails if a second thread arrives before the first call has ended."""
    first = threading.Lock()
    loaded = threading.Event()
    factorise = torch.linalg.cholesky_ex

    def lazily_loaded(matrix):
        if not loaded.is_set():
            assert first.acquire(blocking=False), "lazy wrapper should be called at most once"
            time.sleep(0.2)
            loaded.set()
        return factorise(matrix)

    def solve(_):
        ones = torch.ones(2, 3).double()
        return solve_local(
            Products("laplace", "torch", tuple(card.PAIR)), normal(2, 3, 1, seed=0), ones, ones
        ).mean

    _found.cache_clear()
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lazily_loaded)
    with card.emulated(), ThreadPoolExecutor(2) as pool:
        assert torch.equal(*pool.map(solve, range(2)))


def test_two_devices_both_get_work_at_the_same_time(model, test, monkeypatch):
    meeting = threading.Barrier(2, timeout=60)
    shares = []
    over_rows = TorchProducts.over_rows

    def after_meeting(self, work, n, pairs_per_row):
        meeting.wait()  # which only returns once the other device is here too
        shares.append(n)
        return over_rows(self, work, n, pairs_per_row)

    monkeypatch.setattr(TorchProducts, "over_rows", after_meeting)
    both = copy.copy(model).set_params(backend="torch", device=["cpu:0", "cpu:1"])
    np.testing.assert_allclose(
        both.predict_interval(test[:1_000]), model.predict_interval(test[:1_000]), rtol=1e-6
    )
    assert shares[:2] == [500, 500]


def test_a_fit_on_two_devices_is_the_fit_on_one(train, test):
    options = PLAIN | {
        "refine": True,
        "posterior": "vecchia",
        "backend": "torch",
        "n_neighbours": 12,
    }
    one, two = (
        RFMGPRegressor(**options, device=["cpu"] * count).fit(train[:400], "minutes")
        for count in (1, 2)
    )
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

    expected = predictions()
    switches = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    try:
        if interface == "old":
            torch.set_float32_matmul_precision("medium")
        else:
            switches[0].fp32_precision = "tf32"
            switches[1].fp32_precision = "bf16"
        with torch.autocast(where):
            np.testing.assert_allclose(predictions(), expected, rtol=0 if where == "cpu" else 1e-4)
        assert [switch.fp32_precision for switch in switches] == ["tf32", "bf16"]
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=needs_cuda) for name in ("auto", "torch", "keops")]
)
@pytest.mark.parametrize("kernel", oracles.PROFILES)
@pytest.mark.filterwarnings("ignore:Falling back")
def test_products_on_cuda(backend, kernel):
    x = normal(900, 8, seed=0, dtype=torch.float32) / 3
    v = normal(900, 1, seed=1, dtype=torch.float32)
    try:
        out = kernel_matmul(x.cuda(), x.cuda(), v.cuda(), kernel, backend)
    except KeopsError as error:
        pytest.skip(str(error))
    assert out.is_cuda
    assert relative_error(out.cpu(), oracles.kernel(kernel, x, x) @ v.double()) < 1e-5
