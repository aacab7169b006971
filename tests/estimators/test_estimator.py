import copy
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import torch
from scipy.stats import norm
from sklearn.base import clone

from scalerfm import RFMGPRegressor, RFMRegressor
from synthetic import PLAIN, QUICK, covered, rmse, wave


def test_the_default_learns_every_kind_of_column(model, test):
    report = model.evaluate(test)
    assert report.rmse < 1.85  # the noise alone gives 1.5, and the target's sd is 7.5
    assert report.coverage == pytest.approx(0.95, abs=0.035)
    importance = dict(zip(model.feature_names_in_, model.feature_importances_, strict=True))
    assert max(importance, key=importance.get) == "km"
    assert min(importance, key=importance.get) == "junk"
    assert model.feature_matrix_.shape == (len(model.encoded_feature_names_),) * 2


@pytest.mark.filterwarnings("ignore:A column-vector y")
def test_every_container_gives_the_same_model(train, test, tmp_path):
    train = train[:600]
    for part in range(3):
        train[200 * part : 200 * part + 200].to_parquet(
            tmp_path / f"{part}.parquet", row_group_size=70
        )
    train.set_axis(train.index[::-1] ** 2).to_parquet(
        one_file := tmp_path / "_one.parquet"
    )  # saves its index
    features = train.drop(columns="minutes")
    sources = [
        (each, "minutes")
        for each in (pa.table(train), tmp_path, str(one_file), ds.dataset(tmp_path))
    ]
    sources += [
        (features, train.minutes),
        (features.astype({"zone": "category"}), train[["minutes"]].to_numpy()),
    ]
    expected = RFMGPRegressor(**PLAIN).fit(train, "minutes").predict_interval(test)
    for data, y in sources:
        np.testing.assert_array_equal(
            RFMGPRegressor(**PLAIN).fit(data, y).predict_interval(test), expected
        )


def test_columns_are_matched_by_name_and_extra_ones_are_ignored(model, test):
    shuffled = test[test.columns[::-1]].assign(extra=[object()] * len(test))
    np.testing.assert_array_equal(model.predict(shuffled), model.predict(test))


def test_an_array_is_matched_by_position():
    x, y, *_ = wave(200, seed=0)
    frame = pd.DataFrame(x, columns=list("abc"))
    named, unnamed = (RFMRegressor(**QUICK, features=[2, 0]).fit(data, y) for data in (frame, x))
    assert not hasattr(unnamed, "feature_names_in_")
    for predicted in (
        named.predict(x[:, [2, 0]]),
        unnamed.predict(x),
        unnamed.predict(frame),
        unnamed.predict(x.tolist()),
    ):
        np.testing.assert_array_equal(predicted, named.predict(frame))


def test_weights_and_groups_named_by_column_are_not_features(train):
    table = train[:300].assign(w=np.arange(300) % 3 + 1, g=np.arange(300) // 2)
    by_name = RFMGPRegressor(**PLAIN).fit(table, "minutes", "w", "g")
    by_value = RFMGPRegressor(**PLAIN).fit(train[:300], "minutes", table.w, list(table.g))
    common = table[table.groupby("zone").zone.transform("size") >= 5]  # a rare level warns
    np.testing.assert_array_equal(by_name.predict(common), by_value.predict(common))


def test_a_row_gets_the_same_answer_alone_and_in_a_batch(model, test):
    alone = [model.predict_quantiles(test[i : i + 1], [0.1, 0.9]) for i in range(30)]
    np.testing.assert_allclose(
        np.concatenate(alone), model.predict_quantiles(test, [0.1, 0.9])[:30], rtol=1e-9
    )


def test_the_torch_back_end_predicts_the_same(model, test):
    other = copy.copy(model).set_params(backend="torch")
    np.testing.assert_allclose(
        other.predict_interval(test[:200]), model.predict_interval(test[:200]), rtol=1e-6
    )


def test_a_notebooks_torch_state_changes_nothing_and_is_left_alone(model, train, test):
    threads = torch.get_num_threads()
    state = torch.random.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            again = clone(model).fit(train, "minutes")
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(again.predict_interval(test), model.predict_interval(test))
    again.set_params(n_jobs=threads + 1).predict(test[:5])
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.random.get_rng_state(), state)


def test_the_number_of_threads_changes_no_bit(model, train, test):
    other = clone(model).set_params(n_jobs=torch.get_num_threads() + 1).fit(train, "minutes")
    np.testing.assert_array_equal(other.predict_interval(test), model.predict_interval(test))


def test_pickling(model, test):
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict(test), model.predict(test)
    )


@pytest.mark.parametrize("posterior", ["exact", "nystrom", "vecchia"])
@pytest.mark.parametrize("case", ["constant target", "constant columns", "two rows", "ten rows"])
def test_degenerate_tables_give_sensible_answers(case, posterior):
    x, y, *_ = wave({"two rows": 2, "ten rows": 10}.get(case, 150), seed=0)
    x = x * (case != "constant columns")
    y = np.full(len(y), 7.0) if case == "constant target" else y
    mean, std = RFMGPRegressor(**QUICK, posterior=posterior).fit(x, y).predict(x, return_std=True)
    assert rmse(mean, y) <= 1.02 * y.std() + 1e-9
    assert (np.isfinite(std) & (std > 0)).all()


def test_the_report_matches_its_definitions():
    x, y, *_ = wave(300, seed=0)
    x_test, y_test, *_ = wave(2_000, seed=1)
    model = RFMGPRegressor(**PLAIN | {"calibration": None}).fit(x, y)
    side = x_test[:, 0] > 0
    report = model.evaluate(x_test, y_test, by=side, coverage=0.8)
    mean, std = model.predict(x_test, return_std=True)
    lower, upper = norm.interval(0.8, mean, std)
    z = (y_test - mean) / std
    levels = np.arange(1, 26) / 26
    inside = covered(np.c_[lower, upper], y_test)
    expected = {
        "rmse": rmse(mean, y_test),
        "nll": -norm.logpdf(y_test, mean, std).mean(),
        "coverage_error": inside.mean() - 0.8,
        "width": np.mean(upper - lower),
        "interval_score": np.mean(upper - lower + 10 * np.abs(y_test - y_test.clip(lower, upper))),
        "ece": np.mean(((norm.cdf(z)[:, None] <= levels).mean(0) - levels) ** 2),
    }
    assert {name: report[name] for name in expected} == pytest.approx(expected)
    assert report.crps == pytest.approx(
        np.mean(std * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)), 1e-3
    )
    assert report.by_group["True"].coverage == pytest.approx(inside[side].mean())
    widest = np.argsort(std)[-report.by_width[-1].rows :]
    assert len(widest) == pytest.approx(400, abs=60)
    assert report.by_width[-1].coverage == pytest.approx(inside[widest].mean())


def test_progress_names_each_stage_and_the_time_left(capsys):
    x, y, *_ = wave(300, seed=0)
    RFMGPRegressor(**PLAIN, posterior="vecchia").fit(x, y)
    assert capsys.readouterr() == ("", "")
    RFMGPRegressor(**PLAIN, posterior="vecchia", verbose=1).fit(x, y)
    shown = capsys.readouterr().err
    assert all(
        word in shown
        for word in ("Reading", "Learning the metric", "Indexing", "Calibrating", "100%", "left")
    )
