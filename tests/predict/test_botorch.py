"""Later observations in the BoTorch model, against `update` and against each other."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch

from scalerfm import RFMGPRegressor
from scalerfm_solvers._kernels import own_cache
from synthetic import QUICK, wave

with own_cache(), warnings.catch_warnings(action="ignore"):  # of torch.jit.script
    from botorch.acquisition import qKnowledgeGradient
    from botorch.models import ModelListGP
    from botorch.sampling import SobolQMCNormalSampler

GP_ALONE = QUICK | {"posterior": "exact", "calibration": None, "noise": "constant", "refine": False}
UNITS = np.array([1e3, 1e-3, 1.0])
POINTS = torch.tensor(wave(6, seed=1)[0] * UNITS)
TARGETS = torch.linspace(-2, 2, 6, dtype=torch.float64)[:, None]


@pytest.fixture(scope="module", params=["plain", "weights", "copies", "known noise"])
def fitted(request):
    x, y, *_ = wave(40, seed=0)
    rows = np.r_[np.arange(40).repeat(3), 0] if request.param == "copies" else np.arange(40)
    given = {
        "weights": {"sample_weight": np.linspace(1, 9, 40)},
        "known noise": {"noise_variance": np.linspace(0.01, 0.2, 40)},
    }
    with warnings.catch_warnings(action="ignore"):  # of the copies
        model = RFMGPRegressor(**GP_ALONE, kernel="matern52")
        return model.fit((x * UNITS)[rows], y[rows], **given.get(request.param, {}))


def means(surrogate):
    return surrogate.posterior(POINTS).mean


def test_an_observation_counts_as_it_does_in_an_update(fitted):
    known = fitted._model.encoder.known_noise
    updated = copy.copy(fitted).set_params(tame_outliers=False)
    updated.update(POINTS.numpy(), TARGETS[:, 0].numpy(), noise_variance=known and known.mean)
    surrogate = pickle.loads(pickle.dumps(fitted.to_botorch()))
    conditioned = surrogate.condition_on_observations(POINTS, TARGETS)
    np.testing.assert_allclose(means(conditioned)[:, 0], updated.predict(POINTS.numpy()), atol=2e-3)


@pytest.mark.parametrize("variance", [1e-8, 0.5])
def test_an_observation_has_the_noise_that_comes_with_it(fitted, variance):
    surrogate = fitted.to_botorch()
    before = surrogate.posterior(POINTS[:1])
    gain = before.variance / (before.variance + variance)
    noise = torch.full_like(TARGETS[:1], variance)
    after = surrogate.condition_on_observations(POINTS[:1], TARGETS[:1], noise).posterior(
        POINTS[:1]
    )
    torch.testing.assert_close(after.mean, before.mean.lerp(TARGETS[:1], gain))
    torch.testing.assert_close(after.variance, before.variance * (1 - gain))


def test_a_fantasy_has_the_noise_of_the_predictive_posterior(fitted):
    surrogate = fitted.to_botorch()
    sampler = SobolQMCNormalSampler(torch.Size([3]), seed=0)
    latent = surrogate.posterior(POINTS[:1]).variance
    noisy = surrogate.posterior(POINTS[:1], observation_noise=True).variance
    fantasies = surrogate.fantasize(POINTS[:1], sampler)
    assert noisy > latent
    torch.testing.assert_close(
        fantasies.posterior(POINTS[:1]).variance[0], latent - latent**2 / noisy
    )
    assert means(fantasies.fantasize(POINTS[1:3].expand(3, -1, -1), sampler)).shape == (3, 3, 6, 1)
    assert means(fantasies.condition_on_observations(POINTS[1:3], TARGETS[1:3])).shape == (3, 6, 1)


def test_the_knowledge_gradient_has_a_gradient(fitted):
    candidates = torch.stack([POINTS, POINTS.flip(0)]).requires_grad_()
    qKnowledgeGradient(fitted.to_botorch(), 4)(candidates).sum().backward()
    assert candidates.grad.isfinite().all()
    assert candidates.grad[:, :2].abs().sum() > 0


@pytest.mark.parametrize("noise", [None, torch.full_like(TARGETS, 0.3)])
def test_a_list_of_models_conditions_as_each_does_alone(fitted, noise):
    alone = means(fitted.to_botorch().condition_on_observations(POINTS, TARGETS, noise))
    given = {} if noise is None else {"noise": noise.expand(-1, 2)}
    both = ModelListGP(fitted.to_botorch(), fitted.to_botorch())
    both = both.condition_on_observations([POINTS, POINTS], TARGETS.expand(-1, 2), **given)
    torch.testing.assert_close(means(both), alone.expand(-1, 2))
    assert means(both.fantasize(POINTS[:2], SobolQMCNormalSampler(torch.Size([3])))).shape == (
        3,
        6,
        2,
    )
