"""Whatever takes rows with targets reads the columns of weights and groups that the fit named."""

import copy
import json

import numpy as np
import pandas as pd
import pytest

from scalerfm import RFMGPClassifier, RFMGPRegressor, backtest, load
from scalerfm._cli import main
from synthetic import ENGINE_OUTPUTS, PLAIN, QUICK, birds, engines, wave


def waves(n, seed):
    x, y, *_ = wave(n, seed)
    return pd.DataFrame(x, columns=list("abc")).assign(y=y)


KINDS = {
    "one output": (RFMGPRegressor(**PLAIN), waves, "y"),
    "several": (RFMGPRegressor(**PLAIN), lambda *given: engines(*given)[0], ENGINE_OUTPUTS),
    "classes": (
        RFMGPClassifier(**QUICK, refine=False, calibration_fraction=0.2),
        lambda *given: birds(*given)[0],
        "bird",
    ),
}


@pytest.fixture(scope="module", params=KINDS)
def loaded(request, tmp_path_factory):
    """A model that has been saved, what makes its tables, and its target."""
    model, table, target = KINDS[request.param]
    model.fit(table(800, 0).assign(w=1.0), target, sample_weight="w")
    model.save(folder := tmp_path_factory.mktemp("model"))
    return load(folder), table, target


def with_void_rows(table, target):
    """After the rows, as many again with the wrong targets and no weight."""
    void = table.copy()
    void[target] = table[target].to_numpy()[::-1]
    return pd.concat([table.assign(w=1.0), void.assign(w=0.0)], ignore_index=True)


def figures(report):
    """Every number of a report, apart from its counts of rows."""
    flat = pd.json_normalize(report.to_dict()).select_dtypes("number").iloc[0]
    return flat[~flat.index.str.endswith("rows")]


@pytest.mark.parametrize("method", ["update", "observe", "calibrate"])
def test_a_row_of_no_weight_changes_nothing(loaded, method, tmp_path):
    model, table, target = loaded
    if not hasattr(model, method):
        method = "update"
    rows = with_void_rows(table(200, 1), target)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    found = getattr(copy.copy(model), method)(tmp_path / "rows.csv")
    expected = getattr(copy.copy(model), method)(rows[:200])
    test = table(100, 2)
    pd.testing.assert_series_equal(figures(found.evaluate(test)), figures(expected.evaluate(test)))


def test_a_report_counts_a_row_as_often_as_its_weight(loaded):
    model, table, _ = loaded
    rows = table(200, 1)
    counts = np.arange(200) % 3
    expected = figures(model.evaluate(rows.loc[rows.index.repeat(counts)]))
    named = model.evaluate(rows.assign(w=counts))
    assert named.rows == np.count_nonzero(counts)
    pd.testing.assert_series_equal(figures(named), expected)
    given = model.evaluate(rows.assign(w=1.0), sample_weight=counts)
    pd.testing.assert_series_equal(figures(given), expected)


def test_added_rows_that_lack_the_column_are_told_of(loaded):
    model, table, _ = loaded
    with pytest.warns(UserWarning, match="the column 'w', which these rows lack"):
        copy.copy(model).update(table(20, 1))


@pytest.mark.parametrize("method", ["observe", "refit"])
def test_a_backtest_is_fitted_as_its_model_was(method):
    rng = np.random.default_rng(0)
    table = waves(900, 0).assign(w=np.tile([0.0, 1.0, 2.0], 300), shop=np.arange(900) // 6)
    table["y"] += np.where(table.w == 0, 5, 0.3) * rng.normal(size=150)[table.shop]
    roles = {"sample_weight": "w", "groups": "shop"}
    model = RFMGPRegressor(**PLAIN).fit(table[:450], "y", **roles)
    report = backtest(model, table, "y", 2, method=method)
    assert report == backtest(RFMGPRegressor(**PLAIN), table, "y", 2, method=method, **roles)

    first = report.by_window["451"]
    expected = model.evaluate(table[450:675])
    assert vars(first) == pytest.approx({name: expected[name] for name in vars(first)})
    with pytest.raises(ValueError, match="'w'"):
        backtest(model, table.drop(columns="w"), "y", 2)


def test_the_command_reads_the_weights_too(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = RFMGPRegressor(**PLAIN).fit(waves(300, 0).assign(w=1.0), "y", sample_weight="w")
    model.save("model")
    with_void_rows(waves(300, 1), "y").sample(frac=1, random_state=0).to_parquet("rows.parquet")
    main(["observe", "model", "rows.parquet", "--out", "later"])
    assert load("later").running_coverage_.rows == 300
    for command in (
        "evaluate model rows.parquet",
        "backtest rows.parquet --target y --sample-weight w --windows 1 --effort fast",
    ):
        capsys.readouterr()
        main(f"{command} --json".split())
        assert json.loads(capsys.readouterr().out)["rmse"] < 0.3


def test_a_backtest_reads_the_stated_noise():
    table = waves(600, 0).assign(variance=np.tile([0.01, 4.0], 300))
    table["y"] += table.variance**0.5 * np.random.default_rng(1).normal(size=600)
    model = RFMGPRegressor(**PLAIN).fit(table[:300], "y", noise_variance="variance")
    report = backtest(model, table, "y", 1, method="frozen")
    assert report.width == pytest.approx(model.evaluate(table[300:]).width)
