"""`effort` sets only what the user has not set, and never touches the guarantee."""

import numpy as np
import pytest

from scalerfm import RFMGPRegressor, RFMRegressor, load
from scalerfm._cli import main
from scalerfm._estimators.parameters import fit_options
from synthetic import BALANCED, covered, rising_noise, wave

pytestmark = pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")

EFFORTS = ["fast", "balanced", "best"]


def options(**parameters):
    return fit_options(RFMGPRegressor(**parameters).get_params(), "RFMGPRegressor")


@pytest.mark.parametrize("effort", EFFORTS)
def test_a_parameter_that_is_set_wins_even_if_it_is_another_efforts_value(effort):
    chosen = options(effort=effort, n_rounds=5, n_neighbours=64, max_round_rows=None, trees=True)
    assert chosen.metric.n_rounds == 5
    assert chosen.posterior.n_neighbours == 64
    assert chosen.metric.max_rows is None
    assert chosen.posterior.trees.always
    assert options(effort=effort, trees=False).posterior.trees is None


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_each_effort_keeps_the_guarantee(effort):
    x, y, *_ = wave(2_500, seed=0, noise=rising_noise)
    model = RFMGPRegressor(**BALANCED, effort=effort, n_neighbours=12, calibration_fraction=0.4)
    model.fit(x, y)
    x, y, *_ = wave(4_000, seed=1, noise=rising_noise)
    sd = np.sqrt(0.09 * (1 / model.n_calibration_rows_ + 1 / len(y)))
    assert abs(covered(model.predict_interval(x, 0.9), y).mean() - 0.9) < 3 * sd


@pytest.mark.parametrize("estimator", [RFMGPRegressor, RFMRegressor])
def test_the_plan_takes_longer_for_more_effort(estimator, big):
    fast, balanced, best = (
        estimator(effort=effort).plan(big, "minutes").seconds for effort in EFFORTS
    )
    assert 2 * fast < balanced < best / 1.5


def test_the_command_takes_an_effort_and_turns_trees_off(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train[:2_100].to_parquet("train.parquet")
    line = "fit train.parquet --target minutes --out model --effort fast --no-trees"
    assert main(line.split()) == 0
    assert load("model").effort == "fast"
    assert load("model").trees is False


def test_an_unknown_effort_is_refused(train):
    with pytest.raises(
        ValueError, match=r"effort='quick' is not valid.*'fast', 'balanced', 'best'"
    ):
        RFMGPRegressor(effort="quick").fit(train, "minutes")
