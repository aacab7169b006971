"""Numbers with a unit, a spreadsheet's serial dates, and the labels and numbers that resemble them."""

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPRegressor, load
from small_tables import N, fitted
from synthetic import PLAIN

AMOUNTS = np.arange(N) * 37.5 - 300
DAYS = pd.date_range("2023-01-01", periods=N, freq="5D")
SERIALS = np.asarray((DAYS - pd.Timestamp("1899-12-30")).days)


def frame(values, name="c"):
    return pd.DataFrame({name: np.resize(values, N), "y": np.sin(np.arange(N))})


@pytest.fixture(params=["frame", "csv"])
def route(request, tmp_path):
    def as_csv(table):
        table.to_csv(path := tmp_path / "table.csv", index=False)
        return path

    return as_csv if request.param == "csv" else lambda table: table


WRITTEN = {
    "percent": "{:.2f}%".format,
    "word": "{} bhp".format,
    "no space": "{}kg".format,
    "rate": "{} km/h".format,
    "area": "{:,.1f} sq ft".format,
    "degrees": "{} °C".format,
    "uncommon word": "{} Stück".format,
    "dollars": "${:,.2f}".format,
    "minus before the sign": lambda x: f"{'-' * (x < 0)}R$ {abs(x)}",
    "accounts": lambda x: f"(£{-x:,.2f})" if x < 0 else f"£{x:,.2f}",
    "euros": lambda x: f"{x:,.2f}\u00a0€".translate(str.maketrans(",.", ".,")),
    "code": "CHF {}".format,
}


@pytest.mark.parametrize("form", WRITTEN)
def test_one_unit_gives_the_bare_numbers_model(form, route):
    written = frame([WRITTEN[form](float(amount)) for amount in AMOUNTS])
    model = fitted(route(written))
    expected = fitted(frame(AMOUNTS)).predict(frame(AMOUNTS))
    for data in frame(AMOUNTS), route(written):
        np.testing.assert_array_equal(model.predict(data), expected)
    np.testing.assert_allclose(model.predict({"c": written.c[70]}), expected[70])


@pytest.mark.parametrize(
    ("written", "numbers"),
    [
        (["$1,200", "$950", "-"], [1200, 950, np.nan]),
        (["$3.499", "$3.559"], [3.499, 3.559]),
        (["1 year", "2 years"], [1, 2]),
        (["1.5 days", "2 days"], [1.5, 2]),
    ],
)
def test_a_few_values_with_a_unit(written, numbers, route):
    model = fitted(route(frame(written)))
    np.testing.assert_array_equal(
        model.encode(route(frame(written)[1:2])), fitted(frame(numbers)).encode(frame(numbers)[1:2])
    )


def test_a_saved_model_keeps_the_unit_and_refuses_another(route, tmp_path):
    fitted(frame(["0,5 bhp", "2000 bhp"])).save(tmp_path / "model")
    model = load(tmp_path / "model")
    np.testing.assert_array_equal(
        model.encode(route(frame(["1,234 bhp", "7"])[["c"]])), model.encode(frame([1.234, 7]))
    )
    with pytest.raises(ValueError, match="'c' held numbers in 'bhp' in training, but has '55 kW'"):
        model.predict(route(frame(["74 bhp", "55 kW"])))
    with pytest.raises(ValueError, match=r"'c' held numbers without a unit in training.*'12%'"):
        fitted(frame([0.12, 0.5])).predict(route(frame(["12%"])))


@pytest.mark.filterwarnings("ignore:.*that the model was fitted to")
def test_a_target_may_have_a_unit_and_kept_features_stay_as_written(route):
    bare = frame(AMOUNTS).assign(y=AMOUNTS / 100, date=SERIALS)
    written = bare.assign(c=bare.c.map("${}".format), y=bare.y.map("{}%".format))
    options = PLAIN | {"calibration_fraction": 0.4}
    model = RFMGPRegressor(**options).fit(route(written), "y")
    assert model.evaluate(route(written)).rmse == model.evaluate(bare).rmse < 1
    kept = model.predict_table(route(written), keep=["c", "date"]).to_pydict()
    assert (kept["c"][0], str(kept["date"][0])) == ("$-300.0", "44927")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("300 g", "mixes units: it has '0 kg' in .*row 1.*, and '300 g' in .*row 51"),
        ("300", "mixes units"),
        ("heavy", "looks like numbers in 'kg', but has 'heavy'"),
    ],
)
def test_a_stranger_among_units_is_named(other, message, tmp_path):
    table = frame([*(f"{number} kg" for number in range(50)), other])
    with pytest.warns(UserWarning, match=f"'c' {message}.*taken as labels"):
        fitted(table)
    table.to_csv(path := tmp_path / "table.csv")
    for data, y in (path, "y"), (table, "c"):
        with pytest.raises(ValueError, match=f"'c' {message}"):
            fitted(data, y)


def test_euros_with_three_digits_after_a_point_are_in_doubt():
    with pytest.warns(UserWarning, match=r"'c' is ambiguous: '1\.200'"):
        fitted(frame(["1.200 €", "950 €"]))


@pytest.mark.parametrize(
    "levels",
    [
        ["1st", "2nd", "3rd", *(f"{number}th" for number in range(4, 21))],
        [f"{row}{seat}" for row in range(1, 21) for seat in "ABC"],
        [f"{number}A" for number in range(100, 130)],
        [f"{hour}{half}" for hour in range(1, 13) for half in ("am", "pm")],
        [f"{n} {street}" for n in range(1, 7) for street in ("Main", "High", "Elm", "Oak", "Bay")],
        ["2WD", "4WD"],
        ["3 Series", "5 Series"],
        ["2-door", "4-door"],
        ["1 low", "2 medium", "3 high"],
        ["1 year", "2 years", "10+ years"],
        ["18-25 years", "26-35 years"],
        ["3M", "7-Eleven", "20th Century Fox"],
    ],
    ids=lambda levels: levels[0],
)
def test_labels_that_start_with_a_digit_stay_labels(levels, route):
    model = fitted(route(frame(levels)))
    assert "c" not in model.encoded_feature_names_
    assert not np.array_equal(*model.encode(frame(levels)[:2]))


@pytest.mark.parametrize("name", ["Date", "order_day", "saleDate", "created_at"])
def test_serials_under_a_dates_name_are_dates(name, route, tmp_path):
    times = DAYS + pd.Timedelta(hours=7, minutes=1)
    serials = frame((SERIALS + 421 / 1440).round(7), name)
    fitted(route(serials)).save(tmp_path / "model")
    model = load(tmp_path / "model")
    expected = fitted(frame(times, name)).encode(frame(times, name))
    assert f"{name} weekend" in model.encoded_feature_names_
    for data in serials, frame(times, name):
        np.testing.assert_array_equal(model.encode(route(data)), expected)
        np.testing.assert_array_equal(model.encode(route(data[:1])), expected[:1])


@pytest.mark.parametrize(
    ("name", "values"), [("start", SERIALS), ("date", [0, *SERIALS]), ("date", SERIALS - 25_569)]
)
def test_serials_in_doubt_stay_numbers_and_are_named(name, values, route):
    with pytest.warns(UserWarning, match=f"'{name}' may hold a spreadsheet's serial dates"):
        model = fitted(route(frame(values, name)))
    assert list(model.encoded_feature_names_) == [name]


def test_serials_that_order_the_rows_stay_in_the_horizons_unit():
    with pytest.warns(UserWarning, match="'date' may hold a spreadsheet's serial dates"):
        model = RFMGPRegressor(**PLAIN, order_by="date", horizon=7).fit(frame(SERIALS, "date"), "y")
    assert list(model.encoded_feature_names_) == ["date"]


@pytest.mark.parametrize(
    ("name", "values"),
    [("salary", SERIALS), ("sales_to_date", SERIALS), ("cost_per_day", SERIALS), ("day", range(N))],
)
def test_other_numbers_are_no_dates(name, values):
    assert list(fitted(frame(values, name)).encoded_feature_names_) == [name]
