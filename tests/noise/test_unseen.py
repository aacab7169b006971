"""What the model has never seen widens the interval."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from scalerfm import ExtrapolationWarning, RFMGPRegressor, load
from synthetic import BALANCED, PLAIN, covered

KINDS = {
    "vecchia": (2_500, BALANCED),
    "cross-fitted": (300, PLAIN | {"calibration_fraction": "auto"}),
    "residual": (2_500, PLAIN | {"posterior": "nystrom", "calibration": "residual"}),
    "uncalibrated": (400, PLAIN | {"calibration": None}),
}


def shops(n, seed, n_shops=8):
    rng = np.random.default_rng(seed)
    x, z, junk, noise = rng.normal(size=(4, n))
    shop = rng.integers(n_shops, size=n)
    day = rng.uniform(0, 10, n)
    columns = {"x": x, "z": z, "junk": junk, "shop": [f"s{each}" for each in shop]}
    columns["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(day.round(), "D")
    columns["till"] = rng.choice(["a", "b", "c"], n)
    return pd.DataFrame(columns).assign(
        y=3 * x + z + 2 * np.sin(7.0 * shop) + 0.4 * day + 0.4 * noise
    )


@pytest.fixture(scope="module", params=KINDS)
def model(request):
    n, parameters = KINDS[request.param]
    return RFMGPRegressor(**parameters).fit(shops(n, seed=0), "y")


@pytest.fixture(scope="module")
def test():
    return shops(600, seed=1)


def without_widening(model):
    plain = copy.copy(model)
    plain._model = model._model.with_heads([replace(model._head, unseen=None)])
    return plain


def predicted(model, table):
    """With the one warning that it must give."""
    with pytest.warns(ExtrapolationWarning) as caught:
        result = model.predict_table(table).to_pandas()
    (warning,) = caught
    return result, str(warning.message)


@pytest.mark.parametrize(
    "changes",
    [{"x": np.nan}, {"x": None, "z": np.nan}, {"when": pd.NaT}, {"shop": "S1"}, {"shop": None}],
    ids=str,
)
def test_such_rows_are_covered_flagged_and_counted(model, test, changes):
    result, message = predicted(model, test.assign(**changes))
    assert covered(result[["lower", "upper"]].to_numpy(), test.y).mean() >= 0.9
    assert result.extrapolating.all()
    assert all(f"600 in column {name!r}" in message for name in changes)
    assert 0.6 < np.std(test.y - result["mean"]) / result["std"].mean() < 1.25


def test_complete_rows_do_not_change(model, test):
    result, message = predicted(model, test.assign(x=test.x.where(test.index >= 7)))
    assert "7 of 600 rows" in message
    plain = without_widening(model)
    pd.testing.assert_frame_equal(result[7:], plain.predict_table(test).to_pandas()[7:], rtol=1e-9)


def test_an_unimportant_column_widens_nothing(model, test):
    lacking = test.assign(junk=np.nan, till="new")
    intervals = model.predict_interval(lacking)
    np.testing.assert_array_equal(intervals, without_widening(model).predict_interval(lacking))
    assert np.diff(intervals).mean() < 1.1 * np.diff(model.predict_interval(test)).mean()


@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
def test_every_kind_of_prediction_widens_alike_also_after_loading(model, test, tmp_path):
    model.save(tmp_path)
    loaded = load(tmp_path)
    lacking = test[:20].assign(x=np.nan)
    upper = loaded.predict_quantiles(lacking, [0.9])[:, 0]
    np.testing.assert_array_equal(upper, model.predict_interval(lacking, 0.8)[:, 1])
    np.testing.assert_allclose(loaded.predict_cdf(lacking, upper), 0.9)
    assert (loaded.sample_y(lacking, 2_000) <= upper[:, None]).mean() == pytest.approx(
        0.9, abs=0.025
    )
    assert (loaded.predict(lacking, return_std=True, include_noise=False)[1] > 2).all()


def test_many_levels_rare_nulls_and_columns_that_fail_together(test):
    def table(n, seed):
        rows = shops(n, seed, n_shops=60)
        return rows.assign(twin=rows.x + 0.05 * rows.junk)

    train = table(2_500, seed=0)
    train.loc[:1, "z"] = np.nan
    model = RFMGPRegressor(**PLAIN).fit(train, "y")
    test = table(600, seed=1)
    for changes in {"shop": "other"}, {"z": np.nan}, {"x": np.nan, "twin": np.nan}:
        result, _ = predicted(model, test.assign(**changes))
        assert covered(result[["lower", "upper"]].to_numpy(), test.y).mean() >= 0.9


def test_nulls_that_are_common_in_training_are_an_ordinary_value():
    def table(seed):
        rows = shops(600, seed)
        return rows.assign(x=rows.x.where(rows.x < 1))

    model = RFMGPRegressor(**PLAIN).fit(table(seed=0), "y")
    test = table(seed=1)
    assert np.diff(model.predict_interval(test[test.x.isna()])).mean() < 6
