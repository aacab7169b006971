"""A table with a time axis, where each day has a shock of its own that only that day's rows reveal."""

import datetime

import numpy as np
import pandas as pd
import pytest

from scalerfm import ExtrapolationWarning, RFMGPRegressor
from scalerfm._runtime import Workspace
from scalerfm._tables import Roles, open_source, read_batches
from scalerfm_solvers._shards import Runner
from synthetic import QUICK, rmse


def weather(shocks, rows_a_day=20):
    rng = np.random.default_rng(1)
    day = np.arange(len(shocks)).repeat(rows_a_day)
    x = rng.uniform(-2, 2, len(day))
    y = 2 * np.sin(2 * x) + shocks[day] + 0.1 * rng.normal(size=len(day))
    return pd.DataFrame(
        {"date": pd.Timestamp("2022-01-01") + pd.to_timedelta(day, "D"), "x": x, "y": y}
    )


@pytest.fixture(scope="module")
def past_and_future():
    table = weather(np.random.default_rng(0).normal(size=1_000), rows_a_day=10)
    return table[:9_000].sample(frac=1, random_state=0), table[9_000:]


def test_without_order_by_the_local_gp_is_about_as_good_ahead_as_a_global_one(past_and_future):
    past, future = past_and_future
    local, nystrom = (
        RFMGPRegressor(**QUICK, posterior=kind).fit(past, "y") for kind in ("vecchia", "nystrom")
    )
    with pytest.warns(ExtrapolationWarning):
        local.predict(future)
    ahead = local.evaluate(future)
    global_only = nystrom.evaluate(future)
    assert ahead.extrapolating > 0.5
    assert ahead.rmse < 1.1 * global_only.rmse
    assert ahead.interval_score < 1.25 * global_only.interval_score


@pytest.mark.parametrize("posterior", ["vecchia", "nystrom"])
def test_with_order_by_the_future_is_covered(past_and_future, posterior):
    past, future = past_and_future
    report = (
        RFMGPRegressor(**QUICK, posterior=posterior, order_by="date")
        .fit(past, "y")
        .evaluate(future)
    )
    assert report.coverage > 0.88
    assert report.rmse < 1.25


@pytest.mark.parametrize("posterior", ["exact", "vecchia"])
@pytest.mark.parametrize("course", ["trend", "wave"])
def test_the_final_model_holds_the_latest_rows(posterior, course):
    days = np.arange(100)
    level = np.linspace(0, 3, 100) if course == "trend" else 1.5 * np.cos(days / 10)
    table = weather(level + 5 * (days >= 93), rows_a_day=10)
    model = RFMGPRegressor(**QUICK, posterior=posterior, order_by="date").fit(table, "y")
    assert rmse(model.predict(table[-15:]), table.y[-15:]) < 1


def test_a_horizon_of_one_day_gives_a_random_walks_one_step_intervals():
    table = weather(np.random.default_rng(0).normal(0, 0.3, 600).cumsum(), rows_a_day=10)
    model = RFMGPRegressor(**QUICK, order_by="date", horizon=datetime.timedelta(days=1)).fit(
        table[:-10], "y"
    )
    report = model.evaluate(table[-10:])
    assert report.width == pytest.approx(2 * 1.96 * np.hypot(0.3, 0.1), rel=0.25)
    assert report.coverage >= 0.8


def test_calendar_columns_become_elapsed_time():
    table = pd.DataFrame({"year": [2023, 2024], "month": [12, 3], "day": [31, 1], "hour": [23, 0]})
    (batch,) = read_batches(
        open_source(table, Workspace()), [], Roles(order_by=tuple(table)), Runner()
    )
    assert batch.time.tolist() == [stamp.timestamp() for stamp in pd.to_datetime(table)]
    with pytest.raises(ValueError, match="must be year, month, day"):
        list(
            read_batches(
                open_source(table, Workspace()), [], Roles(order_by=("month", "year")), Runner()
            )
        )
