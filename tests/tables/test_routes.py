"""A value means the same by every route: as a frame, as Parquet, as partition folders and as CSV."""

import datetime
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pytest

from scalerfm import RFMGPRegressor
from small_tables import DAYS, N, fitted, frame
from synthetic import PLAIN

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


def test_targets_weights_and_groups_are_the_same_by_every_route(csv):
    table = frame(x=np.arange(N) / 7, shop=[f"{shop:05}" for shop in range(30)], w=[1.0, 2.5])
    expected = fitted(table, sample_weight="w", groups="shop").predict(table)
    for data in csv(table, sep=";", decimal=","), pd.read_csv(csv(table)), table.astype(str):
        np.testing.assert_allclose(
            fitted(data, sample_weight="w", groups="shop").predict(table), expected, atol=1e-9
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
