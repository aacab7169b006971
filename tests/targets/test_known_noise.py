"""Rows that state their own noise."""

import numpy as np
import pytest
import torch

import oracles
from scalerfm import RFMGPRegressor
from synthetic import PLAIN, QUICK, assays, covered, rmse

TEST, TRUTH = assays(3_000, seed=1)
FEATURES = ["a", "b", "c"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # GPyTorch's import says so
def test_the_exact_posterior_is_the_dense_gp_with_those_variances():
    train, _ = assays(150, seed=0)
    options = PLAIN | {"calibration_fraction": 0, "tame_outliers": False, "trees": False}
    model = RFMGPRegressor(**options, posterior="exact").fit(train, "y", noise_variance="variance")
    fitted = model._head
    prior, target = fitted.posterior.engine.hyperparameters, fitted.schema.target
    inputs = model.to_gpytorch().inputs
    amplitude = prior.scale * target.spread**2
    centre = target.centre + prior.mean * target.spread
    noise = torch.tensor(train.variance.to_numpy() + fitted.encoder.known_noise.unexplained)
    y = torch.tensor(train.y.to_numpy()) - centre

    mean, variance = oracles.gp(
        model.kernel_, inputs(train), y, noise / amplitude, inputs(TEST[:50])
    )

    actual = model.predict(TEST[:50], return_std=True, include_noise=False)
    np.testing.assert_allclose(actual, [centre + mean, (amplitude * variance).sqrt()], atol=1e-4)


@pytest.mark.parametrize(
    ("posterior", "n"), [("exact", 400), ("nystrom", 2_000), ("vecchia", 2_000)]
)
def test_it_beats_the_fit_that_ignores_it_and_covers_precise_and_rough_rows(posterior, n):
    train, _ = assays(n, seed=0)
    options = QUICK | {"posterior": posterior, "features": FEATURES, "calibration_fraction": 0.3}
    ignoring = RFMGPRegressor(**options).fit(train, "y")
    knowing = RFMGPRegressor(**options).fit(train, "y", noise_variance="variance")
    assert rmse(knowing.predict(TEST), TRUTH) < 0.7 * rmse(ignoring.predict(TEST), TRUTH)
    hits = covered(knowing.predict_interval(TEST, 0.8), TEST.y)
    by_half = hits.groupby(TEST.variance > TEST.variance.median()).mean()
    assert list(by_half) == pytest.approx([0.8, 0.8], abs=3.5 * 0.4 / np.sqrt(0.3 * n))


@pytest.mark.parametrize("kernel", ["matern52", "rbf"])
@pytest.mark.parametrize(("sd", "stated"), [(0.01, 1e-4), (0.1, 1e-2), (0.1, None)])
def test_a_quick_wave_is_not_taken_for_noise(kernel, sd, stated):
    x = np.random.default_rng(0).uniform(-2, 2, (500, 2))
    truth = np.sin(5 * x[:, 0]) * x[:, 1]  # whose sd is 0.8
    y = truth + sd * np.random.default_rng(1).normal(size=500)
    model = RFMGPRegressor(**PLAIN, kernel=kernel, posterior="exact")
    model.fit(x[:300], y[:300], noise_variance=stated)
    assert rmse(model.predict(x[300:]), truth[300:]) < 0.2


def test_a_column_is_no_feature_and_values_do_as_well():
    train, _ = assays(200, seed=0)
    named = RFMGPRegressor(**PLAIN).fit(train, "y", noise_variance="variance")
    valued = RFMGPRegressor(**PLAIN).fit(train[FEATURES], train.y, noise_variance=train.variance)
    assert list(named.feature_names_in_) == FEATURES
    np.testing.assert_allclose(
        valued.predict_interval(TEST, 0.8, noise_variance=TEST.variance),
        named.predict_interval(TEST, 0.8),
    )
    _, std = named.predict(TEST[:9], return_std=True, noise_variance=100.0)
    assert std == pytest.approx(10, rel=0.35)
    with pytest.warns(UserWarning, match="noise_variance"):
        valued.predict_interval(TEST[:9], 0.8)
    with pytest.raises(ValueError, match="these rows need theirs too"):
        valued.update(TEST[FEATURES], TEST.y)


def test_noise_beyond_what_is_stated_is_learned():
    train, _ = assays(800, seed=0)
    train["y"] += np.random.default_rng(5).normal(0, 0.5, 800)
    model = RFMGPRegressor(**PLAIN).fit(train, "y", noise_variance="variance")
    assert model.predict(TEST, return_std=True, noise_variance=0.0)[1].mean() == pytest.approx(
        0.5, rel=0.25
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"noise_variance": np.full(50, -1.0)}, "noise_variance"),
        ({"noise_variance": np.full(50, np.nan)}, "noise_variance"),
        ({"noise_variance": "variance", "sample_weight": np.ones(50)}, "sample_weight"),
        ({"noise_variance": "variance", "y": ["y", "c"]}, "several outputs"),
    ],
)
def test_variances_that_cannot_be_used_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        RFMGPRegressor(**PLAIN).fit(TEST[:50], **{"y": "y"} | given)
