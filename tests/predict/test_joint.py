"""Covariances, samples, updates, and GPyTorch as an outside oracle."""

import copy
import math
import warnings

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

import oracles
from oracles import normal
from scalerfm import RFMGPRegressor, load
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._learning.likelihood import _profile
from synthetic import PLAIN, QUICK, covered, rmse, wave

with warnings.catch_warnings(action="ignore"):  # GPyTorch uses parts of torch that are deprecated
    from scalerfm.gpytorch import RFMKernel, gpytorch

POSTERIORS = [{"posterior": name} for name in ("exact", "nystrom", "vecchia")]
POSTERIORS += [
    {"posterior": "exact", "solver": "cg", "variance": name} for name in ("solve", "bound")
]


@pytest.mark.parametrize("parameters", POSTERIORS)
def test_covariance_and_samples_agree_with_the_std(parameters):
    model = RFMGPRegressor(**QUICK, **parameters, calibration_fraction=0.2).fit(
        *wave(500, seed=0)[:2]
    )
    queries = np.r_[wave(6, seed=1)[0], [[5, 5, 0], [5, 5.01, 0]]]
    queries[1] = queries[0]
    for noisy in True, False:
        (mean, std), (same, covariance) = (
            model.predict(queries, **{name: True}, include_noise=noisy)
            for name in ("return_std", "return_cov")
        )
        np.testing.assert_allclose(np.c_[same, covariance.diagonal()], np.c_[mean, std**2])
        assert np.linalg.eigvalsh(covariance)[0] > -1e-9
    draws = (model.sample_y(queries, 20_000, include_noise=False) - mean[:, None]) / std[:, None]
    np.testing.assert_allclose(draws @ draws.T / 20_000, covariance / np.outer(std, std), atol=0.04)

    # Observations have the calibrated quantiles, and so their own std. Their ranks keep the correlations.
    _, noisy = model.predict(queries, return_cov=True)
    ranks = spearmanr(model.sample_y(queries, 20_000), axis=1).statistic
    sd = np.sqrt(noisy.diagonal())
    np.testing.assert_allclose(2 * np.sin(np.pi * ranks / 6), noisy / np.outer(sd, sd), atol=0.04)
    correlation = covariance / np.outer(std, std)
    assert correlation[0, 1] == pytest.approx(1)
    assert correlation[6, 7] > 0.95


def test_samples_keep_to_the_transform_and_the_bounds():
    x, y, *_ = wave(300, seed=0, noise=lambda x: 0.6 + 0 * x[:, 0])
    model = RFMGPRegressor(**PLAIN, target_transform="log").fit(x, np.exp(y))
    mean, std = model.predict(x[:5], return_std=True, include_noise=False)
    draws = model.sample_y(x[:5], 100_000, include_noise=False)
    assert draws.min() > 0
    np.testing.assert_allclose(np.c_[draws.mean(1), draws.std(1)], np.c_[mean, std], rtol=0.03)
    assert model.sample_y(x[:5], 1_000).min() > 0
    assert (
        RFMGPRegressor(**PLAIN, target_bounds=(0, None)).fit(x, y.clip(0)).sample_y(x, 9).min() == 0
    )


@pytest.mark.parametrize(
    "parameters", [{"target_bounds": (0, None)}, {"target_transform": "log1p"}]
)
def test_draws_of_skewed_counts_follow_the_quantiles_and_agree_with_the_mean(parameters):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2_500, 2))
    y = rng.poisson(np.exp(1 + x[:, 0]) * rng.gamma(0.5, 2, len(x)))
    model = RFMGPRegressor(**QUICK, refine=False, calibration_fraction=0.3, **parameters).fit(x, y)
    queries = rng.uniform(-1, 1, (40, 2))
    draws = model.sample_y(queries, 10_000)
    assert draws.mean() == pytest.approx(model.predict(queries).mean(), rel=0.04)
    for level, quantile in zip(
        [0.6, 0.9], model.predict_quantiles(queries, [0.6, 0.9]).T, strict=True
    ):
        np.testing.assert_allclose((draws <= quantile[:, None]).mean(1), level, atol=0.035)
    function = model.sample_y(queries, 10_000, include_noise=False)
    assert function.mean() == pytest.approx(model.predict(queries).mean(), rel=0.02)


def test_a_covariance_that_would_break_the_memory_limit_is_refused_at_once(
    model, test, monkeypatch
):
    limited = copy.copy(model).set_params(memory_limit="1GB")
    assert limited.predict(test[:50], return_cov=True)[1].shape == (50, 50)
    monkeypatch.delattr("scalerfm._heads.RegressionHead.predict")
    with pytest.raises(MemoryError, match=r"4,000 rows needs about .* under memory_limit='1GB'"):
        limited.predict(test, return_cov=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, t: m.predict(t, True, True), "not both"),
        (
            lambda m, t: m.predict(t.sample(5_000, replace=True), return_cov=True),
            "at most 4,096 rows, and got 5,000",
        ),
        (lambda m, t: m.sample_y(t[:5], 0), "n_samples=0"),
        (lambda m, t: m.to_gpytorch(), "needs posterior='exact'"),
    ],
)
def test_what_cannot_be_joint_is_refused(call, message, model, test):
    with pytest.raises(ValueError, match=message):
        call(model, test)


@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
@pytest.mark.filterwarnings("ignore:The calibration no longer holds")
@pytest.mark.parametrize("parameters", POSTERIORS)
def test_an_update_learns_a_new_region_and_keeps_the_metric(parameters, tmp_path):
    (x, y, *_), (x_new, y_new, truth, _) = wave(1_600, seed=0), wave(1_000, seed=1)
    left, right = x[:, 0] < 0, x_new[:, 0] > 0.5
    options = PLAIN | parameters | {"n_centres": 900}
    RFMGPRegressor(**options).fit(x[left], y[left]).save(tmp_path)
    model = load(tmp_path)
    matrix, (before, std_before) = (
        model.feature_matrix_,
        model.predict(x_new[right], return_std=True),
    )
    after, std_after = model.update(x[~left], y[~left]).predict(x_new[right], return_std=True)
    assert rmse(after, truth[right]) < 0.1 < rmse(before, truth[right]) / 3
    assert std_after.mean() < std_before.mean() / 2
    assert covered(model.predict_interval(x_new, 0.9), y_new).mean() > 0.85
    np.testing.assert_array_equal(model.feature_matrix_, matrix)


@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
@pytest.mark.parametrize("posterior", ["exact", "nystrom", "vecchia"])
def test_bayesian_optimisation_finds_the_optimum_as_the_data_grows(posterior):
    rng = np.random.default_rng(0)
    x, candidates = rng.uniform(-1, 0.2, (15, 2)), rng.uniform(-1, 1, (400, 2))

    def objective(x):
        return -np.square(x - 0.6).sum(1)

    fitted = RFMGPRegressor(posterior=posterior, calibration=None, random_state=0)
    fitted.fit(x, objective(x))

    def finds_it(run):
        model = copy.copy(fitted)
        for step in range(25):
            draw = model.sample_y(candidates, random_state=100 * run + step, include_noise=False)
            best = candidates[[draw.argmax()]]
            if objective(best)[0] > -0.02:
                return True
            model.update(best, objective(best))
        return False

    assert objective(x).max() < -0.3
    # Thompson sampling is random, so one run would pass or fail by its seed.
    assert sum(map(finds_it, range(5))) >= 4


@pytest.mark.filterwarnings("ignore::gpytorch.utils.warnings.GPInputWarning")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("kernel", "solver"), [("laplace", "direct"), ("laplace", "cg"), ("matern52", "direct")]
)
def test_gpytorch_agrees_on_mean_variance_and_marginal_likelihood(
    kernel, solver, weighted, train, test
):
    options = {
        "calibration": None,
        "refine": True,
        "kernel": kernel,
        "solver": solver,
        "tolerance": 1e-6,
    }
    weights = np.random.default_rng(0).uniform(0.5, 2, 300) if weighted else None
    model = RFMGPRegressor(**PLAIN | options).fit(train[:300], "minutes", weights)
    gp, (mean, std) = (
        model.to_gpytorch(),
        model.predict(test[:40], return_std=True, include_noise=False),
    )
    with torch.no_grad(), gpytorch.settings.max_cholesky_size(999):
        ours = gp(gp.inputs(test[:40]))
        # GPyTorch's own kernel in place of ours, so that it shares no code with the model.
        gp.train().covar_module.base_kernel = gpytorch.kernels.MaternKernel(
            0.5 if kernel == "laplace" else 2.5
        ).double()
        gp.covar_module.base_kernel.lengthscale = torch.tensor(1.0).double()
        likelihood = gpytorch.ExactMarginalLogLikelihood(gp.likelihood, gp)(
            gp(*gp.train_inputs), gp.train_targets
        )
        for law in ours, gp.eval()(gp.inputs(test[:40])):
            np.testing.assert_allclose(np.c_[law.mean, law.stddev], np.c_[mean, std], rtol=1e-4)

    engine, spread = model._head.posterior.engine, model._model.schema.target.spread
    loss, _, _ = _profile(Products(kernel), engine.rows, 1.0, engine.hyperparameters.ridge)
    assert float(likelihood) == pytest.approx(
        -(loss + 1 + math.log(2 * math.pi * spread**2)) / 2, abs=1e-4
    )


def test_the_gpytorch_kernel_is_the_learned_metrics_and_composes():
    x, factor = normal(30, 3, seed=0), normal(3, 2, seed=1)
    x[1] = x[0]
    learned = RFMKernel((factor @ factor.T).numpy()).double()
    learned.lengthscale = 2.0
    expected = oracles.kernel("laplace", x @ factor / 2, x @ factor / 2)
    smooth = gpytorch.kernels.RBFKernel().double()
    composed = (learned + smooth)(x).to_dense()
    torch.testing.assert_close(composed, expected + smooth(x).to_dense())
    torch.testing.assert_close(learned(x, x.flip(0), diag=True), expected.flip(1).diagonal())
    composed.sum().backward()
    assert 0 < float(learned.raw_lengthscale.grad) < math.inf


def test_an_update_counts_only_the_rows_that_lack_a_target(model, test):
    rows = test[:10].assign(minutes=[np.nan, *test.minutes[1:10]])
    with pytest.warns(UserWarning, match="Dropped 1 of"):
        copy.deepcopy(model).update(rows, sample_weight=[1] * 7 + [0] * 3)
