"""A steady trend carries on past the last training row, and a wandering level does not."""

import copy

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPRegressor, load
from synthetic import QUICK, covered, rmse

pytestmark = pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")

SMALL = QUICK | {"order_by": "date"}
DAYS = np.arange(1_000)


def sales(level, rows_a_day=3):
    """The first nine tenths in time, and the rest."""
    rng = np.random.default_rng(0)
    day = DAYS.repeat(rows_a_day)
    x = rng.uniform(-2, 2, len(day))
    y = np.sin(2 * x) + level[day] + 0.1 * rng.normal(size=len(day))
    date = pd.Timestamp("2022-01-01") + pd.to_timedelta(day, "D")
    table = pd.DataFrame({"date": date, "x": x, "y": y})
    return table[day < 900], table[day >= 900]


@pytest.mark.parametrize("posterior", ["exact", "vecchia", "nystrom"])
def test_steady_growth_carries_on(posterior, tmp_path):
    past, future = sales(DAYS / 100, rows_a_day=1 if posterior == "exact" else 3)
    model = RFMGPRegressor(**SMALL, posterior=posterior).fit(past, "y")
    assert rmse(model.predict(future), future.y) < 0.2  # a flat forecast errs by 0.58
    assert covered(model.predict_interval(future, 0.9), future.y).mean() > 0.8
    assert np.mean(model.sample_y(future[-20:], 200).mean(1) - future.y[-20:]) == pytest.approx(
        0, abs=0.15
    )

    model.save(tmp_path)
    np.testing.assert_array_equal(load(tmp_path).predict(future), model.predict(future))
    updated = copy.deepcopy(model).update(future[::2])
    assert rmse(updated.predict(future[1::2]), future.y[1::2]) < 0.2


def test_growth_by_a_steady_percentage_carries_on_under_a_log():
    past, future = (part.assign(y=np.exp(part.y)) for part in sales(DAYS / 200))
    model = RFMGPRegressor(**SMALL, target_transform="log").fit(past, "y")
    assert np.mean(model.predict(future) / future.y) == pytest.approx(1, abs=0.06)


def test_a_trend_needs_no_calibration_rows():
    past, future = sales(DAYS / 100)
    model = RFMGPRegressor(**SMALL, calibration=None).fit(past, "y")
    assert rmse(model.predict(future), future.y) < 0.2


@pytest.mark.parametrize(
    "level",
    [
        np.sin(DAYS / 58),
        np.minimum(DAYS, 500) / 100,
        3.0 * (DAYS > 400),
        DAYS / 100 - 5.0 * (DAYS > 830),
    ],
    ids=["seasons", "growth that ended", "a jump", "growth that broke among the calibration rows"],
)
def test_other_changes_of_level_are_no_trend(level):
    model = RFMGPRegressor(**SMALL, noise="constant", calibration="scaled")
    assert model.fit(sales(level)[0], "y")._model.schema.encoder.trend is None


def with_calendar(table):
    date = table.date.dt
    return table.assign(year=date.year, month=date.month, day=date.day)


OTHER_CLOCKS = {
    "year, month and day": with_calendar,
    "a counter": lambda table: table.assign(count=table.index + np.sin(table.index)),
    "other dates": lambda table: table.assign(
        sent=table.date + pd.to_timedelta(table.index % 3, "D"),
        paid=table.date + pd.to_timedelta(table.index % 7, "D"),
    ),
}


@pytest.mark.parametrize("clocks", OTHER_CLOCKS.values(), ids=OTHER_CLOCKS)
def test_columns_that_also_tell_the_time_leave_the_trend_as_it_is(clocks):
    past, future = map(clocks, sales(DAYS / 100))
    model = RFMGPRegressor(**SMALL).fit(past, "y")
    assert rmse(model.predict(future), future.y) < 0.2  # a flat forecast errs by 0.58


@pytest.mark.parametrize("days", [360, 900])
@pytest.mark.parametrize("clocks", OTHER_CLOCKS.values(), ids=OTHER_CLOCKS)
def test_columns_that_also_tell_the_time_invent_no_trend(clocks, days):
    weather = np.random.default_rng(1).normal(size=len(DAYS))
    past = clocks(sales(weather)[0][: 3 * days])
    model = RFMGPRegressor(**SMALL, noise="constant", calibration="scaled")
    assert model.fit(past, "y")._model.schema.encoder.trend is None


def test_growth_that_a_drifting_feature_explains_is_no_trend():
    past = sales(0 * DAYS)[0]
    size = past.index / 1_000 + np.random.default_rng(1).normal(size=len(past))
    model = RFMGPRegressor(**SMALL, noise="constant", calibration="scaled")
    past = past.assign(size=size, y=past.y + size)
    assert model.fit(past, "y")._model.schema.encoder.trend is None


def test_a_trend_carries_on_where_the_day_of_the_year_starts_again():
    table = sales(DAYS / 50, rows_a_day=4)[0]
    table = table.assign(day=table.date.dt.day_of_year)
    past, future = (
        table[table.date < "2022-12-25"],
        table[table.date.between("2023-01-01", "2023-01-31")],
    )
    model = RFMGPRegressor(**SMALL).fit(past, "y")
    assert rmse(model.predict(future), future.y) < 0.2  # a flat forecast errs by 0.5


def test_a_trend_follows_a_feature_that_tells_the_time_where_order_by_is_no_feature():
    past, future = (part.assign(step=part.index // 3) for part in sales(DAYS / 100))
    model = RFMGPRegressor(**SMALL, features=["step", "x"]).fit(past, "y")
    assert rmse(model.predict(future), future.y) < 0.2


@pytest.mark.parametrize("tame", [True, False])
@pytest.mark.parametrize(
    ("start", "end"),
    [(0, 365), (0, 380), (0, 31), (335, 365)],
    ids=["a new year", "a year that began among the calibration rows", "a new month", "both"],
)
def test_a_trend_carries_on_into_a_year_or_month_that_training_never_changed(start, end, tame):
    span = end - start
    table = with_calendar(sales(8 * DAYS / span, rows_a_day=1_500 // span)[0])
    day = (table.pop("date") - pd.Timestamp("2022-01-01")).dt.days
    past, future = table[day.between(start, end - 1)], table[day.between(end, end + span // 10)]
    settings = QUICK | {"order_by": ["year", "month", "day"], "tame_outliers": tame}
    model = RFMGPRegressor(**settings).fit(past, "y")
    of_month_length = (31 - 365.2425 / 12) * 8 / span  # the clock's months are all alike
    assert rmse(model.predict(future), future.y) < 0.2 + of_month_length  # starting again errs by 8
