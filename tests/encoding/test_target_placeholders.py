"""Targets such as -999 are treated as missing, however common, and real values that look like them are not."""

import copy

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPRegressor, backtest
from scalerfm._encoding.outliers import _fences
from scalerfm._setup import Setup
from synthetic import PLAIN, covered, rmse


def readings(n, seed, placeholders=(), share=0.0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, 3)), columns=list("abc"))
    table["y"] = (5 + table.a + 0.3 * rng.normal(size=n)).round(1)
    for value in placeholders:
        table.loc[rng.random(n) < share, "y"] = value
    return table


def fitted_target(table, **options):
    with RFMGPRegressor(random_state=0, **options)._training(table, y="y") as (
        opened,
        *settings,
        _,
    ):
        return Setup.of(opened, *settings).target


@pytest.mark.parametrize(
    ("placeholders", "share"),
    [((-999,), 0.02), ((-200,), 0.17), ((9999,), 0.6), ((-99.9, 999), 0.05), ((-999, -998), 0.1)],
)
def test_placeholders_are_found_and_quoted(placeholders, share):
    with pytest.warns(UserWarning, match="taken for a placeholder") as said:
        target = fitted_target(readings(1_000, 0, placeholders, share))
    assert target.placeholders == placeholders
    assert all(
        f"the target {value}," in str(each.message)
        for value, each in zip(placeholders, said, strict=True)
    )
    assert target.spread == pytest.approx(1.04, abs=0.1)


def test_zeros_far_below_every_reading_are_found():
    table = readings(1_000, 0, (-1_000,), 0.05)
    with pytest.warns(UserWarning, match="the target 0,"):
        assert fitted_target(table.assign(y=table.y + 1_000)).placeholders == (0,)


def test_a_code_among_a_few_ratings_is_found():
    table = readings(1_000, 0, (99,), 0.1)
    table["y"] = table.y.where(table.y == 99, (table.y - 2).round().clip(1, 5))
    with pytest.warns(UserWarning, match="the target 99,"):
        assert fitted_target(table).placeholders == (99,)


REAL = {
    "one that the features explain": lambda t, u: t.y.mask(t.b > 1, -200),
    "common zeros": lambda t, u: (1_000 + t.y) * (u < 0.6),
    "zeros that are likelier in some rows": lambda t, u: (1_000 + t.y) * ((t.b < 1.5) | (u < 0.7)),
    "a cap on a heavy tail": lambda t, u: (1 / u**1.2).clip(max=150),
    "small counts": lambda t, u: np.select([u < 0.01, u < 0.1, u < 0.4], [7, 2, 1], 0),
    "two values": lambda t, u: 1_000 * (u < 0.1) + 1,
}


@pytest.mark.parametrize("kind", REAL)
def test_real_values_are_kept(kind):
    table = readings(2_000, 0)
    table["y"] = REAL[kind](table, np.random.default_rng(1).random(len(table)))
    target = fitted_target(table)
    assert not target.absurd(table.y.to_numpy()).any()


@pytest.mark.parametrize("options", [{"target_bounds": (-200, None)}, {"tame_outliers": False}])
def test_the_user_can_say_that_a_value_is_real(options):
    assert not fitted_target(readings(1_000, 0, (-200,), 0.1), **options).placeholders


@pytest.mark.parametrize("in_the_fit", [(-999,), ()], ids=["known", "new"])
@pytest.mark.filterwarnings("ignore:.*taken for a placeholder")
def test_no_method_learns_from_placeholders_or_is_judged_on_them(in_the_fit):
    model = RFMGPRegressor(**PLAIN).fit(readings(1_000, 0, in_the_fit, 0.15), "y")
    later = readings(600, 1, (-999,), 0.15)
    test = readings(1_000, 2)
    with pytest.warns(UserWarning, match="the target -999,"):
        assert model.evaluate(later).rmse < 0.35
    for method in "update", "observe", "calibrate":
        with pytest.warns(UserWarning, match="the target -999,"):
            changed = getattr(copy.copy(model), method)(later)
        intervals = changed.predict_interval(test)
        assert rmse(changed.predict(test), test.y) < 0.35
        assert np.diff(intervals).mean() < 1.6
        assert covered(intervals, test.y).mean() > 0.9


def test_a_backtest_is_not_judged_on_placeholders():
    with pytest.warns(UserWarning, match="the target -999,"):
        report = backtest(RFMGPRegressor(**PLAIN), readings(1_200, 0, (-999,), 0.1), "y", windows=2)
    assert report.rmse < 0.36


def test_a_placeholder_in_one_output_leaves_the_row_to_the_others():
    table = readings(600, 0, (-999,), 0.3).assign(z=lambda t: t.b)
    with pytest.warns(UserWarning, match="the target -999,"):
        model = RFMGPRegressor(**PLAIN, features=["a", "b"]).fit(table, ["y", "z"])
    test = readings(300, 1)
    assert rmse(model.predict(test)[:, 0], test.y) < 0.36
    assert model.output("z").n_calibration_rows_ == 120


@pytest.mark.parametrize(("n", "d", "width"), [(40, 6, 0.12), (100, 2, 0.04), (300, 4, 0.05)])
def test_the_best_point_of_a_small_noiseless_table_is_kept(n, d, width):
    x = np.random.default_rng(0).random((n, d))
    x[7] = 0.6
    y = np.exp(-(((x - 0.6) / width) ** 2).sum(1) / 2) + 0.02 * np.sin(5 * x[:, 0] + 3 * x[:, 1])
    assert y[7] > _fences(y)[1]
    assert not fitted_target(pd.DataFrame(x).rename(columns=str).assign(y=y)).absurd(y).any()


def test_a_typo_in_a_small_noisy_table_is_still_dropped():
    table = readings(150, 0)
    table["y"] = 5 + table.a + 0.3 * np.random.default_rng(1).normal(size=len(table))
    table.loc[7, "y"] *= 20
    with pytest.warns(UserWarning, match="1 of 150 rows have a target outside"):
        assert fitted_target(table).absurd(table.y.to_numpy())[7]
