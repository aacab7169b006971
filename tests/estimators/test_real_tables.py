"""The table that a user already has."""

import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from scalerfm import RFMGPRegressor, RFMRegressor
from scalerfm._encoding.outliers import _fences
from synthetic import PLAIN, QUICK, WITH_TREES, rmse, wave


def test_polars_eager_and_lazy(train, test):
    expected = RFMGPRegressor(**PLAIN).fit(train[:400], "minutes").predict(test)
    frame, queries = (
        pl.from_pandas(train).with_columns(pl.col("vehicle").cast(pl.Categorical)),
        pl.from_pandas(test),
    )
    for data, y in (
        (frame[:400].drop("minutes"), frame["minutes"][:400]),
        (frame.lazy().head(400), "minutes"),
    ):
        model = RFMGPRegressor(**PLAIN).fit(data, y)
        for each in queries, queries.lazy():
            np.testing.assert_array_equal(model.predict(each), expected)


@pytest.mark.filterwarnings("ignore:A column-vector y")
def test_tensors_and_memory_maps(tmp_path):
    x, y, *_ = wave(300, seed=0)
    np.save(tmp_path / "x.npy", x.astype(">f8"))
    expected = RFMRegressor(**QUICK).fit(x, y).predict(x)
    tensor, mapped = torch.tensor(x, requires_grad=True), np.load(tmp_path / "x.npy", mmap_mode="r")
    for data, target in (
        (tensor, torch.tensor(y[:, None], requires_grad=True)),
        (mapped, y[:, None]),
    ):
        np.testing.assert_array_equal(
            RFMRegressor(**QUICK).fit(data, target).predict(data), expected
        )


@pytest.mark.parametrize(
    "spell",
    [
        lambda v: pd.array(np.where(np.arange(len(v)) % 50, v, None), "Int64"),
        lambda v: pd.array(v, pd.ArrowDtype(pa.float32())),
        lambda v: [decimal.Decimal(int(each)) / 100 for each in v],
        lambda v: (pd.Timestamp("2020-01-01") + pd.to_timedelta(v, "D")).date,
        lambda v: pd.Timestamp("2020-01-01", tz="Asia/Kolkata") + pd.to_timedelta(v, "min"),
        lambda v: pd.to_timedelta(v, "ms"),
        lambda v: 1e9 + 1e-4 * v,
    ],
    ids=["nullable", "Arrow", "decimal", "date", "zoned", "duration", "near 1e9"],
)
@pytest.mark.filterwarnings("ignore:.*seldom or never seen")
def test_each_kind_of_column_is_learned_from(spell):
    values = np.random.default_rng(0).integers(400, size=500)
    frame, y = pd.DataFrame({"a": spell(values)}), np.sin(values / 40)
    error = RFMGPRegressor(**PLAIN).fit(frame[:400], y[:400]).predict(frame[400:]) - y[400:]
    assert np.quantile(np.abs(error), 0.9) < 0.03


def test_a_target_near_1e9_keeps_its_small_spread():
    (x, y, *_), (x_new, _, truth, _) = wave(400, seed=0), wave(200, seed=1)
    assert (
        rmse(RFMGPRegressor(**PLAIN).fit(x, 1e9 + y / 100).predict(x_new), 1e9 + truth / 100)
        < 0.001
    )


@pytest.mark.filterwarnings(
    "ignore::scalerfm.ExtrapolationWarning"
)  # a zone is rare in so few rows
def test_ids_and_free_text_are_left_out_with_a_warning(train, test):
    table = train[:300].assign(
        trip_id=np.arange(300), note=[f"note {i}" for i in range(300)], step=np.arange(300)
    )
    with pytest.warns(
        UserWarning, match="Left out 'trip_id', 'note': nearly every value is different"
    ):
        model = RFMGPRegressor(**PLAIN).fit(table, "minutes")
    assert list(model.feature_names_in_) == [*train.columns[:-1], "step"]
    assert model.predict(test[:5].assign(step=1)).shape == (5,)
    assert RFMRegressor(features=["km", "trip_id"]).fit(table, "minutes").n_features_in_ == 2
    with pytest.raises(ValueError, match="Every feature looks like an ID"):
        RFMRegressor().fit(table[["note", "minutes"]], "minutes")


def test_a_thousand_columns():
    x = np.random.default_rng(0).normal(size=(1_200, 1_000))
    y = x[:, 0] + np.abs(x[:, 1])
    model = RFMGPRegressor(**PLAIN | {"n_rounds": 3}).fit(x[:1_000], y[:1_000])
    assert model.feature_importances_.argmax() == 0
    assert rmse(model.predict(x[1_000:]), y[1_000:]) < 0.85 * y.std()


def test_a_few_absurd_rows_hardly_matter(model, train, test):
    spoiled = train.copy()
    spoiled.loc[::500, "minutes"], spoiled.loc[7, "km"] = (
        [-525_900, 1e7, 1_440, 1e30, -1e4, 9e4],
        314_199,
    )
    with pytest.warns(UserWarning, match=r"rows have a target outside .* tame_outliers=False"):
        report = RFMGPRegressor(**WITH_TREES).fit(spoiled, "minutes").evaluate(test)
    clean = model.evaluate(test)
    assert report.interval_score < 1.1 * clean.interval_score
    assert report.nll < clean.nll + 0.1


@pytest.mark.parametrize("law", ["normal", "log-normal", "rare claims"])
def test_a_heavy_tail_is_not_absurd(law):
    rng = np.random.default_rng(0)
    y = rng.normal(size=20_000)
    y = {
        "normal": y,
        "log-normal": np.exp(2 * y),
        "rare claims": np.exp(8 + y) * (rng.random(len(y)) < 0.03),
    }[law]
    low, high = _fences(y)
    assert low <= y.min() < y.max() <= high


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (lambda: np.zeros((3, 5_001)), "5,001 features, and the limit is 5,000"),
        (
            lambda: pa.table({f"c{j}": list("abcdefghijklmnop") for j in range(700)}),
            "11,200 coordinates",
        ),
        (
            lambda: pa.table({"c": (np.arange(1_100_000) // 2).astype(str)}),
            "'c' has over 500,000 levels",
        ),
    ],
)
def test_a_table_beyond_the_limits_is_refused(table, message):
    with pytest.raises(ValueError, match=message):
        RFMRegressor().fit(data := table(), np.zeros(len(data)))
