"""Trees as arrays against LightGBM's own predictions, and the folds that keep their values honest."""

import pickle
from dataclasses import replace

import lightgbm
import numpy as np
import pytest
import torch

from scalerfm._trees import Forest, TreeMean, TreeOptions
from scalerfm._trees.boosting import Stopping
from scalerfm_solvers._shards import Rows
from synthetic import rmse


def booster(x, y, **parameters):
    settings = {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 5} | parameters
    return lightgbm.train(settings, lightgbm.Dataset(x, y), 20)


@pytest.mark.parametrize("n_queries", [0, 1, 65, 5_000])
@pytest.mark.parametrize("objective", ["l2", "quantile"])
def test_a_forest_predicts_what_its_booster_does(objective, n_queries):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5_000, 4)).astype(np.float32)
    x[:, 1] = x[:, 1].round()
    trained = booster(x[:500], np.sin(3 * x[:500, 0]) * x[:500, 1], objective=objective)
    expected = trained.predict(x)[:n_queries]
    np.testing.assert_allclose(Forest.of(trained)(x[:n_queries]), expected, atol=1e-12)


@pytest.mark.parametrize("n_queries", [0, 1, 700])
def test_a_card_descends_to_the_leaves_that_the_booster_does(device, n_queries):
    x = np.random.default_rng(0).normal(size=(700, 3)).round(1).astype(np.float32)
    boosters = [booster(x, np.sin(3 * x[:, 0]) * x[:, 1]), booster(x, 2 * x[:, 2], num_leaves=2)]
    forest = Forest.joined([Forest.of(each) for each in boosters])
    actual = forest.at(torch.from_numpy(x[:n_queries]).to(device))
    assert actual.device.type == device
    expected = sum(each.predict(x) for each in boosters)[:n_queries]
    np.testing.assert_allclose(actual.cpu().numpy(), expected, atol=1e-12)
    assert len(pickle.loads(pickle.dumps(forest))) == len(forest)  # without what the card holds


def test_a_booster_that_found_no_split_is_a_constant():
    x = np.zeros((50, 2), np.float32)
    np.testing.assert_allclose(Forest.of(booster(x, np.arange(50.0)))(x), 24.5)


def test_joined_forests_add_up():
    x = np.random.default_rng(0).normal(size=(300, 2)).astype(np.float32)
    boosters = [booster(x, x[:, 0] > 0), booster(x, 2 * x[:, 1], num_leaves=4)]
    joined = Forest.joined([Forest.of(each) for each in boosters], weight=0.5)
    np.testing.assert_allclose(joined(x), sum(each.predict(x) for each in boosters) / 2, atol=1e-12)


def test_a_feature_may_have_more_thresholds_than_a_byte_can_count():
    x = np.random.default_rng(0).normal(size=(3_000, 2)).astype(np.float32)
    boosters = [booster(own, np.sin(9 * own[:, 0]), num_leaves=200) for own in np.split(x, 2)]
    forest = Forest.joined([Forest.of(each) for each in boosters])
    assert len(np.unique(forest.thresholds[forest.features == 0])) > 256
    np.testing.assert_allclose(forest(x), sum(each.predict(x) for each in boosters), atol=1e-12)


def test_splits_that_were_undone_are_passed_through_as_on_a_card(device):
    x = np.random.default_rng(0).normal(size=(700, 3)).astype(np.float32)
    trained = booster(x, x[:, 0] ** 3 + x[:, 1])
    forest = Forest.of(trained, least_rows=15)
    assert not np.allclose(forest(x), trained.predict(x))
    on_card = forest.at(torch.from_numpy(x).to(device)).cpu().numpy()
    np.testing.assert_allclose(forest(x), on_card, atol=1e-12)


def test_trees_see_the_levels_of_a_large_category():
    levels = torch.arange(30).repeat(60)[:, None]
    y = (levels[:, 0] % 10 == 3).double()
    rows = replace(Rows.of(torch.zeros(len(y), 1), y), levels=levels)
    options = TreeOptions(always=True, thorough=False)
    trees = TreeMean.fit(rows, rows[:0], None, Stopping(None, 60), options, seed=0)
    assert rmse(trees.predict(rows), y) < 0.02


@pytest.mark.parametrize("kept_together", ["groups", "windows"])
def test_no_row_learns_its_value_from_its_own_group_or_window(kept_together):
    """Each cluster has a shock of its own, which only its other rows could give away."""
    rng = np.random.default_rng(0)
    cluster = np.arange(60).repeat(40)
    x = torch.tensor(rng.normal(size=(60, 2))[cluster], dtype=torch.float32)
    y = rng.normal(size=60)[cluster]
    unrelated = Rows.of(x, torch.from_numpy(y))

    def out_of_fold_error(rows, window):
        options = TreeOptions(always=True, thorough=False)
        trees = TreeMean.fit(rows, rows[:0], window, Stopping(None, 60), options, seed=0)
        return rmse(trees.leave_one_out(rows), y)

    assert out_of_fold_error(unrelated, None) < 0.3
    if kept_together == "groups":
        assert out_of_fold_error(replace(unrelated, group=torch.from_numpy(cluster)), None) > 0.9
    else:
        timed = replace(unrelated, time=torch.from_numpy(cluster).double())
        assert out_of_fold_error(timed, 3.0) > 0.9
