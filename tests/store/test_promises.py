"""What earlier releases offered still holds: their interface, their saved models and their pickles."""

import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import interface
from saved.write import TABLES, answers
from scalerfm import Report, RFMGPRegressor, RFMRegressor, load
from scalerfm._estimators.effort import with_effort
from scalerfm._store import FORMAT
from scalerfm._store.tags import RECORDS
from synthetic import trips

pytestmark = pytest.mark.filterwarnings("ignore:.*seldom or never seen")  # one row is meant to be

SAVED = Path(__file__).parents[1] / "saved"
# Each with the first format that has it.
GPS = {"exact": 1, "iterative": 1, "nystrom": 1, "vecchia": 1, "blend": 4, "forecast": 4}
SINCE_6 = "masses", "counts", "entities", "without rows", "classes without rows"

every_format = pytest.mark.parametrize("version", range(1, FORMAT + 1))
saved_or_pickled = pytest.mark.parametrize("pickled", [False, True], ids=["saved", "pickled"])
# GPyTorch's import says so.
with_gpytorch = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def in_every_format(models):
    kept = [
        (version, name) for name, first in models.items() for version in range(first, FORMAT + 1)
    ]
    return pytest.mark.parametrize(("version", "name"), kept)


def fixture(version, pickled, name):
    """What was kept under this name, and a table with the predictions that were made then."""
    folder = SAVED / (f"format-{version}-pickles" if pickled else f"format-{version}")
    kept = (
        pickle.loads((folder / f"{name}.pickle").read_bytes()) if pickled else load(folder / name)
    )
    return kept, pd.read_parquet(folder / "expected.parquet")


@with_gpytorch
def test_nothing_has_left_the_interface():
    released = {
        fact for file in SAVED.glob("interface-*.txt") for fact in file.read_text().splitlines()
    }
    assert "scalerfm.RFMGPRegressor.fit takes groups in place 3" in released
    assert released - set(interface.facts()) == set()


def test_the_models_of_todays_format_hold_every_kind_of_record():
    def kept_in(version):
        files = SAVED.glob(f"format-{version}/*/model.json")
        return set(re.findall(r'"record": "(.+?)"', "".join(file.read_text() for file in files)))

    no_longer_fitted = {"vecchia posterior"}
    assert no_longer_fitted <= kept_in(5)
    only_in_checkpoints = {"metric", "round", "refined metric", "several targets", "class target"}
    only_in_checkpoints |= {"out of fold"}
    assert set(RECORDS) - kept_in(FORMAT) == only_in_checkpoints | no_longer_fitted


@saved_or_pickled
@in_every_format(GPS | {"point": 1})
def test_models_from_every_format_still_predict_the_same(version, pickled, name):
    model, table = fixture(version, pickled, name)
    assert type(model) is (RFMRegressor if name == "point" else RFMGPRegressor)
    assert model.get_params()["n_centres"] == 20
    np.testing.assert_allclose(model.predict(table), table[f"{name} mean"], rtol=1e-6)
    if name != "point":
        actual = np.c_[model.predict(table, return_std=True)[1], model.predict_interval(table, 0.8)]
        np.testing.assert_allclose(
            actual, table[[f"{name} {part}" for part in ("std", "lower", "upper")]], rtol=1e-5
        )


@saved_or_pickled
@in_every_format(GPS)
def test_models_from_every_format_can_be_updated_calibrated_and_kept_again(
    version, pickled, name, tmp_path
):
    model, _ = fixture(version, pickled, name)
    later = trips(60, seed=4).assign(minutes=lambda table: table.minutes + 8)
    error_before = np.mean(later.minutes - model.predict(later))
    with pytest.warns(UserWarning, match="has jumped|no longer holds"):
        model.update(later)
    assert np.mean(later.minutes - model.predict(later)) < error_before - 0.5

    model.calibrate(trips(100, seed=5)).save(tmp_path)
    assert model.n_calibration_rows_ == 100
    for again in load(tmp_path), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(again.predict_interval(later), model.predict_interval(later))


@saved_or_pickled
@in_every_format(dict.fromkeys(TABLES, 5) | dict.fromkeys(SINCE_6, 6))
def test_models_of_other_targets_from_every_format_still_predict_the_same(version, pickled, name):
    model, _ = fixture(version, pickled, name)
    table = pd.read_parquet(SAVED / f"format-{version}" / f"{name}.parquet")
    pd.testing.assert_frame_equal(answers(model, table), table.filter(like="expected "), rtol=1e-5)
    if pickled and name in ("classes", "outputs"):
        report, _ = fixture(version, pickled, f"report on {name}")
        assert str(report) == str(model.evaluate(table))


@with_gpytorch
@every_format
def test_other_pickled_results_open(version):
    results, table = fixture(version, True, "results")
    model, _ = fixture(version, True, "exact")
    then, now = results["unfitted"], RFMGPRegressor(kernel="rbf")
    if version < 4:  # whose defaults were numbers, of which this one has changed since
        now.set_params(max_refine_rows=2_000_000)
    assert with_effort(then.get_params()) == with_effort(now.get_params())
    assert isinstance(results["report"], Report)
    assert results["report"].rmse == pytest.approx(model.evaluate(table).rmse)
    assert sum(
        subset["rows"] for subset in results["report"].to_dict()["by_group"].values()
    ) == len(table)
    assert "posterior    exact" in str(results["plan"])
    assert results["solves"] == model.solves_
    torch.testing.assert_close(results["gp"].inputs(table), results["gp inputs"])
