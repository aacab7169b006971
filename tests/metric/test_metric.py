import numpy as np
import pytest
import torch

import oracles
from scalerfm import ConvergenceWarning, RFMRegressor
from synthetic import QUICK, rmse, wave


def toy(n, seed):
    x = np.random.default_rng(seed).random((n, 40))
    return x, x[:, :10].sum(1) ** 2


@pytest.mark.parametrize("solver", ["direct", "nystrom"])
def test_the_full_matrix_recovers_the_toy_block_and_beats_the_diagonal(solver):
    x, y = toy(1_000, seed=1)
    shared = {"kernel": "laplace", "solver": solver, "n_centres": 800, "random_state": 0}
    full, diagonal, identity = (
        RFMRegressor(feature_matrix=form, **shared).fit(*toy(800, seed=0))
        for form in ("full", "diagonal", "identity")
    )
    block = np.outer(*[np.arange(40) < 10] * 2)
    assert np.abs(full.feature_matrix_ / full.feature_matrix_[block].mean() - block).max() < 0.15
    assert np.count_nonzero(diagonal.feature_matrix_) == 40
    assert diagonal.feature_importances_[:10].sum() > 0.95
    assert (
        1.5 * rmse(full.predict(x), y) < rmse(diagonal.predict(x), y) < rmse(identity.predict(x), y)
    )


def test_the_papers_recipe_matches_a_dense_transcription():
    x, y = toy(1_500, seed=0)
    x = x[:150, 5:15]
    y = y[:150]
    recipe = {
        "lengthscale": 1.0,
        "ridge": 0.05,
        "metric_ridge": 1e-3,
        "n_rounds": 3,
        "select_round": False,
    }
    model = RFMRegressor(**recipe, centre_gradients=True, tame_outliers=False, solver="direct").fit(
        x, y
    )

    rows, target = (torch.tensor((a - a.mean(0)) / a.std(0)) for a in (x, y))
    matrix = torch.eye(10).double()
    free = rows.clone().requires_grad_()
    for _ in range(4):
        factor = torch.linalg.cholesky(last := matrix)
        k = oracles.kernel("laplace", free @ factor, rows @ factor)
        fitted = k @ torch.linalg.solve(k.detach() + 0.05 * torch.eye(150).double(), target)
        matrix = torch.autograd.grad(fitted.sum(), free)[0].T.cov(correction=0) + 1e-3 * torch.eye(
            10
        )
    np.testing.assert_allclose(model.feature_matrix_, last, atol=1e-6)
    np.testing.assert_allclose(
        model.predict(x), y.mean() + y.std() * fitted.detach().numpy(), rtol=1e-5
    )


def test_a_matrix_learned_earlier_is_kept_as_it_is():
    first = RFMRegressor(random_state=0).fit(*toy(800, seed=0))
    second = RFMRegressor(feature_matrix=first.feature_matrix_).fit(*toy(200, seed=1))
    x, y = toy(500, seed=2)
    np.testing.assert_array_equal(second.feature_matrix_, first.feature_matrix_)
    assert rmse(second.predict(x), y) < 0.1 * y.std()
    with pytest.raises(ValueError, match="40 × 40, but this data encodes to 9"):
        second.fit(x[:, :9], y)


@pytest.mark.parametrize("solver", ["direct", "nystrom"])
def test_a_weight_stands_for_that_many_rows(solver):
    x, y, *_ = wave(60, seed=0)
    x = np.sign(x)  # scaling ignores weights, so use columns that it leaves alike
    counts = np.arange(60) % 4
    fixed = {
        "feature_matrix": "identity",
        "lengthscale": 1e-3,
        "ridge": 2.0,
        "solver": solver,
        "tolerance": 1e-8,
    }
    model = RFMRegressor(**fixed).fit(x, y, sample_weight=counts)
    centre = y[counts > 0].mean()
    same = (x[:, None] == x).all(2)
    np.testing.assert_allclose(
        model.predict(x), centre + same @ (counts * (y - centre)) / (same @ counts + 2), 1e-5
    )


def test_a_capped_solve_warns_at_the_callers_line():
    with pytest.warns(ConvergenceWarning, match="after 1 steps.*Raise `max_steps`") as caught:
        RFMRegressor(**QUICK, solver="nystrom", max_steps=1).fit(*wave(1_000, seed=0)[:2])
    assert caught[0].filename == __file__
