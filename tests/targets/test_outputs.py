"""Several outputs: each as good as alone, and all of them covered at once."""

import copy

import numpy as np
import pytest
from sklearn.exceptions import DataConversionWarning

from scalerfm import RFMGPRegressor, RFMRegressor
from synthetic import ENGINE_OUTPUTS as OUTPUTS
from synthetic import PLAIN, QUICK, engines, rmse

TRAIN, _ = engines(3_000, seed=0)
TEST, TRUTH = engines(3_000, seed=1)
FEATURES = ["load", "speed", "junk"]
Y = TEST[OUTPUTS].to_numpy()
NOISE = np.array([0.1, 20, 0.003])
OPTIONS = QUICK | {"posterior": "vecchia", "calibration_fraction": 0.3}


@pytest.fixture(scope="module")
def together():
    return RFMGPRegressor(**OPTIONS).fit(TRAIN, OUTPUTS)


def errors(model):
    """Of each output from its true mean, over its noise's sd."""
    return np.sqrt(np.mean((model.predict(TEST) - TRUTH) ** 2, 0)) / NOISE


def inside(intervals):
    return (intervals[..., 0] <= Y) & (intervals[..., 1] >= Y)


def test_each_output_has_its_own_scale_noise_and_calibration(together):
    assert together._model.sharing == (0, 1, 2)
    assert list(together.output_names_) == OUTPUTS
    assert errors(together).max() < 0.4
    np.testing.assert_allclose(together.predict(TEST, return_std=True)[1].mean(0), NOISE, rtol=0.15)
    assert inside(together.predict_interval(TEST, 0.9)).mean(0) == pytest.approx(0.9, abs=0.035)


def test_an_output_scores_as_it_would_alone(together):
    alone = RFMGPRegressor(**OPTIONS, features=FEATURES).fit(TRAIN, "heat").evaluate(TEST)
    assert together.evaluate(TEST)["heat"].interval_score < 1.03 * alone.interval_score


def test_joint_intervals_cover_a_whole_row(together):
    assert inside(together.predict_interval(TEST, 0.8)).all(1).mean() < 0.6
    reached = inside(together.predict_interval(TEST, 0.8, joint=True)).all(1).mean()
    assert reached == pytest.approx(0.8, abs=0.045)
    assert together.evaluate(TEST, coverage=0.8).joint_coverage == pytest.approx(reached)


def test_outputs_that_err_together_need_no_wider_joint_intervals():
    table = TRAIN[:1_200].assign(heat=lambda rows: 3 * rows.wear)
    model = RFMGPRegressor(**OPTIONS, features=FEATURES).fit(table, ["wear", "heat"])
    each, joint = (
        np.diff(model.predict_interval(TEST, 0.8, joint=j)).mean() for j in (False, True)
    )
    assert joint == pytest.approx(each, rel=0.05)


def test_the_shared_solve_gives_what_each_output_gives_by_itself(together):
    rows = TEST[:50]
    intervals = together.predict_interval(rows)
    slopes = together.predict_gradient(rows).to_pandas().set_index("output")
    table = together.predict_table(rows)
    for place, name in enumerate(OUTPUTS):
        alone = together.output(name)
        np.testing.assert_allclose(alone.predict_interval(rows), intervals[:, place], rtol=1e-7)
        np.testing.assert_allclose(alone.predict_gradient(rows).to_pandas(), slopes.loc[name])
        np.testing.assert_array_equal(table[f"lower of {name}"], intervals[:, place, 0])
    explanation = together.explain(rows[:3], n_background=4)
    total = explanation.values.sum(1) + explanation.base_values
    np.testing.assert_allclose(total, together.predict(rows[:3]), rtol=1e-6)


@pytest.mark.parametrize(
    "estimator",
    [
        RFMGPRegressor(**OPTIONS),
        RFMGPRegressor(**PLAIN, posterior="nystrom"),
        RFMRegressor(**QUICK),
    ],
    ids=["vecchia", "nystrom", "points"],
)
@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")  # of the leak, at a high load
def test_rows_that_lack_an_output_teach_the_others(estimator):
    """Heat is known on a tenth of the rows. Those that lack a leak are all that show a high load."""
    table = TRAIN.assign(heat=TRAIN.heat[::10], leak=TRAIN.leak.where(TRAIN.load < 1))
    model = estimator.fit(table, OUTPUTS)
    predicted = model.predict(TEST)
    high = TEST.load > 1
    assert rmse(predicted[high, 0], TRUTH[high, 0]) < 0.6 * NOISE[0]
    assert rmse(predicted[:, 1], TRUTH[:, 1]) < NOISE[1]
    assert rmse(predicted[~high, 2], TRUTH[~high, 2]) < 0.5 * NOISE[2]


def test_one_column_of_values_is_one_output():
    x, y = TRAIN[FEATURES][:200], TRAIN[["wear"]][:200].to_numpy()
    with pytest.warns(DataConversionWarning):
        column = RFMGPRegressor(**PLAIN).fit(x, y)
    flat = RFMGPRegressor(**PLAIN).fit(x, y[:, 0])
    np.testing.assert_array_equal(column.predict(TEST[:9]), flat.predict(TEST[:9]), strict=True)


def test_added_rows_move_only_the_outputs_that_they_have(together):
    news = TEST[:600].assign(wear=TEST.wear + 1, heat=np.nan)
    with pytest.warns(UserWarning, match="'wear' has jumped"):
        shift = copy.copy(together).update(news).predict(news) - together.predict(news)
        alone = together.output("wear").update(news).predict(news)
    np.testing.assert_allclose(shift[:, 0], alone - together.predict(news)[:, 0], atol=1e-6)
    assert shift[:, 0].min() > 0
    assert abs(shift[:, 1].mean()) < 0.1 * NOISE[1]


def test_what_needs_one_output_says_how_to_get_it(together):
    with pytest.raises(ValueError, match=r"\.output\("):
        together.predict(TEST[:3], return_cov=True)
    with pytest.raises(ValueError, match="no output 'oil'"):
        together.output("oil")
    with pytest.raises(ValueError, match=r"y has 1 output.*fitted to 3"):
        together.evaluate(TEST, "wear")
    with pytest.raises(ValueError, match="'leak'"):
        RFMGPRegressor(**PLAIN).fit(TRAIN[:100].assign(leak=np.nan), OUTPUTS)
