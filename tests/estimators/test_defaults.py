"""Each estimator with nothing set but its seed, on tables whose truth is known."""

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPClassifier, RFMGPRegressor, RFMRegressor
from synthetic import birds, covered, rising_noise, rmse, wave

X_TEST, Y_TEST, TRUE_MEAN, TRUE_SD = wave(4_000, seed=1, noise=rising_noise)


def sampling_error(level, n_calibration_rows):
    return np.sqrt(level * (1 - level) * (1 / n_calibration_rows + 1 / len(X_TEST)))


@pytest.mark.parametrize(
    ("n", "most_error", "most_width"), [(300, 0.2, 1.7), (3_000, 0.08, 1.2), (100_000, 0.04, 1.06)]
)
def test_the_regressor_is_accurate_covers_and_is_nearly_as_tight_as_the_truth(
    n, most_error, most_width
):
    x, y, *_ = wave(n, seed=0, noise=rising_noise)
    model = RFMGPRegressor(random_state=0).fit(x, y)
    assert rmse(model.predict(X_TEST), TRUE_MEAN) < most_error

    intervals = model.predict_interval(X_TEST)
    error = sampling_error(0.95, model.n_calibration_rows_)
    assert covered(intervals, Y_TEST).mean() == pytest.approx(0.95, abs=3 * error)
    assert np.diff(intervals).mean() < most_width * 2 * 1.96 * TRUE_SD.mean()


@pytest.mark.parametrize(("n", "most_error"), [(300, 0.2), (3_000, 0.1), (100_000, 0.04)])
def test_the_point_regressor_is_accurate(n, most_error):
    x, y, *_ = wave(n, seed=0, noise=rising_noise)
    assert rmse(RFMRegressor(random_state=0).fit(x, y).predict(X_TEST), TRUE_MEAN) < most_error


@pytest.mark.parametrize(("n", "most_error"), [(300, 0.13), (3_000, 0.065), (100_000, 0.02)])
def test_the_classifier_has_the_true_probabilities_and_sets_that_cover(n, most_error):
    model = RFMGPClassifier(random_state=0).fit(birds(n, seed=0)[0], "bird")
    test, truth = birds(len(X_TEST), seed=1)
    assert np.abs(model.predict_proba(test) - truth).mean() < most_error

    sets = model.predict_set(test)
    assert sets.any(1).all()
    error = sampling_error(0.95, model.n_calibration_rows_)
    assert (sets * truth).sum(1).mean() == pytest.approx(0.95, abs=3 * error)


def test_sets_hold_a_rare_class_that_is_predicted_well():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(14_000, 2))
    y = x[:, 0] + 0.05 * rng.normal(size=len(x)) > 1.9
    model = RFMGPClassifier(random_state=0).fit(x[:4_000], y[:4_000])
    rare = x[4_000:][y[4_000:]]
    assert model.predict_set(rare)[:, 1].mean() >= model.predict(rare).mean() > 0.85
    assert model.predict_table(rare)["set has True"].to_numpy().mean() > 0.85


def test_each_of_a_few_distinct_rows_gets_its_own_mean():
    """The values follow no pattern, so trees that have not seen one are of no use for it."""
    rng = np.random.default_rng(0)
    means = rng.normal(size=40)
    x = rng.integers(40, size=20_000)
    table = pd.DataFrame({"x": x, "y": means[x] + rng.normal(size=len(x))})
    model = RFMGPRegressor(random_state=0, trees=True).fit(table, "y")
    of_averages = rmse(table.groupby("x").y.mean(), means)
    assert rmse(model.predict(pd.DataFrame({"x": range(40)})), means) < 1.25 * of_averages
