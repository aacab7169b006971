"""Attributions against the definition of a Shapley value, and against the truth."""

import copy
import itertools
import math
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

from scalerfm import ExtrapolationWarning, RFMGPRegressor, RFMRegressor, load, plot
from synthetic import BALANCED, PLAIN, QUICK, rmse


def shapley_by_definition(model, row, background):
    """From `predict` on raw rows, for every set of columns."""
    names = list(model.feature_names_in_)
    d = len(names)
    sets = [each for size in range(d + 1) for each in itertools.combinations(names, size)]
    mixed = pd.concat([background.assign(**row[list(each)]) for each in sets])
    worth = dict(
        zip(map(frozenset, sets), model.predict(mixed).reshape(len(sets), -1).mean(1), strict=True)
    )
    return [
        sum(
            (worth[others | {name}] - worth[others]) / (d * math.comb(d - 1, len(others)))
            for others in worth
            if name not in others
        )
        for name in names
    ]


def assert_sums(explanation, predictions):
    np.testing.assert_allclose(
        explanation.values.sum(1) + explanation.base_values, predictions, 1e-9
    )


def growth(n, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"day": rng.uniform(0, 100, n), "a": rng.normal(size=n)})
    return table.assign(y=0.1 * table.day + (table.a > 0) + 0.1 * rng.normal(size=n))


def pairs(n, seed):
    """Two categories with many levels, which get target means alone and together."""
    rng = np.random.default_rng(seed)
    a, b = rng.integers(20, size=(2, n))
    y = np.exp(np.sin(a * b) / 2 + a / 20 + 0.1 * rng.normal(size=n))
    return pd.DataFrame({"a": a.astype(str), "b": b.astype(str), "y": y})


@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
@pytest.mark.parametrize(
    ("generate", "model"),
    [
        (growth, RFMGPRegressor(order_by="day", trees=True, **PLAIN)),
        (pairs, RFMGPRegressor(target_transform="log", posterior="vecchia", **QUICK)),
        (pairs, RFMRegressor(**QUICK)),
    ],
)
def test_two_columns_get_their_exact_shapley_values(generate, model):
    model.fit(generate(2_100, seed=0), "y")
    if generate is growth:
        assert model._model.schema.encoder.trend is not None
        assert model._head.posterior.has_trees
    rows, background = generate(4, seed=1), generate(7, seed=2)
    rows.iloc[0] = background.iloc[0]
    rows.iloc[1, 0] = background.iloc[0, 0]
    explanation = model.explain(rows, background=background)
    expected = [shapley_by_definition(model, row, background) for _, row in rows.iterrows()]
    np.testing.assert_allclose(explanation.values, expected, atol=1e-8)
    np.testing.assert_allclose(explanation.base_values, model.predict(background).mean())


def test_many_columns_come_close_to_theirs(model, test):
    background = test[100:132]
    explanation = model.explain(test[:3], background=background)
    expected = [shapley_by_definition(model, row, background) for _, row in test[:3].iterrows()]
    assert rmse(explanation.values, expected) < 0.005 * test.minutes.std()


def test_an_additive_function_gives_its_terms(train, test):
    model = RFMGPRegressor(**BALANCED).fit(train, "minutes")
    rush = np.sin(2 * np.pi * (test.start.dt.hour + test.start.dt.minute / 60) / 24)
    terms = {
        "km": 3 * test.km,
        "zone": 3 * np.sin(7.0 * test.zone.str[1:].astype(int)),
        "start": 4 * rush,
        "vehicle": 5 * (test.vehicle == "bike"),
        "rain": 2 * test.rain,
        "junk": 0 * test.km,
    }
    explanation = model.explain(test[:60])
    assert explanation.feature_names == list(terms)
    for values, term in zip(explanation.values.T, terms.values(), strict=True):
        assert rmse(values, term[:60] - term.mean()) < 0.07 * test.minutes.std()
    assert np.abs(explanation.values[:, -1]).mean() < 0.01 * test.minutes.std()
    assert abs(explanation.base_values[0] - test.minutes.mean()) < 0.07 * test.minutes.std()
    assert_sums(explanation, model.predict(test[:60]))


def test_a_value_that_a_row_lacks_still_sums_under_a_transform(train, test):
    model = RFMGPRegressor(target_transform="log", **PLAIN).fit(train[:600], "minutes")
    rows = test[:4].assign(km=[np.nan, 1, np.nan, 2], vehicle=["car", "ship", "ship", "van"])
    with pytest.warns(ExtrapolationWarning):
        predictions = model.predict(rows)
    assert_sums(model.explain(rows), predictions)


def test_every_route_gives_the_same_values(model, test, tmp_path):
    expected = model.explain(test[:5])
    test[:5].to_csv(tmp_path / "rows.csv", index=False)
    model.save(tmp_path / "model")
    from_files = load(tmp_path / "model").explain(tmp_path / "rows.csv")
    np.testing.assert_allclose(from_files.values, expected.values, atol=1e-8)
    alone = pickle.loads(pickle.dumps(model.explain(test.iloc[3])))
    np.testing.assert_allclose(alone.values, expected[3].values, atol=1e-8)
    assert expected[3].data["km"].to_pylist() == [test.km[3]]
    assert model.explain(test[:0]).values.shape == (0, 6)


def test_an_older_model_asks_for_a_background(model, test):
    older = copy.copy(model)
    older._model = model._model.with_heads(
        [replace(model._head, schema=replace(model._model.schema, sample=None))]
    )
    with pytest.raises(ValueError, match="Give some as background="):
        older.explain(test[:2])
    assert_sums(older.explain(test[:2], background=test), model.predict(test[:2]))
    with pytest.raises(ValueError, match="background has no rows"):
        model.explain(test[:2], background=test[:0])
    with pytest.raises(ValueError, match="n_background=0 is not valid"):
        model.explain(test[:2], n_background=0)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore:The NumPy global RNG")
def test_shap_draws_it(model, test):
    import shap

    pyplot.switch_backend("agg")
    explanation = model.explain(test[:20])
    converted = explanation.to_shap()
    np.testing.assert_array_equal(converted.values, explanation.values)
    ax = shap.plots.waterfall(converted[0], show=False)
    assert any(f"{test.zone[0]} = zone" in label.get_text() for label in ax.get_yticklabels())
    shap.plots.beeswarm(converted, show=False)
    shap.plots.bar(converted, show=False)
    for name in "km", "vehicle":
        shap.plots.scatter(converted[:, name], show=False)
    pyplot.close("all")


def test_the_waterfall_runs_from_the_base_to_the_prediction(model, test):
    explanation = model.explain(test[:2])
    ax = plot.waterfall(explanation, 1, most=4, ax=Figure().add_subplot())
    bars = ax.patches
    assert len(bars) == 5
    assert bars[0].get_x() == pytest.approx(explanation.base_values[1])
    assert bars[-1].get_x() + bars[-1].get_width() == pytest.approx(model.predict(test[1:2])[0])
    assert ax.get_yticklabels()[0].get_text() == "2 more"


@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
def test_partial_dependence_is_the_mean_over_the_rows(model, test):
    rows = test[:50]
    ax = plot.partial_dependence(
        model, rows, "km", coverage=0.8, points=4, ax=Figure().add_subplot()
    )
    band = ax.collections[0].get_paths()[0].vertices
    for km, mean in zip(*ax.lines[0].get_data(), strict=True):
        assert mean == pytest.approx(model.predict(rows.assign(km=km)).mean())
        ends = model.predict_interval(rows.assign(km=km), 0.8).mean(0)
        np.testing.assert_allclose(np.unique(band[band[:, 0] == km, 1]), ends)

    ax = plot.partial_dependence(model, rows, "vehicle", ax=Figure().add_subplot())
    assert ax.get_xticklabels()[-1].get_text() == "bike"
    ax = plot.partial_dependence(model, rows, "start", points=3, ax=Figure().add_subplot())
    for start, mean in zip(*ax.lines[0].get_data(), strict=True):
        assert mean == pytest.approx(model.predict(rows.assign(start=start)).mean())
    with pytest.raises(ValueError, match="no column 'minutes'"):
        plot.partial_dependence(model, rows, "minutes")
