"""Totals against a dense covariance, and against groups and days that share an error."""

import copy
from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import nnls

from scalerfm import ExtrapolationWarning, RFMGPRegressor, load
from scalerfm._conformal import Errors, Traits
from scalerfm._totals import Partitions, Sharing, cell_sums
from synthetic import PLAIN, wave

SMALL = PLAIN | {"features": ["a", "b"], "n_neighbours": 16, "trees": False, "effort": "balanced"}


def shops(n_shops, seed, shared=1.0, first=0):
    """Of 2 to 12 rows each, which share an error. A shop's number also serves as a day's."""
    rng = np.random.default_rng(seed)
    shop = np.repeat(np.arange(n_shops), rng.integers(2, 13, n_shops))
    x, _, mean, _ = wave(len(shop), seed)
    y = 10 + mean + shared * rng.normal(size=n_shops)[shop] + rng.normal(size=len(shop))
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "shop": first + shop, "y": y})


def coverage(model, table, by):
    totals = model.predict_total(table, by, coverage=0.9).to_pandas()
    truth = table.groupby(by).y.sum().to_numpy()
    return ((totals.lower <= truth) & (truth <= totals.upper)).mean()


def width(totals):
    return totals["upper"].to_numpy() - totals["lower"].to_numpy()


@pytest.fixture(scope="module")
def grouped():
    return RFMGPRegressor(**SMALL).fit(shops(1_500, seed=0), "y", groups="shop")


@pytest.fixture(scope="module")
def new():
    return shops(2_000, seed=1, first=1_500)


def test_shares_and_variances_are_those_of_dense_matrices():
    rng = np.random.default_rng(0)
    n = 300
    group, label = rng.integers([[40], [5]], size=(2, n))
    z = rng.normal(size=n) + rng.normal(size=40)[group] + rng.normal(size=5)[label]
    z /= np.sqrt(np.mean(z**2))
    numbers = {"x": rng.normal(size=n).astype(np.float32)}
    traits = Traits(np.arange(n), group, np.zeros(n), numbers, {"label": label.astype(np.int32)})
    errors = Errors(z, np.ones(n), traits)
    partitions = Partitions.of(errors, [])
    sharing = Sharing.fit(errors, partitions, n_training=n)

    cells = partitions.cells(traits)
    together = (cells[:, :, None] == cells[:, None]) & ~np.eye(n, dtype=bool)
    shares, _ = nnls(together.reshape(len(cells), -1).T, np.outer(z, z).ravel())
    shares[0] += (np.eye(n) + np.tensordot(shares[1:], together[1:], 1)).mean()
    assert shares[1] > 0.1
    np.testing.assert_allclose(sharing.shares, shares, atol=1e-6)

    keys, a = rng.integers(3, size=n), rng.normal(size=n)
    each = (keys == np.arange(3)[:, None]) * a
    correlation = np.eye(n) + np.tensordot(sharing.shares, together, 1)
    variances, _ = sharing.variances(cell_sums(keys, cells, a), np.arange(3))
    np.testing.assert_allclose(variances, (each @ correlation @ each.T).diagonal())


def test_new_groups_are_covered_alone_and_together(grouped, new):
    assert 0.85 < coverage(grouped, new, "shop") < 0.96
    assert 0.85 < coverage(grouped, new.assign(chain=new.shop // 8), "chain") < 0.96
    _, std = grouped.predict(new, return_std=True)
    independent = 2 * 1.96 * np.sqrt(pd.Series(std**2).groupby(new.shop).sum())
    assert np.median(width(grouped.predict_total(new, "shop")) / independent) > 1.7


def test_later_days_are_covered_and_a_long_total_is_not_supported(new):
    model = RFMGPRegressor(order_by="shop", **SMALL).fit(shops(1_500, seed=0), "y")
    assert 0.85 < coverage(model, new, "shop") < 0.96
    assert 0.85 < coverage(model, new.assign(week=new.shop // 7), "week") < 0.99
    with pytest.warns(UserWarning, match="cannot support 1 of 1 totals.*19 windows that long"):
        whole = model.predict_total(new).to_pylist()[0]
    assert whole["lower"] < new.y.sum() < whole["upper"] < 2 * new.y.sum()
    with pytest.raises(ValueError, match="no column 'shop'"):
        model.predict_total(new[["a", "b"]])


def test_many_rows_share_the_error_of_a_short_fit():
    """Cross-fitted errors cancel within a level, so they do not show this."""

    def levels(n, seed):
        rng = np.random.default_rng(seed)
        level = rng.integers(60, size=n)
        return pd.DataFrame({"level": level.astype(str), "y": np.cos(level) + rng.normal(size=n)})

    model = RFMGPRegressor(**PLAIN | {"calibration_fraction": "auto", "trees": False})
    assert coverage(model.fit(levels(600, 0), "y"), levels(12_000, 1), "level") > 0.8


def test_a_total_is_the_weighted_sum_of_the_means(grouped, new):
    rows = new[:200].assign(w=np.linspace(-1, 2, 200), sign=np.where(new.a[:200] > 0, "+", None))
    totals = grouped.predict_total(rows, ["sign", "shop"], "w").to_pandas()
    means = rows.assign(mean=rows.w * grouped.predict(rows)).groupby(["sign", "shop"], dropna=False)
    expected = means["mean"].agg(rows="size", total="sum").reset_index()
    pd.testing.assert_frame_equal(totals[list(expected)], expected)
    assert list(totals) == ["sign", "shop", "rows", "total", "lower", "upper"]

    once, negated = (grouped.predict_total(rows, weights=[w] * 200) for w in (1, -3))
    assert negated["upper"][0].as_py() == pytest.approx(-3 * once["lower"][0].as_py())
    assert grouped.predict_total(rows[:0], "shop").num_rows == 0


def test_every_route_gives_the_same_totals(grouped, new, tmp_path):
    rows = new[:300].assign(chain=lambda rows: (rows.shop % 3).map("abc".__getitem__), w=2.0)
    expected = grouped.predict_total(rows, "chain", "w").to_pandas()
    grouped.save(tmp_path / "model")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    (folder := tmp_path / "parts").mkdir()
    for start in 0, 100, 200:
        rows[start : start + 100].astype({"chain": "category"}).to_parquet(
            folder / f"{start}.parquet"
        )
    lazy = dd.from_pandas(rows, 2)
    for totals in (
        load(tmp_path / "model").predict_total(tmp_path / "rows.csv", "chain", "w"),
        grouped.predict_total(folder, "chain", rows.w),
        grouped.predict_total(rows.to_dict("records"), list(rows.chain), "w"),
        grouped.predict_total(lazy, lazy.chain, lazy.w),
    ):
        pd.testing.assert_frame_equal(totals.to_pandas().rename(columns={"key": "chain"}), expected)


def test_blocks_add_up(grouped):
    rows = shops(10_000, seed=2).sample(frac=1, random_state=0).assign(k=lambda t: t.shop % 5)
    assert len(rows) > 65_536
    together = grouped.predict_total(rows, "k").to_pandas()
    alone = grouped.predict_total(rows[rows.k == 3], "k").to_pandas()
    pd.testing.assert_frame_equal(together[3:4].reset_index(drop=True), alone)


def test_without_its_groups_a_total_is_taken_for_one(grouped, new):
    rows = new[:100]
    unnamed = rows.drop(columns="shop")
    by_shop = grouped.predict_total(rows, "shop")
    np.testing.assert_allclose(width(grouped.predict_total(unnamed, rows.shop)), width(by_shop))
    assert width(grouped.predict_total(unnamed)) > 2 * width(grouped.predict_total(rows))


def test_calibrating_again_learns_what_is_shared(grouped, new):
    unshared = shops(500, seed=3, shared=0)
    again = copy.copy(grouped).calibrate(unshared)
    assert 0.85 < coverage(again, shops(1_000, seed=4, shared=0), "shop") < 0.96
    again.calibrate(unshared[unshared.shop < 10])
    with pytest.warns(UserWarning, match="needs 19 groups, and they have 10"):
        again.predict_total(new[:50], "shop")


def test_calibrating_without_the_groups_keeps_what_they_share(grouped, new):
    unnamed = shops(500, seed=3).drop(columns="shop")
    assert coverage(copy.copy(grouped).calibrate(unnamed), new, "shop") > 0.85

    first = copy.copy(grouped)
    first._model = grouped._model.with_heads([replace(grouped._head, calibration=None)])
    with pytest.warns(UserWarning, match="had no complete 'shop'"):
        first.calibrate(unnamed).predict_total(new[:50], "shop")


def test_rows_beyond_the_data_share_their_doubt(model, test):
    near = test[:400].assign(vehicle="car")
    with pytest.warns(ExtrapolationWarning):
        unseen = model.predict_total(near.assign(vehicle="ship"))
    assert width(unseen) / 400 > 5  # the minutes by which bikes differ
    assert width(unseen) > 3 * width(model.predict_total(near))


@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
@pytest.mark.filterwarnings("ignore:These keys are not input columns")
@pytest.mark.parametrize("posterior", ["exact", "nystrom", "vecchia"])
def test_a_total_in_a_gap_has_the_variance_of_the_gps_covariance(posterior):
    x, y, *_ = wave(1_500, seed=0)
    seen = np.hypot(x[:, 0], x[:, 1]) > 0.7
    model = RFMGPRegressor(**PLAIN | {"posterior": posterior}).fit(x[seen], y[seen])
    gap = np.random.default_rng(1).uniform(-0.45, 0.45, (450, 3))
    halves = gap[:, 0] > 0
    weights = 1 + gap[:, 1]
    covariance = model.predict(gap, return_cov=True)[1]
    sums = weights * np.array([~halves, halves])
    sd = np.sqrt((sums @ covariance @ sums.T).diagonal())
    assert (sd > 3 * np.sqrt(sums**2 @ covariance.diagonal())).all()
    totals = model.predict_total(gap, halves, weights, coverage=0.9).to_pandas()
    np.testing.assert_allclose(totals.upper - totals.total, 1.645 * sd, rtol=0.25)


def test_a_total_is_never_below_the_mass_of_its_rows():
    table = shops(60, seed=0).assign(y=lambda rows: (rows.y - 11).clip(lower=0))
    model = RFMGPRegressor(**SMALL | {"calibration": "sharp"}, target_transform="log1p")
    assert model.fit(table, "y").predict_total(table[:1], coverage=0.98)["lower"][0].as_py() == 0


def test_bounds_hold_for_a_total():
    table = shops(60, seed=0).assign(y=lambda rows: (rows.y - 11).clip(lower=0))
    model = RFMGPRegressor(target_bounds=(0, None), **SMALL).fit(table, "y")
    assert model.predict_total(table[:1], coverage=0.98)["lower"][0].as_py() == 0
    assert model.predict_total(table[:1], weights=[-1], coverage=0.98)["upper"][0].as_py() == 0


def test_what_cannot_be_totalled_is_said(model, test):
    rows = test[:20]
    with pytest.warns(UserWarning, match="keys are not input columns"):
        model.predict_total(rows, np.arange(20) // 5)
    for options, message in (
        ({"by": "zones"}, "Did you mean 'zone'"),
        ({"by": "total"}, "also a column of the result"),
        ({"weights": "junk"}, "weights has a missing value"),
        ({"weights": [1, 2]}, r"shape \(2,\) for 20 rows"),
        ({"coverage": 90}, "coverage=90 is not valid"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict_total(rows.assign(total=1), **options)
    older = copy.copy(model)
    older._model = model._model.with_heads(
        [replace(model._head, calibration=replace(model._head.calibration, errors=None))]
    )
    with pytest.raises(ValueError, match="saved by an earlier release"):
        older.predict_total(rows)
