"""Slopes against autograd and the truth, and the BoTorch model against the estimator."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch

from scalerfm import RFMGPRegressor, RFMRegressor
from scalerfm_solvers._kernels import own_cache
from synthetic import PLAIN, QUICK, rmse, wave

with own_cache(), warnings.catch_warnings(action="ignore"):  # of torch.jit.script
    from botorch.acquisition import qLogExpectedImprovement
    from botorch.optim import optimize_acqf
    from botorch.sampling import SobolQMCNormalSampler

UNITS = np.array([1e3, 1e-3, 1.0])  # of the columns
GP_ALONE = QUICK | {"posterior": "exact", "calibration": None, "noise": "constant"}


def true_slopes(x):
    return np.c_[2 * np.cos(2 * x[:, 0]), np.full(len(x), 0.5), np.zeros(len(x))]


@pytest.fixture(scope="module")
def smooth():
    x, y, *_ = wave(150, seed=0)
    return RFMGPRegressor(kernel="matern52", **GP_ALONE).fit(x * UNITS, 100 + 10 * y)


@pytest.fixture(scope="module")
def points():
    return wave(40, seed=1)[0] * UNITS * 0.9


def test_slopes_are_the_derivatives_of_a_smooth_posterior(points):
    """Without refinement, whose warps have kinks. The slopes are up to 20."""
    x, y, *_ = wave(150, seed=0)
    smooth = RFMGPRegressor(kernel="matern52", refine=False, **GP_ALONE)
    smooth.fit(x * UNITS, 100 + 10 * y)
    at = torch.tensor(points, requires_grad=True)
    smooth.to_botorch().posterior(at).mean.sum().backward()
    slopes = smooth.predict_gradient(points).to_pandas()
    assert list(slopes) == ["x0", "x1", "x2"]
    assert rmse(slopes * UNITS, at.grad * torch.tensor(UNITS)) < 0.01


@pytest.mark.parametrize(
    "model", [RFMGPRegressor(trees=True, **QUICK), RFMGPRegressor(**PLAIN), RFMRegressor(**QUICK)]
)
def test_slopes_are_the_true_ones(model, points):
    x, y, *_ = wave(3_000, seed=0)
    slopes = model.fit(x * UNITS, y).predict_gradient(points).to_pandas() * UNITS
    assert rmse(slopes, true_slopes(points / UNITS)) < 0.15


def test_slopes_take_in_the_trend_and_the_transform():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"day": np.arange(600.0), "a": rng.uniform(size=600), "fixed": 1})
    table["y"] = np.exp(table.day / 200 + table.a + 0.005 * rng.normal(size=600))
    model = RFMGPRegressor(order_by="day", target_transform="log", **PLAIN).fit(table, "y")
    assert model._model.schema.encoder.trend is not None
    rows = table[100::100].assign(a=0.5)
    slopes = model.predict_gradient(rows).to_pandas()
    mean = np.exp(rows.day / 200 + 0.5)
    np.testing.assert_allclose(slopes, np.c_[mean / 200, mean, 0 * mean], rtol=0.15)


def test_only_numbers_have_slopes(model, train, test):
    slopes = model.predict_gradient(test[:30])
    assert slopes.column_names == ["km", "rain", "junk"]
    assert slopes["junk"].is_null().to_pylist() == test.junk[:30].isna().tolist()
    assert model.predict_gradient(test[:0]).num_rows == 0
    with pytest.raises(ValueError, match="step=0 is not valid"):
        model.predict_gradient(test[:1], step=0)
    labels_only = RFMRegressor(features=["vehicle"], **QUICK).fit(train[:100], "minutes")
    with pytest.raises(ValueError, match="no numeric column"):
        labels_only.predict_gradient(test[:1])


def test_botorch_has_the_joint_posterior(smooth, points):
    mean, covariance = smooth.predict(points, return_cov=True, include_noise=False)
    posterior = smooth.to_botorch().posterior(torch.tensor(points).expand(2, -1, -1))
    np.testing.assert_allclose(posterior.mean[1, :, 0], mean, atol=1e-3)
    np.testing.assert_allclose(posterior.covariance_matrix[1], covariance, atol=1e-3)


def test_botorch_conditions_as_update_does(smooth, points):
    new, targets = points[:5], np.linspace(90, 110, 5)
    surrogate = smooth.to_botorch()
    conditioned = surrogate.condition_on_observations(
        torch.tensor(new), torch.tensor(targets)[:, None]
    )
    updated = copy.copy(smooth).update(new, targets)
    at = torch.tensor(points)
    np.testing.assert_allclose(
        conditioned.posterior(at).mean[:, 0], updated.predict(points), atol=1e-2
    )
    np.testing.assert_allclose(
        surrogate.posterior(at).mean[:, 0], smooth.predict(points), atol=1e-3
    )
    fantasies = surrogate.fantasize(at[:2], SobolQMCNormalSampler(torch.Size([3]), seed=0))
    assert fantasies.posterior(at).mean.shape == (3, 40, 1)


@pytest.mark.parametrize("kernel", ["laplace", "rbf"])
@pytest.mark.filterwarnings("ignore:Optimization failed")  # a line search, at the peak itself
def test_expected_improvement_finds_the_peak(kernel):
    x = np.random.default_rng(0).uniform(-1, 1, (40, 2))
    y = -np.square(x - 0.3).sum(1)
    surrogate = RFMGPRegressor(kernel=kernel, **GP_ALONE).fit(x, y).to_botorch()
    bounds = torch.tensor([[-1.0, -1.0], [1.0, 1.0]], dtype=torch.float64)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        acquisition = qLogExpectedImprovement(surrogate, best_f=y.max())
        found, _ = optimize_acqf(acquisition, bounds, q=2, num_restarts=2, raw_samples=64)
    assert (found - 0.3).norm(dim=1).min() < 0.2


def test_botorch_refuses_what_it_would_get_wrong(model, smooth, train):
    with pytest.raises(ValueError, match="needs posterior='exact'"):
        model.to_botorch()
    with pytest.raises(ValueError, match="'zone', 'start', 'vehicle' hold labels or dates"):
        RFMGPRegressor(**GP_ALONE).fit(train[:100], "minutes").to_botorch()
    with pytest.warns(UserWarning, match="trees, which the BoTorch model leaves out"):
        RFMGPRegressor(trees=True, **PLAIN).fit(*wave(200, seed=0)[:2]).to_botorch()
    with pytest.raises(ValueError, match="X has 2 columns, but the model has 3"):
        smooth.to_botorch().posterior(torch.zeros(1, 2))
