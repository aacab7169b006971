"""A value means the same by every route: as a frame, as Parquet, as partition folders and as CSV."""

import datetime
import itertools
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pytest

from scalerfm import RFMGPRegressor, RFMRegressor, load
from synthetic import PLAIN, rmse

N = 120
DAYS = pd.date_range("2024-01-01", periods=60)


def fitted(data, y="y", **parameters):
    """Its coordinates are all that a model sees of a table, so the cheapest fit serves."""
    roles = {
        name: parameters.pop(name) for name in ("sample_weight", "groups") if name in parameters
    }
    cheap = {"n_rounds": 1, "feature_matrix": "identity", "lengthscale": 2.0, "ridge": 0.1}
    return RFMRegressor(**cheap, random_state=0, **parameters).fit(data, y, **roles)


def frame(**columns):
    """Each column's values are repeated to fill the rows."""
    repeated = {
        name: pd.Series(values).iloc[np.arange(N) % len(values)] for name, values in columns.items()
    }
    table = pd.DataFrame({name: values.reset_index(drop=True) for name, values in repeated.items()})
    return table.assign(y=np.sin(np.arange(N)))


@pytest.fixture
def new_path(tmp_path):
    numbers = itertools.count()
    return lambda suffix="": tmp_path / f"{next(numbers)}{suffix}"


@pytest.fixture
def csv(new_path):
    def csv(content, **options):
        text = content if isinstance(content, str) else content.to_csv(index=False, **options)
        (path := new_path(".csv")).write_text(text, encoding="utf-8")
        return path

    return csv


# The values that a column draws from. Those in DECLARED are named in `categorical_features`.
POOLS = {
    "float": [0.125, 1.234, -7.5, 1234.5, 2.0, np.nan],
    "whole": pd.array([7, 8, 1200, None], "Int64"),
    "flag": [True, False],
    "maybe": pd.array([True, False, None], "boolean"),
    "day": [day.date() for day in DAYS[::7]] + [datetime.date(9999, 12, 31)],
    "time": DAYS[::5] + pd.Timedelta(hours=7, minutes=30),
    "utc": (DAYS[::9] + pd.Timedelta(hours=23)).tz_localize("UTC"),
    "iso": [str(day.date()) for day in DAYS[::6]],
    "dashed": ["1.5", "20", "-", "0.25"],
    "zip": ["01234", "99501", "00501"],
    "answer": ["TRUE", "FALSE", "UNKNOWN"],
    "region": ["NA", "EU", "São Paulo", "a/b c"],
    "engine": ["1.0", "2.0", "2.0T"],
    "code": pd.array([7, 8, 10, None], "Int64"),
    "dose": np.float32([0.1, 0.25, 3]),
    "batch": DAYS[[1, 2, 33, 45]],
}
DECLARED = ["engine", "code", "dose", "batch"]


def write_route(route, table, key, path):
    """The table by that route. Partition folders hold the rows in another order."""
    arrow = pa.Table.from_pandas(table, preserve_index=False)
    match route:
        case "pandas":
            return table
        case "arrow":
            return arrow
        case "polars":
            return pl.from_arrow(arrow)
        case "parquet":
            table.to_parquet(path)
        case "folders":
            table.to_parquet(path, partition_cols=[key])
        case "bare folders":
            ds.write_dataset(
                arrow.replace_schema_metadata(),
                path,
                format="parquet",
                partitioning=[key],
                partitioning_flavor="hive",
            )
        case "polars folders":
            pl.from_arrow(arrow).write_parquet(path, partition_by=key)
        case "dask files":
            dd.from_pandas(table, 2, sort=False).to_parquet(path)
        case "feather":
            table.to_feather(path := path.with_suffix(".Feather"), chunksize=7)
        case "polars feather":
            pl.from_arrow(arrow).write_ipc(path := path.with_suffix(".arrow"))
        case "json lines":
            pl.from_arrow(arrow).write_ndjson(path := path.with_suffix(".jsonl"))
        case "csv":
            table.to_csv(path := path.with_suffix(".csv"))
        case "arrow csv":
            pyarrow.csv.write_csv(arrow, path := path.with_suffix(".csv"))
        case "european csv":
            european = (
                table.assign(dashed=table.dashed.str.replace(".", ","))
                if "dashed" in table
                else table
            )
            european.to_csv(path := path.with_suffix(".csv"), sep=";", decimal=",", index=False)
        case "read_csv":
            table.to_csv(path, index=False)
            return pd.read_csv(path)
    return path


ROUTES = [
    "pandas",
    "arrow",
    "polars",
    "parquet",
    "folders",
    "bare folders",
    "polars folders",
    "dask files",
]
ROUTES += [
    "csv",
    "arrow csv",
    "european csv",
    "read_csv",
    "feather",
    "polars feather",
    "json lines",
]


@pytest.mark.filterwarnings("ignore:.*which pandas reads as null")
@pytest.mark.parametrize("seed", range(len(ROUTES)))
def test_one_table_gives_one_result_by_every_route_whatever_other_rows_it_holds(seed, new_path):
    rng = np.random.default_rng(seed)
    pools = {name: pd.Series(values) for name, values in POOLS.items()}
    columns = {
        name: pool[rng.permutation(N) % len(pool)].reset_index(drop=True)
        for name, pool in pools.items()
    }
    table = pd.DataFrame(columns).assign(y=rng.normal(size=N))
    options = {"features": list(POOLS), "categorical_features": DECLARED}
    if ROUTES[seed] == "read_csv":  # which has made numbers of the codes
        options["categorical_features"] = [*DECLARED, "zip"]
    reference = fitted(table, **options)
    model = fitted(write_route(ROUTES[seed], table, rng.choice(list(POOLS)), new_path()), **options)
    model = pickle.loads(pickle.dumps(model))

    for route in ROUTES:
        rows = table.iloc[rng.choice(N, rng.choice([1, 2, 9]), replace=False)]
        key = rng.choice(list(POOLS))
        if route == "european csv" and ROUTES[seed] != route:  # alone, 1,234 is rightly refused
            rows = pd.concat([rows, table[table["float"] == 0.125][:1]])
        actual = model.encode(write_route(route, rows, key, new_path()))
        expected = reference.encode(rows)
        if "folders" in route:
            actual, expected = (
                each[np.argsort(each @ np.sqrt(np.arange(2, 2 + each.shape[1])))]
                for each in (actual, expected)
            )
        if ROUTES[seed] == "read_csv":  # its null, in place of "NA", ranks last among equals
            actual, expected = np.sort(actual), np.sort(expected)
        np.testing.assert_allclose(actual, expected, atol=1e-5, err_msg=f"{route}, by {key}")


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


def test_targets_weights_and_groups_are_the_same_by_every_route(csv):
    table = frame(x=np.arange(N) / 7, shop=[f"{shop:05}" for shop in range(30)], w=[1.0, 2.5])
    expected = fitted(table, sample_weight="w", groups="shop").predict(table)
    for data in csv(table, sep=";", decimal=","), pd.read_csv(csv(table)), table.astype(str):
        np.testing.assert_allclose(
            fitted(data, sample_weight="w", groups="shop").predict(table), expected, atol=1e-9
        )


def test_a_later_target_is_read_as_the_fits_was(csv):
    model = RFMGPRegressor(**PLAIN | {"calibration_fraction": 0.4}).fit(
        csv(frame(x=range(N)), sep=";", decimal=","), "y"
    )
    assert (
        model.evaluate(csv("x;y\n3;1,234\n")).rmse
        == model.evaluate(pd.DataFrame({"x": [3], "y": [1.234]})).rmse
    )


def test_dates_order_the_rows_by_every_route(new_path, csv):
    table = frame(day=DAYS.date, x=np.arange(N) / 7).sort_values("day", ignore_index=True)
    table.to_parquet(folders := new_path(), partition_cols=["day"])
    model = RFMGPRegressor(**PLAIN, order_by="day", horizon="7d")
    expected = model.fit(table, "y").predict(table)
    as_text = table.astype({"day": str})
    for data in folders, pd.read_parquet(folders)[list(table)], as_text, csv(table):
        np.testing.assert_array_equal(model.fit(data, "y").predict(table), expected)


def test_a_stored_index_is_no_feature_but_can_be_named(new_path):
    table = frame(x=np.arange(N) / 7, day=DAYS).set_index("day")
    table.to_parquet(path := new_path())
    dd.from_pandas(table.reset_index(drop=True), 2).to_parquet(parts := new_path())
    for data in parts, pl.read_parquet(parts):
        assert list(fitted(data).feature_names_in_) == ["x"]
    for data in table, path, pa.table(table), dd.from_pandas(table, 2, sort=False):
        assert list(fitted(data).feature_names_in_) == ["x"]
        model = fitted(data, features=["day", "x"])
        np.testing.assert_array_equal(model.predict(table), model.predict(table.reset_index()))


def test_a_category_of_numbers_stays_one_in_parquet(new_path):
    table = frame(c=pd.Categorical([7, 8, 9]), zip=["1", "2"])
    table.to_parquet(path := new_path())
    table.to_parquet(folders := new_path(), partition_cols=["c", "zip"])
    for data in table, path, folders, dd.from_pandas(table, 2):
        assert list(fitted(data).encoded_feature_names_) == ["c=7", "c=8", "c=9", "zip=1", "zip=2"]


@pytest.mark.filterwarnings("ignore:.*that the model was fitted to")
def test_bins_and_periods_work_as_features_and_as_groups(new_path, csv):
    table = frame(
        band=pd.cut([1, 2, 9], [0, 1.5, 5, 10]),
        month=pd.period_range("2024-01", periods=4, freq="M"),
    )
    model = RFMGPRegressor(**PLAIN | {"calibration_fraction": 0.4}).fit(table, "y")
    assert list(model.encoded_feature_names_[[0, 3]]) == ["band=(5.0, 10.0]", "month"]
    table.astype({"band": "interval"}).to_parquet(path := new_path())
    for data in table, csv(table), path, dd.from_pandas(table, 2):
        np.testing.assert_array_equal(np.asarray(model.predict(data)), model.predict(table))
        assert list(model.evaluate(data, by="band").by_group) == [
            "(0.0, 1.5]",
            "(1.5, 5.0]",
            "(5.0, 10.0]",
        ]
    for by in "month", table.month:
        assert list(model.evaluate(table, by=by).by_group) == [
            "2024-01",
            "2024-02",
            "2024-03",
            "2024-04",
        ]


def test_polars_widest_integers_are_numbers():
    table = pl.from_pandas(frame(x=range(N), n=[1, 5]))
    wide = table.cast({"n": pl.Int128}).with_columns(unused=pl.lit(2**100, pl.Int128))
    expected = fitted(table).predict(table)
    for data in wide, wide.lazy():
        np.testing.assert_array_equal(fitted(data, features=["x", "n"]).predict(data), expected)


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


@pytest.mark.parametrize("share", [0.01, 0.7])
@pytest.mark.parametrize(
    "placeholders", [["9999-12-31"], ["0001-01-01"], ["1900-01-01", "2099-12-31"], ["1970-01-01"]]
)
def test_placeholders_leave_ordinary_dates_unharmed(placeholders, share):
    days = np.datetime64("2023-01-01", "us") + np.arange(300) * np.timedelta64(1, "D")
    ordinary = pd.DataFrame({"t": days, "y": np.arange(300) / 100})
    count = round(300 * share / (1 - share))
    others = pd.DataFrame({"t": np.resize(np.array(placeholders, "M8[us]"), count), "y": 9.0})
    model = fitted(pd.concat([ordinary, others]))
    coordinates = model.encode(ordinary)
    np.testing.assert_array_equal(
        coordinates[:, : -len(placeholders)], fitted(ordinary).encode(ordinary)
    )
    assert not coordinates[:, -len(placeholders) :].any()
    assert model.encode(others)[:, -len(placeholders) :].sum(1).tolist() == [1] * count


def test_two_eras_are_both_ordinary():
    table = frame(
        t=[*pd.date_range("1990-01-01", periods=20), *pd.date_range("2024-01-01", periods=100)]
    )
    assert not any("placeholder" in name for name in fitted(table).encoded_feature_names_)


def test_placeholders_are_not_the_future():
    days = np.datetime64("2023-01-01", "us") + np.arange(300) * np.timedelta64(1, "D")
    table = pd.DataFrame({"t": days, "y": np.arange(300) / 100})
    spoilt = table.assign(t=table.t.where(table.index % 10 > 0, np.datetime64("9999-12-31", "us")))
    with pytest.warns(UserWarning, match="'t' has 30 dates far beyond"):
        model = RFMGPRegressor(**PLAIN, order_by="t").fit(spoilt, "y")
    assert rmse(model.predict(table[:200]), table.y[:200]) < 0.1


def test_no_rows_give_one_empty_block(model, test, csv, new_path):
    test[:0].to_parquet(path := new_path())
    for data in test[:0], csv(test[:0]), path, pl.from_pandas(test[:0]):
        assert model.encode(data).shape == (0, len(model.encoded_feature_names_))


def test_names_match_as_a_csv_header_would_have_them(csv):
    table = frame(**{"price ": [1.5, 2, 4]})
    np.testing.assert_array_equal(
        fitted(table).predict(csv(table)), fitted(csv(table)).predict(table)
    )


def test_copied_keys_have_their_types_unless_in_doubt(model, test, new_path):
    table = pa.table(
        test[:3].assign(year=2024, size=["1", "2", "2T"], zip="01234")
    ).replace_schema_metadata()
    keys = ["year", "size", "zip"]
    ds.write_dataset(
        table, path := new_path(), format="parquet", partitioning=keys, partitioning_flavor="hive"
    )
    assert (
        model.predict_table(path, keep=keys).select(keys).to_pydict()
        == table.select(keys).to_pydict()
    )


@pytest.mark.parametrize(
    "levels",
    [["01234", "99501"], DAYS[[0, 24]].date, pd.period_range("2024Q1", "2024Q2", freq="Q")],
)
@pytest.mark.parametrize("features", [["x"], ["x", "g"]])
@pytest.mark.filterwarnings("ignore:.*that the model was fitted to")
def test_a_calibration_group_is_found_by_every_route(levels, features, csv):
    table = frame(g=levels, x=np.arange(N) / 7)
    later = pd.concat([table] * 2).assign(y=lambda rows: rows.y * (1 + 9 * (rows.index % 2)))
    model = RFMGPRegressor(**PLAIN, features=features).fit(table, "y").calibrate(csv(later), by="g")
    expected = model.predict_interval(table[:2], 0.8)
    assert np.diff(expected[1]) > 2 * np.diff(expected[0])
    for data in csv(table[:2]), pd.read_csv(csv(table[:2])):
        np.testing.assert_allclose(model.predict_interval(data, 0.8), expected, atol=1e-9)
