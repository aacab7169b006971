"""A cross-fitted model's intervals have the width that its own errors need."""

import copy

import numpy as np
import pytest

from scalerfm import RFMGPRegressor
from scalerfm._heads import RegressionHead
from synthetic import ENGINE_OUTPUTS, covered, engines, rules


def prices(n, seed):
    """So wide that each model overfits its metric, and by an amount of its own."""
    rng = np.random.default_rng(seed)
    quality = rng.normal(size=(n, 1))
    x = np.c_[0.6 * quality + 0.8 * rng.normal(size=(n, 15)), rng.random((n, 50)) < 0.2]
    return x, 200 * np.exp(0.1 * (x[:, :3].sum(1) + quality[:, 0] + rng.normal(size=n)))


def surface(n, seed):
    """So exact that a fifth more rows lower the error by a fifth."""
    x = np.random.default_rng(seed).random((n, 4))
    return x, np.sin(9 * x[:, 0] * x[:, 1]) + np.sin(5 * x[:, 2]) * np.cos(6 * x[:, 3])


def batches(n, seed):
    """Some rows repeat others, and each model gives those next to no width, by an amount of its own."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(1_000, 6))
    y = np.sin(2 * x[:, 0]) + x[:, 1] + 0.5 * rng.normal(size=len(x))
    drawn = rng.integers(len(x), size=n)
    return x[drawn], y[drawn]


@pytest.mark.filterwarnings("ignore:.*fitted to")
@pytest.mark.parametrize(("table", "seed"), [(prices, 0), (prices, 1), (surface, 0), (batches, 0)])
def test_the_width_is_near_that_after_calibrating_on_fresh_rows(table, seed):
    x, y = table(3_400, seed)
    model = RFMGPRegressor(random_state=seed).fit(x[:400], y[:400])
    fresh = copy.copy(model).calibrate(x[400:2_400], y[400:2_400])
    own, needed = (each.evaluate(x[2_400:], y[2_400:]) for each in (model, fresh))
    assert own.width == pytest.approx(needed.width, rel=0.25)
    assert own.interval_score < 1.15 * needed.interval_score


def test_each_of_several_outputs_gets_its_own_scale():
    model = RFMGPRegressor(effort="fast", random_state=0).fit(engines(400, 0)[0], ENGINE_OUTPUTS)
    test = engines(2_000, 1)[0]
    intervals = model.predict_interval(test, 0.9)
    for place, name in enumerate(ENGINE_OUTPUTS):
        assert covered(intervals[:, place], test[name]).mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(("table", "has_trees"), [(surface, False), (rules, True)])
def test_the_folds_take_over_the_final_models_few_choices(table, has_trees, monkeypatch):
    folds = []
    fold_corrections = RegressionHead.fold_corrections

    def watched(head, held_out):
        folds.extend(each.model for each in held_out)
        return fold_corrections(head, held_out)

    monkeypatch.setattr(RegressionHead, "fold_corrections", watched)
    model = RFMGPRegressor(random_state=0).fit(*table(600, 0)[:2])

    def choices(head):
        return head.kernel, head.has_trees, head.posterior.engine.hyperparameters.ridge

    assert model.has_trees_ == has_trees
    assert list(map(choices, folds)) == 4 * [choices(model._head)]
    # The metric has numbers enough to overfit, so each fold learns its own.
    sizes = {float(head.posterior.engine.embedding.factor.norm()) for head in [model._head, *folds]}
    assert len(sizes) == 5
