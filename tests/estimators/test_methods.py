"""The reference's table of methods against kinds of target: each tick keeps one contract, and each blank refuses."""

import copy
import re
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from scalerfm import RFMGPClassifier, RFMGPRegressor, RFMRegressor, backtest, load
from synthetic import ENGINE_OUTPUTS, QUICK, birds, engines, policies

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # GPyTorch's import says so

REFERENCE = Path(__file__).parents[2] / "docs" / "reference.md"
HELD_OUT = QUICK | {"calibration_fraction": 0.3}
WITHOUT_ROWS = HELD_OUT | {"keep_rows": False}


class Kind(NamedTuple):
    estimator: object
    table: object  # gives a frame and the true means, from its rows and a seed
    target: object
    column: str  # a number that matters
    exposure: str | None = None

    def fit(self, model, rows):
        given = {"exposure": self.exposure} if self.exposure else {}
        return model.fit(rows, self.target, **given)

    def rows(self, n, seed):
        return self.table(n, seed)[0]


def wear(n, seed):
    table, truth = engines(n, seed)
    return table.drop(columns=["heat", "leak"]), truth[:, 0]


KINDS = {
    "A number": Kind(RFMGPRegressor(**HELD_OUT), wear, "wear", "load"),
    "Several numbers": Kind(RFMGPRegressor(**HELD_OUT), engines, ENGINE_OUTPUTS, "load"),
    # So many, that whole numbers are fine enough for an interval to have the coverage asked of it.
    "Counts": Kind(
        RFMGPRegressor(**HELD_OUT, likelihood="poisson"),
        partial(policies, rate=1_000, excess=0.02),
        "claims",
        "value",
        "years",
    ),
    "Classes": Kind(RFMGPClassifier(**HELD_OUT), birds, "bird", "wing"),
    "Points": Kind(RFMRegressor(**QUICK), engines, ENGINE_OUTPUTS, "load"),
    "A number without rows": Kind(RFMGPRegressor(**WITHOUT_ROWS), wear, "wear", "load"),
    "Classes without rows": Kind(RFMGPClassifier(**WITHOUT_ROWS), birds, "bird", "wing"),
}


def cells():
    """Each method and kind, with a tick or the number of its reason. Then the reasons' numbers."""
    section = REFERENCE.read_text().split("## Methods by kind of target")[1].split("\n## ")[0]
    lines = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("|")]
    (_, *kinds), _, *rows = lines
    marks = {
        (method, kind): mark
        for methods, *row in rows
        for method in re.findall(r"`(\w+)`", methods)
        for kind, mark in zip(kinds, row, strict=True)
    }
    return marks, set(re.findall(r"^(\d+)\. ", section, re.M))


MARKS, REASONS = cells()


@cache
def fitted(name):
    kind = KINDS[name]
    return kind.fit(clone(kind.estimator), kind.rows(700, seed=0))


def mean(model, rows):
    return getattr(model, "predict_proba", model.predict)(rows)


def reports(report):
    """One for each output."""
    return list(getattr(report, "by_output", {None: report}).values())


def assert_covers(report, coverage):
    for each in reports(report):
        assert each.coverage == pytest.approx(coverage, abs=0.07)


def check_predict(model, kind):
    rows, truth = kind.table(300, 1)
    assert np.mean(np.var(mean(model, rows) - truth, 0) / truth.var(0)) < 0.35


def check_predict_interval(model, kind):
    rows = kind.rows(500, seed=1)
    lower, upper = np.moveaxis(model.predict_interval(rows, 0.8), -1, 0)
    y = rows[kind.target].to_numpy()
    assert ((lower <= y) & (y <= upper)).mean() == pytest.approx(0.8, abs=0.07)


def check_predict_quantiles(model, kind):
    rows = kind.rows(20, seed=1)
    quantiles = model.predict_quantiles(rows, [0.1, 0.9])
    np.testing.assert_allclose(quantiles, model.predict_interval(rows, 0.8))


def check_predict_cdf(model, kind):
    rows = kind.rows(20, seed=1)
    upper = model.predict_quantiles(rows, [0.9])[..., 0]
    np.testing.assert_allclose(model.predict_cdf(rows, upper), 0.9, atol=0.01)


def check_predict_proba(model, kind):
    np.testing.assert_allclose(model.predict_proba(kind.rows(20, seed=1)).sum(1), 1)


def check_predict_set(model, kind):
    rows = kind.rows(500, seed=1)
    is_true = rows[kind.target].to_numpy()[:, None] == model.classes_
    assert model.predict_set(rows, 0.9)[is_true].mean() == pytest.approx(0.9, abs=0.07)


def check_predict_table(model, kind):
    rows = kind.rows(20, seed=1)
    means = model.predict_table(rows).to_pandas().filter(regex="^mean|^probability")
    np.testing.assert_allclose(means.squeeze(), mean(model, rows))


def check_predict_parquet(model, kind):
    rows = kind.rows(20, seed=1)
    model.predict_parquet(rows, "out.parquet")
    assert pd.read_parquet("out.parquet").equals(model.predict_table(rows).to_pandas())


def check_predict_total(model, kind):
    rows = kind.rows(50, seed=1)
    np.testing.assert_allclose(model.predict_total(rows)["total"], mean(model, rows).sum(0))


def check_sample_y(model, kind):
    rows = kind.rows(10, seed=1)
    draws = model.sample_y(rows, 2_000)
    assert (np.abs(draws.mean(-1) - mean(model, rows)) < 0.15 * draws.std(-1)).all()


def check_sample_parquet(model, kind):
    rows = kind.rows(10, seed=1)
    model.sample_parquet(rows, "out.parquet", 3, keep=kind.column)
    expected = np.c_[rows[kind.column], model.sample_y(rows, 3).reshape(10, -1)]
    np.testing.assert_array_equal(pd.read_parquet("out.parquet"), expected)


def check_to_gpytorch(model, kind):
    rows = kind.rows(10, seed=1)
    gp = model.to_gpytorch()
    np.testing.assert_allclose(gp(gp.inputs(rows)).mean.detach(), mean(model, rows), atol=1e-4)


def check_explain(model, kind):
    rows = kind.rows(3, seed=1)
    explanation = model.explain(rows, n_background=4)
    sums = explanation.base_values + explanation.values.sum(1)
    np.testing.assert_allclose(sums, mean(model, rows), rtol=1e-6, atol=1e-9)


def check_predict_gradient(model, kind):
    rows = kind.rows(100, seed=1)
    above, below = (rows.assign(**{kind.column: rows[kind.column] + by}) for by in (0.2, -0.2))
    differences = ((mean(model, above) - mean(model, below)) / 0.4).reshape(len(rows), -1)
    slopes = model.predict_gradient(rows, step=0.17)[kind.column].to_numpy().reshape(-1, len(rows))
    assert (np.std(slopes.T - differences, 0) < 0.1 * differences.std(0)).all()


def check_neighbours(model, kind):
    found = model.neighbours(kind.rows(5, seed=1), k=3).to_pandas()
    train = kind.rows(700, seed=0)
    columns = found.get("output", [kind.target] * len(found))
    given = [train.at[row, column] for row, column in zip(found.row, columns, strict=True)]
    assert found.target.tolist() == pytest.approx(given, abs=1e-3)


def check_calibrate(model, kind):
    assert model.calibrate(kind.rows(600, seed=2)).n_calibration_rows_ == 600
    assert_covers(model.evaluate(kind.rows(500, seed=1), coverage=0.9), 0.9)


def check_evaluate(model, kind):
    rows = kind.rows(500, seed=1)
    assert_covers(model.evaluate(rows, coverage=0.9), 0.9)
    # A weight of 2 is two rows.
    weighted = model.evaluate(rows, sample_weight=np.r_[np.full(100, 2), np.ones(400)])
    doubled = model.evaluate(pd.concat([rows, rows[:100]]))
    for own, twin in zip(reports(weighted), reports(doubled), strict=True):
        assert own.coverage == pytest.approx(twin.coverage)


def check_report_(model, kind):
    assert model.report_.rows == model.n_calibration_rows_
    assert_covers(model.report_, 0.95)
    model.save("model")
    assert load("model").report_ == model.report_


def check_update(model, kind):
    added = kind.rows(50, seed=3)
    if kind.exposure:  # which has no neighbours to show
        before = model.evaluate(added).deviance
        with pytest.warns(UserWarning, match="ones that the model was fitted to"):
            assert model.update(added).evaluate(added).deviance < before
        return
    nearest = model.update(added).neighbours(added, k=1)
    assert set(nearest["row"].to_pylist()) == set(range(700, 750))


def check_observe(model, kind):
    rows = kind.rows(300, seed=3)
    covered = min(each.coverage for each in reports(model.evaluate(rows)))
    running = model.observe(rows).running_coverage_
    assert (running.rows, running.overall) == (300, pytest.approx(covered))
    assert_covers(model.evaluate(kind.rows(500, seed=1), coverage=0.9), 0.9)
    with pytest.warns(UserWarning, match="ones that the model was fitted to"):
        model.observe(rows)

    model.save("model")
    assert load("model").running_coverage_ == model.running_coverage_
    assert model.calibrate(kind.rows(200, seed=2)).running_coverage_ is None


def check_backtest(model, kind):
    method = "observe" if getattr(model, "keep_rows", True) else "frozen"
    rows = kind.rows(1_200, seed=4)
    report = backtest(model, rows, kind.target, windows=3, method=method, coverage=0.9)
    assert_covers(report, 0.9)
    for each in reports(report):
        assert [window.rows for window in each.by_window.values()] == [200] * 3


def check_horizon(model, kind):
    """A stated horizon calibrates each row on all that came that long before it."""
    rows = kind.rows(3_000, seed=5).assign(day=np.arange(3_000) // 10)
    model = kind.fit(clone(model).set_params(order_by="day", horizon=3), rows[:2_500])
    assert_covers(model.report_, 0.95)
    assert_covers(model.evaluate(rows[2_500:], coverage=0.9), 0.9)


def check_save(model, kind):
    rows = kind.rows(20, seed=1)
    model.save("model")
    loaded = load("model")
    assert type(loaded) is type(model)
    np.testing.assert_array_equal(mean(loaded, rows), mean(model, rows))


def test_the_table_has_every_kind_and_a_reason_for_every_blank():
    assert {kind for _, kind in MARKS} == set(KINDS)
    assert set(MARKS.values()) == {"✓"} | REASONS


@pytest.mark.filterwarnings("ignore:Over a fifth of these rows lie further out")  # in later days
@pytest.mark.parametrize(("method", "name"), MARKS)
def test_each_cell_of_the_table_is_true(method, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check = globals()[f"check_{method}"]
    model = copy.copy(fitted(name))
    if MARKS[method, name] == "✓":
        check(model, KINDS[name])
        return
    refusals = "has no attribute|for one output|needs an RFMGP|needs likelihood|Invalid parameter"
    refusals += "|holds no rows"
    with pytest.raises((AttributeError, TypeError, ValueError), match=refusals):
        check(model, KINDS[name])
