"""Misuse is noticed, and ordinary use is not refused."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV

from scalerfm import RFMGPRegressor, RFMRegressor
from synthetic import PLAIN, wave

WEEK = [
    "7d",
    "7D",
    "7 days",
    "1w",
    "1 week",
    "168h",
    "6d 24h",
    "6d23h60m",
    "P7D",
    "P6DT24H",
    "7 days 00:00:00",
]
WEEK += ["604800", datetime.timedelta(7), pd.Timedelta("7D"), np.timedelta64(7, "D")]


@pytest.mark.parametrize("horizon", WEEK)
def test_the_usual_spellings_of_a_horizon(horizon):
    options, _ = RFMGPRegressor(order_by="start", horizon=horizon)._configuration()
    assert options.split.horizon == 604_800


@pytest.mark.parametrize(
    "horizon", ["1M", "1 month", "-7d", "0d", "soon", "P1Y", "nan", np.timedelta64(1, "M")]
)
def test_a_horizon_without_a_fixed_length_is_refused(horizon, train):
    with pytest.raises(ValueError, match=r"horizon=.* is not valid.*'7d'"):
        RFMGPRegressor(order_by="start", horizon=horizon).fit(train, "minutes")


def test_a_duration_needs_a_time(train):
    with pytest.raises(ValueError, match="order_by='km' has type double"):
        RFMGPRegressor(order_by="km", horizon="7d").fit(train, "minutes")


def test_an_uncalibrated_model_gives_its_normal_intervals_and_says_so_once():
    x, y, *_ = wave(600, seed=0)
    parameters = PLAIN | {"calibration": "residual", "calibration_fraction": 0}
    model = RFMGPRegressor(**parameters).fit(x[:300], y[:300])
    mean, std = model.predict(x[300:], return_std=True)
    with pytest.warns(UserWarning, match="not calibrated yet.*no guarantee"):
        intervals = model.predict_interval(x[300:])
    np.testing.assert_allclose(
        intervals, mean[:, None] + std[:, None] * [-1.959964, 1.959964], atol=1e-6
    )
    model.predict_interval(x[300:])
    widths = np.diff(model.calibrate(x[300:], y[300:]).predict_interval(x))
    assert np.ptp(widths) < 1e-9


@pytest.mark.parametrize("form", ["pandas", "polars", "arrow", "parquet", "csv"])
def test_a_batch_of_no_rows_gives_an_empty_result(form, model, test, tmp_path):
    empty = test[:0]
    empty.to_parquet(tmp_path / "empty.parquet")
    empty.to_csv(tmp_path / "empty.csv", index=False)
    in_memory = {"pandas": empty, "polars": pl.from_pandas(empty), "arrow": pa.table(empty)}
    data = in_memory.get(form, tmp_path / f"empty.{form}")

    assert model.predict(data).shape == model.predict_cdf(data, "minutes").shape == (0,)
    assert [each.shape for each in model.predict(data, return_std=True)] == [(0,), (0,)]
    assert model.predict(data, return_cov=True)[1].shape == (0, 0)
    assert model.predict_interval(data).shape == model.sample_y(data, 2).shape == (0, 2)
    assert model.encode(data).shape == (0, len(model.encoded_feature_names_))
    schema = model.predict_table(test[:1], quantiles=[0.5]).schema
    assert model.predict_table(data, quantiles=[0.5]) == schema.empty_table()
    model.predict_parquet(data, tmp_path / "out.parquet", keep=["km"])
    assert list(pd.read_parquet(tmp_path / "out.parquet")) == [
        "km",
        "mean",
        "std",
        "lower",
        "upper",
        "extrapolating",
    ]


def test_a_point_model_takes_no_rows_too():
    x, y, *_ = wave(50, seed=0)
    assert RFMRegressor(n_rounds=0).fit(x, y).predict(x[:0]).shape == (0,)


def test_a_categorical_target_is_regressed_on_with_a_warning():
    x, y, *_ = wave(50, seed=0)
    table = pd.DataFrame({"x": x[:, 0], "grade": pd.Categorical(y.round().astype(int))})
    for data, target in (table, "grade"), (x, table.grade):
        with pytest.warns(UserWarning, match="is categorical.*as numbers"):
            RFMRegressor(n_rounds=0).fit(data, target)
    with pytest.warns(UserWarning, match="'grade' is categorical"):
        RFMRegressor(n_rounds=0, categorical_features=["grade"]).fit(
            table.astype({"grade": int}), "grade"
        )


def test_routed_weights_survive_a_search():
    x, y, *_ = wave(120, seed=0)
    weight = (np.arange(120) % 2).astype(float)
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = (
            RFMRegressor(n_rounds=0)
            .set_fit_request(sample_weight=True)
            .set_score_request(sample_weight=True)
        )
        search = GridSearchCV(estimator, {"kernel": ["laplace"]}, cv=2)
        search.fit(x, np.where(weight, y, 100), sample_weight=weight)
    assert search.predict(x).max() < 5
