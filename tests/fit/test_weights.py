"""A weight of w stands for w observations in every stage, and a group's size says nothing by itself."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from scalerfm import RFMGPClassifier, RFMGPRegressor
from synthetic import rmse

FAST = {"effort": "fast", "random_state": 0}


def tally(cases, chance, trials, rng):
    """A row for each outcome of each case."""
    hits = rng.binomial(trials, chance)
    return pd.concat([cases.assign(y=1, count=hits), cases.assign(y=0, count=trials - hits)])


def test_a_weight_of_two_acts_as_two_rows():
    """The rows above the mean count twice, which moves the mean and every quantile."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (8_000, 2))
    noise = rng.normal(size=len(x))
    y = x[:, 0] + noise
    weight = np.where(noise > 0, 2, 1)
    options = FAST | {"calibration_fraction": 0.4}
    weighted = RFMGPRegressor(**options).fit(x, y, weight)
    repeated = RFMGPRegressor(**options).fit(x.repeat(weight, 0), y.repeat(weight))

    new = rng.uniform(-2, 2, (500, 2))
    levels = [0.1, 0.5, 0.9]
    expected = np.quantile(noise.repeat(weight), levels)
    for model in weighted, repeated:
        assert np.mean(model.predict(new) - new[:, 0]) == pytest.approx(
            noise.repeat(weight).mean(), abs=0.06
        )
    offsets = weighted.predict_quantiles(new, levels) - new[:, :1]
    np.testing.assert_allclose(offsets.mean(0), expected, atol=0.1)


@pytest.mark.parametrize("transform", [None, "log"])
def test_weights_undo_a_sample_that_was_drawn_by_its_target(transform):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(30_000, 2)), columns=["a", "b"])
    noise = rng.normal(size=len(table))
    table["y"] = np.exp(0.3 * table.a + 0.5 * noise)
    rate = np.where(noise > 0.5, 0.6, 0.1)
    drawn = rng.random(len(table)) < rate
    model = RFMGPRegressor(**FAST, target_transform=transform)
    model.fit(table[drawn], "y", sample_weight=1 / rate[drawn])

    new = table.sample(3_000, random_state=0)
    lower, upper = model.predict_interval(new, 0.8).T
    assert model.predict(new).mean() == pytest.approx(new.y.mean(), rel=0.06)
    assert (new.y < lower).mean() == pytest.approx(0.1, abs=0.05)
    assert (new.y > upper).mean() == pytest.approx(0.1, abs=0.03)


def test_counts_of_outcomes_give_the_chances_of_new_cases():
    rng = np.random.default_rng(0)
    cases = pd.DataFrame(rng.normal(size=(3_500, 2)), columns=["a", "b"])
    chance = expit(1.5 * cases.a + np.sin(2 * cases.b) - 1).to_numpy()
    table = tally(cases[:1_500], chance[:1_500], 60, rng)
    new, chance = cases[1_500:], chance[1_500:]

    classifier = RFMGPClassifier(**FAST).fit(table, "y", sample_weight="count")
    assert np.abs(classifier.predict_proba(new)[:, 1] - chance).mean() < 0.03
    sets = classifier.predict_set(new, 0.9)
    assert (sets * np.c_[1 - chance, chance]).sum(1).mean() == pytest.approx(0.9, abs=0.025)
    regressor = RFMGPRegressor(**FAST).fit(table, "y", sample_weight="count")
    assert np.abs(regressor.predict(new) - chance).mean() < 0.03


@pytest.mark.parametrize("estimator", [RFMGPClassifier, RFMGPRegressor])
def test_a_table_of_contingencies_gives_the_chance_of_each_cell(estimator):
    rng = np.random.default_rng(0)
    cells = pd.DataFrame(itertools.product("abcd", "pq", "xy"), columns=["deck", "sex", "age"])
    chance = rng.uniform(0.05, 0.95, len(cells))
    table = tally(cells, chance, rng.integers(300, 700, len(cells)), rng)
    model = estimator(**FAST).fit(table, "y", sample_weight="count")
    classifies = estimator is RFMGPClassifier
    predicted = model.predict_proba(cells)[:, 1] if classifies else model.predict(cells)
    assert rmse(predicted, chance) < 0.035
    assert set(model.neighbours(cells, 3)["row"].to_pylist()) <= set(range(len(table)))


def test_balanced_classes_count_the_rows_weights():
    """Nine in ten of the common class were dropped, and the others weigh ten times as much."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(9_000, 2))
    y = rng.random(len(x)) < expit(1.2 * x[:, 0] - 3)
    kept = (y | (rng.random(len(x)) < 0.1)) & (np.arange(len(x)) < 6_000)
    model = RFMGPClassifier(**FAST, class_weight="balanced", calibration_fraction=0.2)
    labels = model.fit(x[kept], y[kept], np.where(y[kept], 1, 10)).predict(x[6_000:])
    for own in False, True:
        assert 0.6 < (labels[y[6_000:] == own] == own).mean() < 0.85


def test_groups_whose_size_follows_their_outcome_do_not_bias_the_chances():
    """A customer has a row for each month until they leave."""
    rng = np.random.default_rng(0)
    traits = rng.normal(size=(4_000, 2))
    hazard = expit(0.6 * traits[:, 0] - 2.2)
    leaves = rng.geometric(hazard)
    months = np.minimum(leaves, 8)
    customer = np.arange(len(traits)).repeat(months)
    month = np.concatenate([np.arange(1, count + 1) for count in months])
    x, left = np.c_[traits[customer], month], month == leaves[customer]
    fitted = customer < 3_000
    model = RFMGPClassifier(**FAST).fit(x[fitted], left[fitted], groups=customer[fitted])
    chance = model.predict_proba(x[~fitted])[:, 1].mean()
    assert chance == pytest.approx(hazard[customer[~fitted]].mean(), abs=0.012)
