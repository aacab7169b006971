"""Trees in the mean and in the quantiles, through the whole pipeline."""

import copy

import numpy as np
import pandas as pd
import pytest

from isolation import forked_client
from scalerfm import RFMGPRegressor, load
from scalerfm._quantiles import TreeQuantiles
from scalerfm._trees import samples
from synthetic import BALANCED, covered, rmse, rules

pytestmark = pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")

SMALL = BALANCED | {"n_rounds": 1, "n_neighbours": 16, "calibration_fraction": 0.2}
ROWS = {"exact": 800, "vecchia": 3_000}
X, Y, TRUTH = rules(3_000, seed=1)


@pytest.fixture(scope="module", params=ROWS)
def fitted(request):
    x, y, _ = rules(ROWS[request.param], seed=0)
    model = RFMGPRegressor(**SMALL).fit(x, y)
    assert model.posterior_ == request.param
    return model


def test_trees_learn_the_rules_that_the_pure_gp_blurs(fitted):
    x, y, _ = rules(ROWS[fitted.posterior_], seed=0)
    pure = RFMGPRegressor(**SMALL, trees=False).fit(x, y)
    assert fitted.has_trees_
    assert not pure.has_trees_
    assert rmse(fitted.predict(X), TRUTH) < 0.7 * rmse(pure.predict(X), TRUTH)
    assert fitted.evaluate(X, Y).interval_score < pure.evaluate(X, Y).interval_score


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_the_guarantee_holds_with_trees(fitted, coverage):
    sd = np.sqrt(coverage * (1 - coverage) * (1 / fitted.n_calibration_rows_ + 1 / len(Y)))
    measured = covered(fitted.predict_interval(X, coverage), Y).mean()
    assert abs(measured - coverage) < 3 * sd


def test_quantiles_stay_in_order_and_the_joint_law_agrees_with_them(fitted):
    assert (np.diff(fitted.predict_quantiles(X, np.linspace(0.02, 0.98, 25))) >= 0).all()
    mean, std = fitted.predict(X[:30], return_std=True)
    joint_mean, covariance = fitted.predict(X[:30], return_cov=True)
    np.testing.assert_allclose(joint_mean, mean, atol=1e-9)
    np.testing.assert_allclose(np.sqrt(np.diag(covariance)), std, rtol=1e-5)
    assert np.linalg.eigvalsh(covariance)[0] > 0


def test_trees_are_saved_as_arrays(fitted, tmp_path):
    fitted.save(tmp_path)
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} <= {".json", ".npy", ""}
    np.testing.assert_array_equal(load(tmp_path).predict_interval(X), fitted.predict_interval(X))


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # distributed leaves some sockets open
def test_trees_on_a_worker_from_a_file_are_the_local_ones(tmp_path):
    x, y, _ = rules(2_500, seed=0)
    table = pd.DataFrame(x).add_prefix("x").assign(y=y)
    table.to_parquet(tmp_path / "rules.parquet", row_group_size=700)
    expected = RFMGPRegressor(**SMALL).fit(table, "y").predict_interval(X)
    with forked_client(1) as client:
        model = RFMGPRegressor(**SMALL, client=client).fit(tmp_path / "rules.parquet", "y")
        assert model.has_trees_
        np.testing.assert_allclose(model.predict_interval(X), expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore:The calibration no longer holds")
def test_added_rows_outweigh_trees_that_never_saw_their_region(fitted):
    x, y, _ = rules(400, seed=2)
    x[:, 0] += 3
    updated = copy.deepcopy(fitted).update(x[:300], y[:300] + 5)
    assert abs(np.mean(updated.predict(x[300:]) - y[300:] - 5)) < 0.5


def test_a_smooth_table_drops_its_trees_unless_they_are_demanded():
    x = np.random.default_rng(0).uniform(-2, 2, (2_500, 3))
    y = np.sin(x.sum(1))
    model = RFMGPRegressor(**SMALL, noise="constant", calibration="scaled")
    assert not model.fit(x, y).has_trees_
    error = rmse(model.predict(x[:500] + 0.01), np.sin(x[:500].sum(1) + 0.03))
    assert model.set_params(trees=True).fit(x, y).has_trees_
    assert rmse(model.predict(x[:500] + 0.01), np.sin(x[:500].sum(1) + 0.03)) < 1.2 * error


def test_quantile_trees_find_noise_that_follows_a_rule():
    def table(seed):
        x, _, truth = rules(6_000, seed)
        sd = np.where((x[:, 4] > 0.5) & (x[:, 5] > 0.5), 1.0, 0.1)
        return x, truth + sd * np.random.default_rng(seed + 9).normal(size=len(x)), sd

    model = RFMGPRegressor(**SMALL).fit(*table(0)[:2])
    x, y, sd = table(1)
    intervals = model.predict_interval(x)
    width = np.diff(intervals)[:, 0]
    assert isinstance(model._head.quantiles, TreeQuantiles)
    assert np.median(width[sd == 1]) > 3 * np.median(width[sd < 1])
    assert covered(intervals, y)[sd == 1].mean() > 0.87


def test_trees_on_a_capped_sample_still_help(monkeypatch):
    monkeypatch.setattr(samples, "most_tree_rows", lambda *_: 1_500)
    model = RFMGPRegressor(**SMALL, noise="constant", calibration="scaled")
    x, y, _ = rules(5_000, seed=0)
    with_trees = rmse(model.fit(x, y).predict(X), TRUTH)
    assert len(model._head.posterior.prior_mean.trees.identities) < 2_500
    assert with_trees < 0.8 * rmse(model.set_params(trees=False).fit(x, y).predict(X), TRUTH)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_exported_gp_says_that_it_lacks_the_trees():
    x, y, _ = rules(600, seed=0)
    model = RFMGPRegressor(**SMALL).fit(x, y)
    with pytest.warns(UserWarning, match="boosted trees, which the exported GP leaves out"):
        model.to_gpytorch()


@pytest.mark.parametrize("posterior", ["exact", "nystrom"])
def test_trees_cannot_be_demanded_of_a_textbook_gp(posterior):
    with pytest.raises(
        ValueError, match=r"trees=True is not valid.*posterior is 'auto' or 'vecchia'"
    ):
        RFMGPRegressor(posterior=posterior, trees=True).fit(X, Y)
