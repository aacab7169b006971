"""Added rows that differ from the fit's: by a jump, by their noise, or by a new level."""

import copy
import functools
import warnings

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPClassifier, RFMGPRegressor, load
from synthetic import QUICK, covered, rmse

NOISE = 0.2
LIGHT = QUICK | {"refine": False, "calibration_fraction": 0.2, "features": ["a", "b", "kind"]}
# For each case: the rows of its fit, its parameters and its targets.
CASES = {
    "exact": (500, {}, "y"),
    "nystrom": (1_500, {"posterior": "nystrom"}, "y"),
    "vecchia": (2_500, {"refine": True, "trees": True}, "y"),
    "log": (1_500, {"posterior": "vecchia", "target_transform": "log"}, "exp"),
    "several": (1_500, {"posterior": "vecchia"}, ["twice", "y"]),
}
every_case = pytest.mark.parametrize("case", CASES)


def table(n, seed, kinds="pqr", jump=0.0, slope=1.0, noise=NOISE):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(-2, 2, (2, n))
    kind = rng.choice(list(kinds), n)
    mean = np.sin(2 * a) + slope * b + (kind == "p") + jump
    y, other = mean + noise * rng.normal(size=(2, n))
    columns = {"a": a, "b": b, "kind": kind, "y": y, "exp": np.exp(y), "twice": 2 * other}
    return pd.DataFrame(columns | {"label": np.where(y > 0.3, "high", "low")})


@functools.cache
def _fitted(case):
    if case == "classes":
        return RFMGPClassifier(**LIGHT).fit(table(1_500, 0), "label")
    n, parameters, target = CASES[case]
    return RFMGPRegressor(**LIGHT | parameters).fit(table(n, 0), target)


def fitted(case):
    return copy.copy(_fitted(case))


def last_output(model):
    return model.output("y") if hasattr(model, "output_names_") else model


def assert_tight_and_honest(model, rows, noise=NOISE):
    """The mean, the intervals, the totals and the draws are all right."""
    model = last_output(model)
    is_log = model.target_transform == "log"
    truth, unit = (rows.exp, np.log) if is_log else (rows.y, np.asarray)
    mean, intervals = model.predict(rows), model.predict_interval(rows)
    assert rmse(unit(mean), rows.y) < 1.4 * noise
    assert covered(intervals, truth).mean() > 0.9
    assert np.diff(unit(intervals)).mean() < 1.6 * 3.92 * noise
    assert covered(intervals, mean).all()
    (total,) = model.predict_total(rows, coverage=0.99).to_pylist()
    assert total["lower"] < truth.sum() < total["upper"]
    assert covered(intervals[:100], np.median(model.sample_y(rows[:100], 50), 1)).all()


def calls(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@pytest.mark.parametrize("case", [*CASES, "classes"])
def test_rows_like_the_fits_leave_the_calibration_alone(case):
    model = fitted(case)
    for rows in [table(600, 1), *calls(table(100, 2), 20)]:
        model.update(rows)
    after, before = (last_output(each)._head for each in (model, _fitted(case)))
    assert after.calibration is before.calibration
    assert getattr(after, "offset_value", 0) == 0


@every_case
@pytest.mark.parametrize("size", [6, 1_000])
def test_an_update_follows_a_jump(case, size):
    model = fitted(case)
    with pytest.warns(UserWarning, match="has jumped by|no longer holds") as caught:
        for rows in calls(table(max(size, 60), 1, jump=2), size):
            model.update(rows)
    assert any("has jumped by" in str(each.message) for each in caught)
    assert_tight_and_honest(model, table(1_000, 2, jump=2))


@every_case
def test_the_mean_the_draws_and_the_totals_follow_observe(case, tmp_path):
    model = fitted(case)
    with pytest.warns(UserWarning, match="Coverage has fallen"):
        for rows in calls(table(400, 1, jump=-3), 50):
            model.observe(rows)
    model.save(tmp_path)
    assert_tight_and_honest(load(tmp_path), table(1_000, 2, jump=-3))


def test_a_jump_beyond_the_fences_is_followed_but_a_placeholder_is_not():
    jumped, stuck = fitted("exact"), fitted("exact")
    with warnings.catch_warnings(action="ignore"):
        for rows in calls(table(100, 1), 10):
            jumped.observe(rows.assign(y=rows.y + 500))
            stuck.update(rows.assign(y=-999.0))
    test = table(300, 2)
    assert rmse(jumped.predict(test), test.y + 500) < 1.4 * NOISE
    assert rmse(stuck.predict(test), test.y) < 1.4 * NOISE


def test_explanations_comparables_and_exports_follow_a_jump():
    model, added, test = fitted("exact"), table(200, 1, jump=2), table(20, 2)
    with pytest.warns(UserWarning, match=r"'y' has jumped by \+(1\.9|2)"):
        model.update(added)
    near = model.neighbours(test).to_pandas()
    np.testing.assert_allclose(near.target, np.r_[table(500, 0).y, added.y][near.row])
    explanation = model.explain(test, n_background=4)
    np.testing.assert_allclose(
        explanation.values.sum(1) + explanation.base_values, model.predict(test)
    )
    with warnings.catch_warnings(action="ignore"):  # GPyTorch uses deprecated parts of torch
        gp = model.to_gpytorch()
        np.testing.assert_allclose(
            gp(gp.inputs(test)).mean.detach(), model.predict(test), atol=1e-3
        )


@every_case
@pytest.mark.parametrize("size", [10, 600])
def test_an_update_widens_for_noisier_rows(case, size):
    model = fitted(case)
    with pytest.warns(UserWarning, match="no longer holds"):
        for rows in calls(table(max(size, 150), 1, noise=0.8), size):
            model.update(rows)
    assert 0.89 < last_output(model).evaluate(table(1_000, 2, noise=0.8)).coverage < 0.995


def test_an_update_widens_a_classifiers_sets():
    model, test = fitted("classes"), table(1_000, 2, noise=1.5)
    assert model.evaluate(test).coverage < 0.85
    with pytest.warns(UserWarning, match="no longer holds.*95% sets"):
        model.update(table(500, 1, noise=1.5))
    assert model.evaluate(test).coverage > 0.92


def test_a_change_in_one_part_moves_no_other():
    model = fitted("vecchia")
    with pytest.warns(UserWarning, match="no longer holds"):
        model.update(table(2_000, 1, jump=2).query("a > 1"))
    rest = table(1_000, 2).query("a < 0")
    assert rmse(model.predict(rest), rest.y) < 1.4 * NOISE
    for rows in rest, table(2_000, 3, jump=2).query("a > 1"):
        assert model.evaluate(rows).coverage > 0.9


@pytest.mark.parametrize("method", ["update", "observe"])
def test_a_minority_that_is_far_off_is_no_jump(method):
    model, rows = fitted("exact"), table(600, 1)
    rows.loc[(rows.kind == "p") & (rows.b > 0), "y"] += 10
    with pytest.warns(UserWarning, match="no longer holds|Coverage has fallen"):
        getattr(model, method)(rows)
    assert model._head.offset_value == 0


def test_totals_allow_for_dearer_claims_that_the_intervals_still_cover():
    def claims(n, seed, price):
        rng = np.random.default_rng(seed)
        rows = table(n, seed)
        return rows.assign(y=price * (rng.random(n) < 0.05) * rng.lognormal(7, 0.5, n))

    model = RFMGPRegressor(**LIGHT, target_transform="log1p").fit(claims(4_000, 0, 1), "y")
    with warnings.catch_warnings(action="ignore"):
        model.update(claims(2_000, 1, 4))
    test = claims(5_000, 2, 4)
    (total,) = model.predict_total(test).to_pylist()
    assert total["lower"] < test.y.sum() < total["upper"]


@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
def test_rows_that_lack_a_value_show_a_jump_and_no_false_shortfall():
    model = fitted("vecchia").update(table(300, 1).assign(b=np.nan))
    with pytest.warns(UserWarning, match=r"has jumped by \+(3\.[89]|4)"):
        model.update(table(300, 2, jump=4).assign(a=lambda rows: rows.a.mask(rows.index % 9 == 0)))


def test_a_few_groups_that_err_together_are_no_jump():
    rng = np.random.default_rng(0)
    shops = table(1_500, 0).assign(shop=np.arange(1_500) // 10)
    shops["y"] += rng.normal(size=150)[shops.shop]
    model = RFMGPRegressor(**LIGHT).fit(shops, "y", groups="shop")
    model.update(table(600, 1, jump=1.5).assign(shop=1_000 + np.arange(600) // 200))
    assert model._head.offset_value == 0


@every_case
@pytest.mark.parametrize("method", ["update", "observe"])
@pytest.mark.filterwarnings("ignore:Coverage has fallen")
def test_new_levels_are_learned_and_spoil_no_other(case, method, tmp_path):
    """One is higher than the known levels, and the other has another shape."""
    levels = [{"kinds": "s", "jump": 3}, {"kinds": "t", "slope": -1}]
    model, old = fitted(case), table(500, 2)
    getattr(model, method)(pd.concat([table(300, 1, **each) for each in levels])).save(tmp_path)
    model = load(tmp_path)
    np.testing.assert_array_equal(model.predict(old), _fitted(case).predict(old))
    np.testing.assert_allclose(model.predict_interval(old), _fitted(case).predict_interval(old))
    for each in levels:
        assert_tight_and_honest(model, table(500, 3, **each))


def test_a_new_level_is_learned_from_single_rows():
    model = fitted("vecchia")
    for rows in calls(table(8, 1, "s", jump=3), 1):
        model.update(rows)
    test = table(300, 2, "s", jump=3)
    assert rmse(model.predict(test), test.y) < 2 * NOISE
    assert model.evaluate(test).coverage > 0.9


def test_many_new_levels_of_a_large_category():
    def shops(n, seed, first):
        rows = table(n, seed, "q")
        shop = first + np.random.default_rng(seed).integers(40, size=n)
        return rows.assign(kind=shop.astype(str), y=rows.y + np.sin(7.0 * shop) + first / 20)

    model = RFMGPRegressor(**LIGHT | {"refine": True}).fit(shops(2_500, 0, 0), "y")
    old, new = shops(500, 1, 0), shops(500, 2, 40)
    before = model.predict(old)
    model.update(shops(600, 3, 40))
    np.testing.assert_array_equal(model.predict(old), before)
    assert rmse(model.predict(new), new.y) < 1.6 * NOISE
    assert model.evaluate(new).coverage > 0.9

    # As in a fit, a level's only row teaches the model as a whole. Its second gives it a place.
    lone = table(2, 4, ["lone"], jump=9)
    assert len(model.update(lone[:1])._head.new_levels[0].keys) == 40
    assert len(model.update(lone[1:])._head.new_levels[0].keys) == 41


def test_a_classifier_learns_a_new_level_and_spoils_no_other():
    model, old = fitted("classes"), table(500, 2)
    added, test = table(600, 1, "s", slope=-1), table(500, 3, "s", slope=-1)
    model.update(added)
    np.testing.assert_array_equal(model.predict_proba(old), _fitted("classes").predict_proba(old))
    report = model.evaluate(test)
    assert report.accuracy > 0.9 and report.coverage > 0.9 and report.log_loss < 0.25
    near = model.neighbours(test[:5], 3).to_pandas()
    assert list(near.target) == list(added.label[near.row - 1_500])


@pytest.mark.parametrize("case", ["log", "classes"])
def test_a_new_level_is_explained_by_its_column_and_its_rows(case):
    model, added = fitted(case).update(table(200, 1, "s", jump=2)), table(200, 1, "s", jump=2)
    rows = pd.concat([table(3, 2), table(3, 3, "s")]).iloc[[0, 3, 1, 4, 2, 5]]
    explanation = model.explain(rows, n_background=4)
    predictions = getattr(model, "predict_proba", model.predict)(rows)
    np.testing.assert_allclose(explanation.values.sum(1) + explanation.base_values, predictions)
    near = model.neighbours(rows, 4).to_pandas()
    assert near["query"].tolist() == np.arange(6).repeat(4).tolist()
    assert ((near.row >= 1_500) == (near["query"] % 2 == 1)).all()
    if case == "log":
        np.testing.assert_allclose(near.target, np.r_[table(1_500, 0).exp, added.exp][near.row])
