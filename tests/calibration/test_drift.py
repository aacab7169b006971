"""Intervals that follow a stream, and a backtest that never sees ahead."""

import copy
import pickle
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.special import ndtri

from scalerfm import RFMGPRegressor, RFMRegressor, backtest, load, plot
from scalerfm._conformal import Adaptation, Calibration, Offset, Recent, Scored
from synthetic import PLAIN, QUICK, covered, trips, wave

LEVELS = np.array([0.025, 0.1, 0.5, 0.9, 0.975])


def follow(first, calls, labels=None):
    """The share of the scores under each level's, and the last calibration."""
    (calibration,) = Calibration.fit_each(
        [[Scored(first, first, first, labels)]], labels and "group"
    )
    adaptation = Adaptation.of(calibration)
    below = []
    for scores in calls:
        place = np.full(len(scores), -1)
        below.append(scores[:, None] <= calibration.scores(LEVELS, place))
        outcomes = adaptation.outcomes(Scored(scores, scores, scores), calibration, place)
        adaptation = adaptation.after(outcomes)
        calibration = adaptation.applied_to(calibration)
    return np.concatenate(below).mean(0), calibration


def drifting(n, seed=0):
    """The mean jumps after half of the rows, and the noise rises fivefold after three quarters."""
    x, _, mean, _ = wave(n, seed)
    age = np.arange(n) / n
    noise = np.where(age < 0.75, 0.2, 1.0) * np.random.default_rng(seed).normal(size=n)
    return pd.DataFrame(x, columns=list("abc")).assign(y=mean + 2 * (age >= 0.5) + noise)


@pytest.mark.parametrize("call_rows", [4, 500])
def test_a_steady_stream_keeps_the_true_quantiles(call_rows):
    scores = np.random.default_rng(0).normal(size=5_000)
    below, calibration = follow(scores[:1_000], scores[1_000:].reshape(-1, call_rows))
    np.testing.assert_allclose(below, LEVELS, atol=0.015)
    np.testing.assert_allclose(calibration.pooled.at(LEVELS), ndtri(LEVELS), atol=0.2)
    assert calibration.pooled.std_scale == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("scale", [0.2, 100])
def test_a_break_is_followed_and_each_group_keeps_its_share(scale):
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=6_000)
    scores = (1 + 2 * group) * rng.normal(size=6_000)
    labels = ["calm", "wild"], group[:3_000]
    _, calibration = follow(scores[:3_000], (5 + scale * scores[3_000:]).reshape(60, -1), labels)
    for own, sd in zip(calibration.groups, (1, 3), strict=True):
        quartiles = (own.at(np.array([0.25, 0.75])) - 5) / (scale * sd)
        np.testing.assert_allclose(quartiles, ndtri([0.25, 0.75]), atol=0.3)
    assert calibration.groups[1].std_scale > 2 * calibration.groups[0].std_scale


def test_quantiles_stay_finite_and_ordered_whatever_comes():
    calls = [np.full(50, 10.0**power) for power in range(0, 100, 5)]
    _, calibration = follow(np.zeros(100), calls)
    scores = calibration.pooled.at(np.linspace(0.001, 0.999, 500))
    assert np.isfinite(scores).all()
    assert (np.diff(scores) >= 0).all()
    below, _ = follow(np.zeros(100), np.zeros((20, 50)))
    assert below.tolist() == [0, 0, 1, 1, 1]  # ties stay inside


def test_coverage_holds_through_a_jump_and_a_rise_in_noise():
    table = drifting(8_000)
    model = RFMGPRegressor(n_neighbours=16, trees=False, **PLAIN).fit(table[:2_500], "y")
    stream = table[2_500:]
    assert covered(model.predict_interval(stream), stream.y).mean() < 0.5
    assert model.running_coverage_ is None

    hits = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for start, rows in stream.groupby(stream.index // 50 * 50):
            hits.extend(covered(model.predict_interval(rows), rows.y))
            model.observe(rows)
            assert bool(caught) == (start >= 4_000)
    assert np.mean(hits) == pytest.approx(0.95, abs=0.02)
    assert (model.running_coverage_.rows, model.running_coverage_.overall) == pytest.approx(
        (len(hits), np.mean(hits))
    )
    assert len(caught) <= 3
    assert str(caught[0].message).startswith("Coverage has fallen")


@pytest.mark.parametrize(("means", "expected"), [([2.2, 0, 0], 0), ([2.2] * 3, 2.2), ([9], 9)])
def test_where_calls_share_errors_one_bad_call_is_no_jump_unless_it_is_far_off(means, expected):
    rng = np.random.default_rng(0)
    n = 400
    ones = np.ones(n)
    offset, recent = Offset(dispersion=30.0), None
    for call, mean in enumerate(means):
        residual = mean + rng.normal(size=n)
        rows = Recent(
            call=np.full(n, call * n),
            group=call * n + np.arange(n),
            weight=ones,
            score=residual,
            place=np.full(n, -1),
            residual=residual,
            sd=ones,
            absurd=ones * np.nan,
            x=np.empty((n, 0)),
            errors=None,
        )
        recent = rows if recent is None else recent.then(rows)
        offset, _ = offset.after(recent, is_general=lambda _: True)
    assert offset.value == pytest.approx(expected, abs=0.15)


def test_observing_adds_the_rows_and_goes_on_after_a_load(model, test, tmp_path):
    observed = copy.copy(model).observe(test[:200])
    updated = copy.copy(model).update(test[:200])
    np.testing.assert_array_equal(observed.predict(test[-20:]), updated.predict(test[-20:]))
    assert model.running_coverage_ is None

    observed.save(tmp_path / "model")
    test[200:400].to_parquet(tmp_path / "next.parquet")
    loaded = load(tmp_path / "model").observe(tmp_path / "next.parquet")
    observed.observe(test[200:400])
    assert loaded.running_coverage_ == observed.running_coverage_
    np.testing.assert_allclose(*(each.predict_interval(test[-20:]) for each in (loaded, observed)))
    assert loaded.observe(test.iloc[400]).running_coverage_.rows == 401
    assert loaded.calibrate(test[500:700]).running_coverage_ is None


def test_a_refusal_changes_nothing(model, train, test):
    own = copy.copy(model)
    with pytest.raises(ValueError, match="no rows to use"):
        own.observe(test[:5].assign(minutes=np.nan))
    assert own._model is model._model
    with pytest.warns(UserWarning, match="ones that the model was fitted to"):
        own.observe(train)
    plain = RFMGPRegressor(**QUICK, calibration=None).fit(train[:50], "minutes")
    with pytest.raises(ValueError, match="this model has none"):
        plain.observe(test[:5])


@pytest.mark.parametrize("method", ["observe", "refit", "frozen"])
def test_a_backtest_is_the_loop_that_one_would_write(method):
    table = trips(600, seed=0).sort_values("start", ignore_index=True)
    template = RFMGPRegressor(order_by="start", trees=False, **PLAIN)
    report = backtest(template, table, "minutes", 3, method=method, coverage=0.8)
    assert not hasattr(template, "_model")

    model = copy.copy(template).fit(table[:300], "minutes")
    for start, (label, window) in zip((300, 400, 500), report.by_window.items(), strict=True):
        rows = table[start : start + 100]
        assert pd.Timestamp(label) == rows.start.min()
        expected = model.evaluate(rows, coverage=0.8)
        assert vars(window) == pytest.approx({name: expected[name] for name in vars(window)})
        if method == "observe":
            model.observe(rows)
        elif method == "refit":
            model.fit(table[: start + 100], "minutes")
    assert report.rows == 300
    assert report.width == pytest.approx(np.mean([w.width for w in report.by_window.values()]))


def test_a_backtest_says_when_its_windows_outrun_the_horizon():
    table = drifting(400).assign(day=np.arange(400) // 4)
    model = RFMGPRegressor(features=list("abc"), order_by="day", horizon=5, trees=False, **PLAIN)
    with pytest.warns(UserWarning, match="about 5 times the model's horizon.*Ask for 10 windows"):
        backtest(model, table, "y", 2, method="frozen", coverage=0.8)
    assert len(backtest(model, table, "y", 10, method="frozen", coverage=0.8).by_window) == 10


def test_a_backtest_sorts_by_time_from_any_source(tmp_path):
    table = drifting(800).assign(day=np.arange(800) // 10).sample(frac=1, random_state=0)
    table.loc[5, "y"] = np.nan
    table.to_csv(path := tmp_path / "table.csv", index=False)
    path.write_text(path.read_text().replace("\n", "\n,,,,\n", 1))
    model = RFMGPRegressor(features=list("abc"), order_by="day", trees=False, **PLAIN)
    for data in path, dd.from_pandas(table, 2, sort=False):
        with pytest.warns(UserWarning, match="Dropped 1 of 800") as caught:
            report = backtest(model, data, "y", 2, start=0.25, method="frozen")
        assert len(caught) == 1
        assert list(report.by_window) == ["20", "50"]
        assert [each.rows for each in report.by_window.values()] == [300, 300]
        assert report.by_window["50"].coverage < 0.3 < report.by_window["20"].coverage

    assert "by window" in repr(pickle.loads(pickle.dumps(report)))
    ax = plot.backtest(report, ax=Figure().add_subplot())
    assert list(ax.lines[-1].get_ydata()) == [each.coverage for each in report.by_window.values()]


def test_without_a_time_windows_follow_the_table():
    x, y, *_ = wave(600, seed=0)
    report = backtest(RFMGPRegressor(trees=False, **PLAIN), x, y, 2)
    assert list(report.by_window) == ["300", "450"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": RFMRegressor()}, TypeError, "needs an RFMGPRegressor"),
        ({"model": RFMGPRegressor(calibration=None)}, ValueError, "will have none"),
        ({"windows": 0}, ValueError, "windows=0 is not valid"),
        ({"windows": 30}, ValueError, "too few rows or distinct times"),
        ({"start": 1}, ValueError, "start=1 is not valid"),
        ({"coverage": 95}, ValueError, "coverage=95 is not valid"),
        ({"method": "update"}, ValueError, "method='update' is not valid"),
        ({"y": "minute"}, ValueError, "no column 'minute'"),
    ],
)
def test_a_bad_backtest_is_refused(train, options, error, message):
    with pytest.raises(error, match=message):
        backtest(**{"model": RFMGPRegressor(), "data": train[:40], "y": "minutes"} | options)
