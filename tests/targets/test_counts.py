"""Counts and amounts over an exposure."""

import copy
from functools import cache, partial

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_tweedie_deviance

from scalerfm import ExtrapolationWarning, RFMGPRegressor, backtest, load
from synthetic import BALANCED, QUICK, covered, policies

TABLES = {
    "rare": partial(policies, rate=0.1),
    "overdispersed": partial(policies, rate=2, excess=0.5),
    "costs": partial(policies, power=1.6),
}


def fit(table, **options):
    roles = {role: options.pop(role, None) for role in ("sample_weight", "groups")}
    model = RFMGPRegressor(**QUICK | {"likelihood": "poisson"} | options)
    return model.fit(table, "claims", exposure="years", **roles)


@cache
def fitted(name):
    likelihood = "tweedie" if name == "costs" else "poisson"
    return fit(TABLES[name](10_000, 0)[0], **BALANCED, effort="balanced", likelihood=likelihood)


def error(model, table, mean):
    """The root mean square of the log of the ratio to the truth."""
    return np.sqrt(np.mean(np.log(model.predict(table) / mean) ** 2))


def deviance(table, mean, power):
    rates = table.claims / table.years, mean / table.years
    return (
        mean_tweedie_deviance(*rates, sample_weight=table.years, power=power) * table.years.mean()
    )


@pytest.mark.parametrize("name", TABLES)
def test_the_deviance_is_below_lightgbms(name):
    train, test = (TABLES[name](10_000, seed)[0] for seed in (0, 1))
    power = 1.6 if name == "costs" else 1
    objective = (
        {"objective": "tweedie", "tweedie_variance_power": power}
        if power > 1
        else {"objective": "poisson"}
    )

    def inputs(table):
        return np.c_[table.age, table.value, table.area == "city", table.area == "port"]

    data = lightgbm.Dataset(inputs(train), train.claims / train.years, weight=train.years)
    booster = lightgbm.train(
        objective | {"num_leaves": 6, "num_threads": 1, "verbose": -1}, data, 200
    )
    at_its_best = min(
        deviance(test, test.years * booster.predict(inputs(test), num_iteration=rounds), power)
        for rounds in (25, 50, 100, 200)
    )
    assert deviance(test, fitted(name).predict(test), power) < at_its_best


@pytest.mark.parametrize("name", TABLES)
def test_intervals_cover_and_quantiles_agree_with_the_cdf(name):
    model, (test, _) = fitted(name), TABLES[name](3_000, 1)
    for coverage in 0.5, 0.9, 0.99:
        assert covered(model.predict_interval(test, coverage), test.claims).mean() > coverage - 0.01
    levels = np.array([0.1, 0.6, 0.97])
    quantiles = model.predict_quantiles(test, levels)
    assert (quantiles[:, 0] == 0).mean() > 0.3 and (quantiles >= 0).all()
    assert (quantiles % 1 == 0).all() == (name != "costs")
    for level, own in zip(levels, quantiles.T, strict=True):
        assert (model.predict_cdf(test, own) >= level - 1e-6).all()
        assert (model.predict_cdf(test, 0.99 * own - 1e-9) < level).all()
    assert model.predict_cdf(test, 0 * test.claims).mean() == pytest.approx(
        (test.claims == 0).mean(), abs=0.04
    )


@pytest.mark.parametrize("name", TABLES)
def test_the_report_has_the_deviance_and_the_totals(name):
    model, (test, _) = fitted(name), TABLES[name](3_000, 1)
    report = model.evaluate(test)
    assert report.power == pytest.approx(1.6 if name == "costs" else 1, abs=0.05)
    assert report.deviance == pytest.approx(deviance(test, model.predict(test), report.power))
    assert report.predicted_total == pytest.approx(model.predict(test).sum())
    assert report.observed_total == pytest.approx(test.claims.sum())
    assert report.ece < 1e-3
    assert "predicted total" in repr(model.report_)


@pytest.mark.parametrize("name", TABLES)
def test_totals_hold_the_truth_and_are_not_much_wider_than_the_noise(name):
    model, (test, mean) = fitted(name), TABLES[name](4_000, 1)
    totals = model.predict_total(test, by="area").to_pandas()
    sums = (
        test.assign(squares=(test.claims - mean) ** 2)
        .groupby("area")[["claims", "squares"]]
        .sum()
        .to_numpy()
    )
    assert covered(totals[["lower", "upper"]].to_numpy(), sums[:, 0]).all()
    ratios = (totals.upper - totals.lower) / (2 * 1.96 * np.sqrt(sums[:, 1]))
    assert ratios.between(0.9, 2).all()


@pytest.mark.parametrize("name", TABLES)
def test_draws_have_the_mean_the_std_and_the_zeros(name):
    model, (test, _) = fitted(name), TABLES[name](200, 1)
    mean, std = model.predict(test, return_std=True)
    draws = model.sample_y(test, 400)
    assert (draws % 1 == 0).all() == (name != "costs")
    assert draws.mean() == pytest.approx(mean.mean(), rel=0.04)
    assert draws.var(1).mean() == pytest.approx(np.mean(std**2), rel=0.2)
    assert (draws == 0).mean() == pytest.approx(model.predict_cdf(test, 0 * mean).mean(), abs=0.03)
    functions = model.sample_y(test, 400, include_noise=False)
    assert functions.min() > 0 and functions.mean() == pytest.approx(mean.mean(), rel=0.02)


def test_the_calibration_mends_a_wrong_law():
    """These counts vary less than any negative binomial does."""
    table, mean = policies(3_000, 0, rate=100)
    table["claims"] = np.round(
        mean + 0.3 * np.sqrt(mean) * np.random.default_rng(0).normal(size=len(mean))
    )
    model = fit(table[:2_200], posterior="nystrom", calibration_fraction=0.3)
    assert 0.77 < model.evaluate(table[2_200:], coverage=0.8).coverage < 0.92
    assert model.sample_y(table[-50:], 300).std(1).mean() < 0.7 * np.sqrt(mean[-50:]).mean()


def test_exposure_is_read_from_the_fits_column_or_as_given():
    model, (test, _) = fitted("rare"), policies(50, 1)
    assert "years" not in model.feature_names_in_
    bare = test.drop(columns="years")
    rate = model.predict(test, exposure=1)
    for table, given in (test, None), (bare, test.years), (bare.assign(t=test.years), "t"):
        np.testing.assert_allclose(model.predict(table, exposure=given), rate * test.years)
        total = model.predict_total(table, exposure=given)["total"][0].as_py()
        assert total == pytest.approx(rate @ test.years)
    with pytest.warns(UserWarning, match="each got an exposure of 1"):
        np.testing.assert_allclose(model.predict(bare), rate)
    for method in model.evaluate, copy.copy(model).update, copy.copy(model).calibrate:
        with pytest.raises(ValueError, match="fitted with exposure, so these rows need theirs"):
            method(bare)


@pytest.mark.parametrize("name", ["rare", "costs"])
def test_nothing_happens_in_no_exposure(name):
    model, test = fitted(name), policies(5, 1)[0].assign(years=0.0, claims=0)
    assert (
        not model.predict_table(test).to_pandas()[["mean", "std", "lower", "upper"]].any(axis=None)
    )
    assert not model.sample_y(test, 3).any()
    assert (model.predict_cdf(test, "claims") == 1).all()
    assert model.predict(test[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"claims": -1}, "In row 7, the target 'claims' is -1, but .* 0 or more"),
        ({"claims": 0.5}, "In row 7, the target 'claims' is 0.5, but .* whole numbers"),
        ({"years": -2}, "In row 7, the exposure 'years' is -2"),
        ({"years": np.nan}, "In row 7, the exposure 'years' is missing"),
        (
            {"years": 0, "claims": 2},
            "In row 7, the exposure 'years' is 0, but the target 'claims' is positive",
        ),
    ],
)
def test_an_impossible_row_is_named(changes, message):
    table = policies(100, 1)[0].astype({"claims": float})
    table.loc[7, list(changes)] = list(changes.values())
    model = copy.copy(fitted("rare"))
    for method in fit, model.evaluate, model.calibrate, model.update, model.observe:
        with pytest.raises(ValueError, match=message):
            method(table)


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({"likelihood": "gamma"}, {}, "likelihood='gamma' is not valid"),
        ({"likelihood": "gaussian"}, {"exposure": "years"}, "exposure is for counts"),
        ({"target_transform": "log1p"}, {}, "None under likelihood='poisson'"),
        ({"target_bounds": (0, 5)}, {}, "None under likelihood='poisson'"),
        ({"calibration": "residual"}, {}, "under likelihood='poisson'"),
        ({"noise": "constant"}, {}, "under likelihood='poisson'"),
        ({}, {"noise_variance": "years"}, "cannot be used with noise_variance"),
        ({}, {"y": ["claims", "years"]}, "cannot be used with several outputs"),
        ({}, {"y": np.zeros(100)}, "no rate to learn"),
    ],
)
def test_what_has_no_meaning_is_refused(options, given, message):
    with pytest.raises(ValueError, match=message):
        RFMGPRegressor(**{"likelihood": "poisson"} | options).fit(
            policies(100, 1)[0], **{"y": "claims"} | given
        )


def test_a_row_that_rules_the_total_is_named():
    table = policies(1_000, 0)[0]
    table.loc[5, "claims"] = 9_999
    with pytest.warns(
        UserWarning, match="In row 5, the target 'claims' is 9999, which is over 25%"
    ):
        RFMGPRegressor(likelihood="poisson").plan(table, "claims", exposure="years")


def test_a_gaussian_model_takes_no_exposure_and_reports_no_deviance(model, test):
    with pytest.raises(ValueError, match="exposure was given, but"):
        model.predict(test, exposure=2)
    assert "deviance" not in model.evaluate(test[:100]).to_dict()


@pytest.mark.parametrize("rate", [0.2, 30])
def test_a_model_without_rows_learns_the_rate_and_covers(rate):
    model = fit(policies(4_000, 0, rate)[0], keep_rows=False)
    test, mean = policies(2_000, 1, rate)
    assert not model._model.holds_rows
    assert error(model, test, mean) < (0.25 if rate < 1 else 0.05)
    assert model.evaluate(test, coverage=0.9).coverage > 0.89
    assert model.sample_y(test, 20).mean() == pytest.approx(model.predict(test).mean(), rel=0.05)


def test_a_short_table_is_cross_fitted():
    model = fit(policies(400, 0, rate=2, excess=0.3)[0])
    test, mean = policies(2_000, 1, rate=2, excess=0.3)
    assert model.n_calibration_rows_ == 400
    assert error(model, test, mean) < 0.3
    assert 0.89 < model.evaluate(test, coverage=0.9).coverage < 0.98
    assert "deviance" in model.report_.not_independent


@pytest.mark.parametrize("likelihood", ["poisson", "tweedie"])
def test_a_few_rows_of_an_array_with_one_event_give_about_their_rate(likelihood):
    x = np.random.default_rng(0).normal(size=(12, 2))
    model = RFMGPRegressor(**QUICK, likelihood=likelihood).fit(
        x, np.arange(12) == 3, exposure=np.full(12, 2)
    )
    np.testing.assert_allclose(model.predict(x, exposure=2), 1 / 12, rtol=0.9)


def test_without_trees_the_gp_learns_what_a_line_cannot():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(-2, 2, (1_500, 2)), columns=["a", "b"]).assign(years=1.0)
    mean = 40 * np.exp(np.sin(table.a * table.b))
    table["claims"] = rng.poisson(mean)
    model = fit(table[:1_000], trees=False, calibration_fraction=0.1)
    assert not model.has_trees_
    assert error(model, table[1_000:], mean[1_000:]) < 0.1


def test_a_row_counts_by_its_weight():
    table, _ = policies(3_000, 0, rate=2)
    doubled, mean = policies(3_000, 1, rate=4)
    both = pd.concat([table.assign(w=1.0), doubled.assign(w=9.0)], ignore_index=True)
    model = fit(both, sample_weight="w")
    assert model.predict(doubled).sum() / mean.sum() == pytest.approx(0.95, abs=0.03)


def test_groups_do_not_vouch_for_themselves():
    def fleets(seed):
        rng = np.random.default_rng(seed)
        table, mean = policies(200, seed, rate=1)
        rows = np.arange(200).repeat(15)
        claims = rng.poisson((mean * rng.gamma(2, 0.5, 200))[rows])
        return table.iloc[rows].assign(claims=claims, fleet=1_000 * seed + rows), mean[rows]

    model = fit(fleets(0)[0], groups="fleet", calibration_fraction=0.3)
    test, mean = fleets(1)
    assert error(model, test, mean) < 0.35
    assert model.evaluate(test, coverage=0.9).coverage > 0.89


@pytest.mark.filterwarnings("ignore:Over a fifth of these rows lie further out")
def test_growth_carries_on_into_the_future():
    table, mean = policies(4_400, 0, rate=1)
    table["day"] = np.arange(4_400) // 10
    mean *= np.exp(table.day / 200)
    table["claims"] = np.random.default_rng(1).poisson(mean)
    model = fit(table[:4_000], order_by="day")
    assert model.predict(table[4_000:]).sum() / mean[4_000:].sum() == pytest.approx(1, abs=0.07)
    report = backtest(model, table, "claims", windows=2, start=0.8)
    assert report.coverage > 0.94 and report.observed_total == table.claims[3_520:].sum()


@pytest.mark.parametrize("factor", [0.5, 1.4, 10])
def test_an_update_follows_a_jump_in_a_rare_rate(factor, tmp_path):
    model = copy.copy(fitted("rare"))
    with pytest.warns(UserWarning, match="has jumped by a factor of"):
        model.update(policies(8_000, 2, rate=0.1 * factor)[0])
    model.save(tmp_path)
    test, mean = policies(1_000, 1, rate=0.1 * factor)
    assert load(tmp_path).predict(test).sum() / mean.sum() == pytest.approx(1, abs=0.12)


def test_an_update_learns_a_local_change_and_ordinary_rows_move_nothing():
    model = copy.copy(fitted("overdispersed"))
    test, mean = TABLES["overdispersed"](1_000, 1)
    before = error(model, test, mean)
    assert error(model.update(TABLES["overdispersed"](3_000, 2)[0]), test, mean) < 1.1 * before

    changed = policies(20_000, 3, rate=3, excess=0.5)[0].query("value > 1.5")
    ratio = -model.predict(test)
    ratio = model.update(changed).predict(test) / -ratio
    assert ratio[test.value > 1.6].mean() > 1.2
    assert ratio[test.value < 0].mean() == pytest.approx(1, abs=0.05)


def test_a_new_level_is_flagged_until_an_update_teaches_its_rate():
    model = copy.copy(fitted("overdispersed"))
    added, (test, mean) = (policies(600, seed, rate=12, excess=0.5) for seed in (2, 3))
    test = test.assign(area="isle")
    with pytest.warns(ExtrapolationWarning, match="in column 'area'"):
        assert model.predict_table(test)["extrapolating"].to_numpy().all()
    model.update(added[0].assign(area="isle"))
    assert model.predict(test).sum() / mean.sum() == pytest.approx(1, abs=0.15)
