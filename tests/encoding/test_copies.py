"""Copies of rows neither leak between the parts of a split nor pass for held-out rows."""

import copy

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPRegressor, RFMRegressor
from synthetic import PLAIN, QUICK, covered, rmse, trips, wave


@pytest.mark.parametrize("estimator", [RFMRegressor(**QUICK), RFMGPRegressor(**PLAIN)])
@pytest.mark.filterwarnings("ignore:.*seldom or never seen")
def test_a_table_of_copies_gives_the_model_of_its_distinct_rows(estimator, train):
    distinct = train[:300]
    expected = estimator.fit(distinct, "minutes").predict(distinct)
    with pytest.warns(UserWarning, match="the 72,000 rows were merged into 300"):
        estimator.fit(pd.concat([distinct] * 240), "minutes")
    np.testing.assert_allclose(estimator.predict(distinct), expected)


def test_shuffled_copies_with_uneven_counts_fit_and_cover_new_rows():
    x, y, *_ = wave(600, seed=0)
    chosen = np.random.default_rng(0).integers(600, size=5_000)
    with pytest.warns(UserWarning, match="exact copies"):
        model = RFMGPRegressor(**PLAIN).fit(x[chosen], y[chosen])
    x, y, *_ = wave(1_000, seed=1)
    assert rmse(model.predict(x), y) < 0.125
    assert covered(model.predict_interval(x), y).mean() > 0.9


@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
def test_replicates_with_their_own_noise_do_not_choose_the_metric():
    x, _, mean, _ = wave(60, seed=0)
    y = np.tile(mean, 50) + 0.1 * np.random.default_rng(0).normal(size=3_000)
    model = RFMGPRegressor(**QUICK).fit(np.tile(x, (50, 1)), y)
    x, _, mean, _ = wave(500, seed=1)
    assert rmse(model.predict(x), mean) < 0.17


@pytest.mark.parametrize("target", ["a rule", "a rare count"])
def test_rows_that_repeat_by_chance_are_not_merged(target):
    rng = np.random.default_rng(0)
    x = np.c_[
        rng.integers(2, size=3_000), rng.integers(5 if target == "a rule" else 50, size=3_000)
    ]
    y = x[:, 0] * (x[:, 1] > 2) if target == "a rule" else rng.poisson(0.01, len(x))
    model = RFMGPRegressor(**QUICK).fit(x, y)
    assert model.n_calibration_rows_ == 300
    assert np.isfinite(model.predict_interval(x)).all()
    assert rmse(model.predict(x), y) < (1e-3 if target == "a rule" else 0.12)
    fresh = rng.permutation(len(x))[:500]
    model.evaluate(x[fresh], y[fresh])  # which are like any new rows, so there is no warning


@pytest.mark.parametrize(
    ("method", "message"), [("calibrate", "no guarantee"), ("evaluate", "flatter")]
)
def test_rows_that_were_fitted_to_are_noticed(method, message, model, train, test, tmp_path):
    call = getattr(copy.copy(model), method)
    call(test[:300])
    train[1_000:1_100].to_csv(tmp_path / "seen.csv", index=False)
    for seen, share in (tmp_path / "seen.csv", 100), (pd.concat([test[:300], train[:100]]), 25):
        with pytest.warns(
            UserWarning, match=f"About {share}% of these rows .* fitted to.*{message}"
        ):
            call(seen)


def test_rows_are_noticed_among_more_than_the_sketch_holds_and_after_an_update(big, big_model):
    with pytest.warns(UserWarning, match="About 100% of these rows"):
        big_model.evaluate(big[-200:])
    later = trips(200, seed=9)
    big_model.evaluate(later)
    with pytest.warns(UserWarning, match="About 100% of these rows"):
        copy.copy(big_model).update(later).evaluate(later)
