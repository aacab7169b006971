"""Under `device="auto"`, a card that fails costs one warning, and small work never reaches it."""

import copy
import pickle

import numpy as np
import pytest
import torch

import card
import scalerfm
from scalerfm import RFMGPClassifier, RFMGPRegressor, RFMRegressor
from scalerfm._posteriors import choice
from scalerfm_solvers._kernels import SMALL_ROWS
from scalerfm_solvers._machine import is_card_error
from scalerfm_solvers._machine.card_memory import CardMemoryError
from synthetic import PLAIN, WITH_TREES, trips

ROWS = SMALL_ROWS + 100
CHEAP = {"n_centres": 30, "n_rounds": 1, "n_neighbours": 8, "features": ["km", "rain"]}
EVERY_STAGE = WITH_TREES | CHEAP | {"backend": "torch"}
STAGES = [
    "Encoding",
    "Learning the metric",
    "Refining",
    "Fitting the likelihood",
    "Fitting the centres",
    "Indexing",
    "Tuning",
    "Learning the scales",
    "Learning the spread",
    "Calibrating",
]

pytestmark = pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")


@pytest.fixture(scope="module")
def table():
    return trips(ROWS, seed=0)


@pytest.fixture(scope="module")
def later():
    return trips(ROWS, seed=1)


@pytest.fixture(scope="module")
def on_cores(table):
    return RFMGPRegressor(**EVERY_STAGE, device="cpu").fit(table, "minutes")


def assert_is(model, expected, later):
    own = copy.copy(model).set_params(device="cpu")
    queries = later[:50]
    np.testing.assert_array_equal(own.predict_interval(queries), expected.predict_interval(queries))


def failures(caught):
    return [str(each.message) for each in caught if "GPU failed" in str(each.message)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a build of torch that has no card")
def test_a_card_that_torch_reports_and_cannot_use_costs_one_warning(table, later, monkeypatch):
    options = PLAIN | CHEAP
    expected = RFMGPRegressor(**options, device="cpu").fit(table, "minutes")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with card.reporting("cuda"):
        with pytest.warns(UserWarning, match="GPU failed.*(CUDA|NVIDIA)") as caught:
            model = RFMGPRegressor(**options).fit(table, "minutes")
            predictions = model.predict(later)
        with pytest.raises(ValueError, match="device='cuda' cannot be used"):
            RFMGPRegressor(**options, device="cuda").fit(table, "minutes")
    assert len(failures(caught)) == 1
    np.testing.assert_array_equal(predictions, expected.predict(later))


@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_in_any_stage_gives_the_cores_model(stage, table, later, on_cores):
    with card.emulated(fails_in=stage, as_auto=True), pytest.warns(UserWarning) as caught:
        model = RFMGPRegressor(**EVERY_STAGE).fit(table, "minutes")
    assert len(caught) == 1
    assert card.FAILURE in failures(caught)[0]
    assert_is(model, on_cores, later)


def test_a_card_that_is_named_raises(table):
    with card.emulated(fails_in="Refining"), pytest.raises(RuntimeError, match=card.FAILURE):
        RFMGPRegressor(**EVERY_STAGE, device=card.NAME).fit(table, "minutes")


def test_a_full_card_is_left_alone_until_the_next_fit(table, later):
    model = RFMRegressor(n_centres=30, n_rounds=0, backend="torch", random_state=0)
    with card.emulated(largest=1_000, as_auto=True) as ledger:
        with pytest.warns(UserWarning, match="GPU failed.*Tried to allocate"):
            model.fit(table, "minutes")
        ledger.largest = np.inf
        before = ledger.total
        model.predict(later)
        assert ledger.total == before
        model.fit(table, "minutes")
        assert (ledger.total - before)["operations"] > 100


@pytest.mark.parametrize("error", [RuntimeError("a fault of ours"), MemoryError(), KeyError(0)])
def test_an_error_on_the_host_is_not_hidden(error, table, monkeypatch):
    calls = []

    def faulty(*_, **__):
        calls.append(1)
        raise error

    monkeypatch.setattr(choice, "refine", faulty)
    with card.emulated(as_auto=True), pytest.raises(type(error)):
        RFMGPRegressor(**EVERY_STAGE).fit(table, "minutes")
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("error", "of_the_card"),
    [
        (RuntimeError("CUDA error: no kernel image is available for execution"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"), True),
        (RuntimeError("CUDA driver error: unknown error"), True),
        (RuntimeError("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR"), True),
        (torch.cuda.OutOfMemoryError("Tried to allocate 2 GiB"), True),
        (CardMemoryError("The card has too little memory."), True),
        (ValueError("CUDA error is not a level of the column 'fault'"), False),
        (RuntimeError("Expected all tensors to be on the same device, cuda:0 and cpu"), False),
        (torch.linalg.LinAlgError("The input is not positive-definite"), False),
    ],
)
def test_a_cards_errors_are_told_from_others_after_a_trip_from_a_worker(error, of_the_card):
    assert is_card_error(pickle.loads(pickle.dumps(error))) == of_the_card


USES = {
    "predict": lambda model, rows: model.predict_interval(rows),
    "joint": lambda model, rows: model.predict(rows, return_cov=True)[1],
    "evaluate": lambda model, rows: model.evaluate(rows).interval_score,
    "calibrate": lambda model, rows: model.calibrate(rows).predict_interval(rows[:9]),
    "update": lambda model, rows: model.update(rows).predict_interval(rows[:9]),
    "observe": lambda model, rows: model.observe(rows).predict_interval(rows[:9]),
    "explain": lambda model, rows: model.explain(rows[:20]).values,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_loaded_model_goes_on_with_the_cores(use, on_cores, later, tmp_path):
    on_cores.save(tmp_path / "model")
    loaded = scalerfm.load(tmp_path / "model").set_params(device="auto", backend="torch")
    with card.emulated(as_auto=True) as ledger, pytest.warns(UserWarning) as caught:
        loaded.predict(later)
        assert ledger.total["operations"] > 50
        ledger.broken = True
        actual = use(loaded, later)
    assert len(failures(caught)) == 1
    np.testing.assert_array_equal(actual, use(copy.copy(on_cores), later))


def test_small_work_never_reaches_the_card(table, later, on_cores):
    options = PLAIN | CHEAP | {"backend": "torch"}
    small = table[:300]
    with card.emulated(as_auto=True) as ledger:
        RFMGPRegressor(**options).fit(small, "minutes").update(later[:10]).predict(later[:1])
        RFMGPClassifier(**CHEAP, effort="fast", backend="torch").fit(small, "vehicle")
        model = copy.copy(on_cores).set_params(device="auto")
        model.predict_interval(later[:SMALL_ROWS])
        assert not ledger.total
        model.predict_interval(later[: SMALL_ROWS + 1])
        assert ledger.total["operations"] > 100


def test_one_row_of_a_large_exact_posterior_is_not_small_work(table, later):
    options = PLAIN | CHEAP | {"n_rounds": 0, "calibration_fraction": 0.01, "backend": "torch"}
    model = RFMGPRegressor(**options, posterior="exact", device="cpu").fit(table, "minutes")
    with card.emulated(as_auto=True) as ledger:
        model.set_params(device="auto").predict(later[:1])
    assert ledger.total["operations"] > 10
