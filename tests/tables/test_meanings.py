"""A value that could be read in two ways takes the meaning that it had in the fit, or the doubt is named."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

from scalerfm import RFMGPRegressor, load
from small_tables import DAYS, N, fitted, frame
from synthetic import PLAIN


@pytest.mark.parametrize(
    ("written", "later", "value"),
    [
        ("day;y\n25.03.2024;1\n01.05.2024;2\n", "day;y\n03.04.2024;0\n", datetime.date(2024, 4, 3)),
        ("day,y\n3/25/2024,1\n5/1/2024,2\n", "day,y\n03/04/2024,0\n", datetime.date(2024, 3, 4)),
        ("a;y\n0,5;1\n2000;2\n", "a;y\n1,234;0\n", 1.234),
        ("a;y\n0,5;1\n2.000,5;2\n", "a;y\n1.234;0\n", 1234),
        ('a,y\n0.5,1\n"2,000.5",2\n', 'a,y\n"1,234",0\n', 1234),
        ("a;y\n0,5;1\n2000;2\n", "a,y\n1.234,0\n", 1.234),
        ("a,y\n0.5,1\n2000,2\n", "a;y\n1.234;0,5\n", 1234),
        ("a,y\n0.5,1\n2000,2\n", "a,y\n01234,0\n", 1234),
    ],
)
def test_the_fit_settles_what_a_later_file_cannot_prove(written, later, value, csv, tmp_path):
    fitted(csv(written)).save(tmp_path / "model")
    model = load(tmp_path / "model")
    expected = model.encode(pa.table({model.feature_names_in_[0]: [value]}))
    np.testing.assert_array_equal(model.encode(csv(later)), expected)


@pytest.mark.parametrize(
    ("written", "later", "message"),
    [
        ("a,y\n0.5,1\n2000,2\n", "a;y\n1,234;0\n", "'a' is ambiguous: '1,234'"),
        ("a,y\n01/01/2020,1\n01/01/2021,2\n", "a,y\n03/04/2024,0\n", "'a' is ambiguous"),
        (
            "a,y\n0.5,1\n2000,2\n",
            "a,y\n1,0\nfree,0\n",
            "'a' should hold numbers, but has 'free' in data row 2",
        ),
        (
            "a,y\n0.5,1\n2000,2\n",
            "a,y\nfree,0\n",
            "numbers in column 'a', but it holds text.*'free'",
        ),
        (
            "a,y\n2024-01-01,1\n2024-02-01,2\n",
            "a,y\n45365,0\n",
            "'a' should hold dates, but has '45365'",
        ),
        (
            "a,y\n0:05:00,1\n1:00:00,2\n",
            "a,y\n300000,0\n",
            "'a' holds numbers, but in training it held durations",
        ),
    ],
)
def test_what_the_fit_cannot_settle_names_the_column(written, later, message, csv):
    with pytest.raises((ValueError, TypeError), match=message):
        fitted(csv(written)).predict(csv(later))


def test_a_file_that_proves_the_other_order_of_dates_says_so(csv):
    model = fitted(csv("day,y\n25/03/2024,1\n01/05/2024,2\n"))
    with pytest.warns(
        UserWarning, match="'day' had the day first in training, but has '03/25/2024'"
    ):
        actual = model.encode(csv("day\n03/04/2024\n03/25/2024\n"))
    np.testing.assert_array_equal(actual, model.encode(csv("day\n2024-03-04\n2024-03-25\n")))


@pytest.mark.parametrize(
    ("levels", "spellings"),
    [
        ([7, 8], [[7.0], ["7"], ["07"], ["7.0"], [" 7"], ["7,0"]]),
        (["007", "x"], [[7], [7.0], ["7"]]),
        (["TRUE", "FALSE", "UNKNOWN"], [[True], ["true"], ["True"], [1]]),
        ([True, False], [["TRUE"], [1], ["1"], [1.0]]),
        (["14.03.2024", "01.04.2024"], [[datetime.date(2024, 3, 14)], ["2024-03-14 00:00:00"]]),
        (DAYS[[24, 0]], [[datetime.date(2024, 1, 25)], ["2024-01-25"], ["25/01/2024"]]),
        ([None, "a"], [["NA"], [""], [np.nan]]),
        (["", "a"], [[None]]),
        (["Zürich ", "Bern"], [["Zu\u0308rich"]]),
    ],
)
def test_a_level_is_found_in_any_spelling(levels, spellings):
    table = frame(c=levels)
    model = fitted(table, categorical_features="c")
    for values in spellings:
        np.testing.assert_array_equal(
            model.encode(pd.DataFrame({"c": values})), model.encode(table[:1]), str(values)
        )


def test_levels_that_differ_only_in_spelling_stay_apart(csv):
    model = fitted(csv(frame(c=["1.1", "1.10", "2"])), categorical_features="c")
    encoded = model.encode(csv("c\n1.10\n1.1\n1.100\n"))
    np.testing.assert_allclose(encoded, [[0, 1, 0], [1, 0, 0], [1 / 3] * 3], rtol=1e-6)
    with pytest.raises(
        ValueError, match=r"1\.1 in column 'c' could be the level '1\.1' or '1\.10'"
    ):
        model.predict(pd.DataFrame({"c": [1.1]}))


def test_na_is_a_level_even_after_pandas_has_read_it(csv):
    model = fitted(path := csv(frame(region=["NA", "EU"])))
    assert list(model.encoded_feature_names_) == ["region=EU", "region=NA"]
    with pytest.warns(UserWarning, match="column 'region'.*taken as the level 'NA'"):
        np.testing.assert_array_equal(model.predict(pd.read_csv(path)), model.predict(path))


def test_a_later_target_is_read_as_the_fits_was(csv):
    model = RFMGPRegressor(**PLAIN | {"calibration_fraction": 0.4}).fit(
        csv(frame(x=range(N)), sep=";", decimal=","), "y"
    )
    assert (
        model.evaluate(csv("x;y\n3;1,234\n")).rmse
        == model.evaluate(pd.DataFrame({"x": [3], "y": [1.234]})).rmse
    )


def test_objects_keep_their_meaning():
    noon = datetime.datetime(2024, 1, 2, 12)
    mixed = frame(a=[1.5, "-", 2], t=np.array([datetime.date(2024, 1, 1), noon, None], object))
    clean = frame(a=[1.5, None, 2], t=[datetime.datetime(2024, 1, 1), noon, None])
    np.testing.assert_array_equal(fitted(mixed).encode(mixed), fitted(clean).encode(clean))
    zones = frame(t=[noon.replace(tzinfo=datetime.UTC), noon])
    for table in zones, zones[::-1], zones.astype({"t": str}):
        with pytest.raises(ValueError, match=r"'t' mix.* time zone"):
            fitted(table)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (
            [*map(str, np.arange(30) / 4), "free"],
            {},
            "'c' looks like numbers or dates, but has 'free' in row 31",
        ),
        (["03/04/2024", "01/05/2024"], {}, "'c' is ambiguous.*taken as labels"),
        (
            pd.Categorical(DAYS[:30].astype(str)),
            {},
            "'c' holds numbers or dates, but its type is a category",
        ),
        (
            np.arange(N) / 7,
            {"categorical_features": "c"},
            "As a category, 'c' tells little or nothing",
        ),
    ],
)
def test_a_measurement_that_becomes_labels_is_named(values, options, message):
    with pytest.warns(UserWarning, match=message):
        fitted(frame(c=values, x=range(N)), **options)


def test_a_few_numbers_and_a_word_are_labels_in_a_csv_file_too(csv):
    table = frame(rooms=["1", "2", "3", "4+"])
    with pytest.warns(UserWarning, match="'rooms'.*taken as labels"):
        model = fitted(csv(table))
    np.testing.assert_array_equal(model.predict(csv(table[:2])), fitted(table).predict(table[:2]))
