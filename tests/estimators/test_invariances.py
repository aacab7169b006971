"""What must not change a default model, and what its methods must agree on.

Splits and samples go by a row's position, so two such models are not equal to the last digit. They
are held to differ by less than either one's error from the truth would allow.
"""

import numpy as np
import pytest

from scalerfm import RFMGPRegressor
from synthetic import rising_noise, rmse, wave

X_TEST, _, TRUE_MEAN, _ = wave(1_000, seed=9, noise=rising_noise)
LEVELS = np.array([0.03, 0.2, 0.5, 0.8, 0.97])


@pytest.fixture(scope="module", params=[(350, 1), (2_500, 2)], ids=["short", "long"])
def fitted(request):
    n, seed = request.param
    x, y, *_ = wave(n, seed, rising_noise)
    return x, y, RFMGPRegressor(random_state=0).fit(x, y)


def assert_alike(model, expected, x_test=X_TEST):
    error = rmse(expected.predict(X_TEST), TRUE_MEAN)
    assert rmse(model.predict(x_test), expected.predict(X_TEST)) < error
    width = np.diff(expected.predict_interval(X_TEST, 0.8)).mean()
    assert np.diff(model.predict_interval(x_test, 0.8)).mean() == pytest.approx(width, rel=0.15)


def test_the_order_of_the_rows_does_not_matter(fitted):
    x, y, model = fitted
    order = y.argsort()
    assert_alike(RFMGPRegressor(random_state=0).fit(x[order], y[order]), model)


def test_the_units_of_a_column_do_not_matter(fitted):
    x, y, model = fitted

    def converted(x):
        return x * [1e6, 1e-4, 1.8] + [0, 0, 3e4]

    assert_alike(RFMGPRegressor(random_state=0).fit(converted(x), y), model, converted(X_TEST))


def test_a_weight_of_zero_acts_as_no_row(fitted):
    """Rows that come last move no other row's position, so here the models are equal."""
    x, y, model = fitted
    weight = np.r_[np.ones(len(y)), np.zeros(len(y))]
    spoiled = RFMGPRegressor(random_state=0).fit(np.r_[x, 3 * x], np.r_[y, 50 - y], weight)
    np.testing.assert_allclose(spoiled.predict_interval(X_TEST), model.predict_interval(X_TEST))


def test_the_mean_lies_within_a_wide_interval(fitted):
    *_, model = fitted
    near_and_far = np.r_[X_TEST, 4 * X_TEST[:15]]
    lower, upper = model.predict_interval(near_and_far, 0.9).T
    mean = model.predict(near_and_far)
    assert ((lower < mean) & (mean < upper)).all()


def test_the_cdf_undoes_the_quantiles(fitted):
    *_, model = fitted
    quantiles = model.predict_quantiles(X_TEST, LEVELS)
    for level, own in zip(LEVELS, quantiles.T, strict=True):
        one_rank = 1 / model.n_calibration_rows_
        np.testing.assert_allclose(model.predict_cdf(X_TEST, own), level, atol=one_rank)
