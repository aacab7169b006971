"""Targets that often lie exactly on their least or their greatest value."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, ndtr

from oracles import normal
from scalerfm import RFMGPRegressor
from scalerfm._noise.masses import _LogLoss, _SquaredError
from synthetic import claims, covered

FAST = {"effort": "fast", "random_state": 0}
LEVELS = np.array([0.025, 0.3, 0.6, 0.9, 0.975])


@pytest.fixture(
    scope="module",
    params=[
        (12_000, -2.2, {}),
        (12_000, -2.2, {"target_transform": "log1p", "target_bounds": (0, None)}),
        (1_500, 0.0, {"target_transform": "log1p"}),
    ],
    ids=["plain", "logged and bounded", "short"],
)
def fitted(request):
    n, base, options = request.param
    train = claims(n, 0, base)[0]
    return RFMGPRegressor(**FAST, **options).fit(train, "cost"), train, *claims(4_000, 1, base)


def test_the_cdf_at_zero_is_each_rows_chance_of_no_claim(fitted):
    model, _, test, chance, _ = fitted
    predicted = 1 - model.predict_cdf(test, np.zeros(len(test)))
    assert predicted.mean() == pytest.approx(chance.mean(), abs=0.025)
    assert np.abs(predicted - chance).mean() < 0.6 * np.abs(chance.mean() - chance).mean()
    assert not model.predict_cdf(test, np.full(len(test), -0.5)).any()


def test_quantiles_are_exactly_zero_up_to_that_chance_and_then_cover(fitted):
    model, _, test, *_ = fitted
    quantiles = model.predict_quantiles(test, LEVELS)
    at_zero = model.predict_cdf(test, np.zeros(len(test)))
    np.testing.assert_array_equal(quantiles == 0, at_zero[:, None] >= LEVELS)
    assert (test.cost > quantiles[:, -1]).mean() == pytest.approx(0.025, abs=0.013)


@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
def test_the_mean_and_the_spread_are_of_the_size_of_the_costs(fitted):
    model, train, test, _, true_mean = fitted
    mean, std = model.predict(test, return_std=True)
    assert mean.mean() == pytest.approx(true_mean.mean(), rel=0.15)
    assert np.sqrt(np.mean(std**2)) == pytest.approx(test.cost.std(), rel=0.35)

    odd = pd.concat([test, 10 * test[:200], test[:200].assign(age=np.nan)])
    largest = max(model.predict(odd, True)[1].max(), model.predict_quantiles(odd, [0.995]).max())
    assert largest < 10 * train.cost.max()


def test_a_pickle_and_a_single_row_give_the_same(fitted):
    model, _, test, *_ = fitted
    expected = model.predict_quantiles(test[:20], LEVELS)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict_quantiles(test[:20], LEVELS), expected
    )
    np.testing.assert_allclose(model.predict_quantiles(test[:1], LEVELS), expected[:1])


@pytest.mark.parametrize("seed", range(4))
def test_a_mass_that_nothing_explains_has_one_chance_in_every_row(seed):
    """The GP is then flat, and its left-out means differ by nothing but each row's own target."""
    table = claims(500, seed, base=-1.5)[0]
    table["cost"] = np.random.default_rng(seed).permutation(table.cost)
    model = RFMGPRegressor(**FAST, target_transform="log1p").fit(table, "cost")
    new = claims(1_000, 9)[0]
    chances = 1 - model.predict_cdf(new, np.zeros(len(new)))
    assert np.abs(chances - (table.cost > 0).mean()).mean() < 0.06
    assert model.predict(new).mean() == pytest.approx(table.cost.mean(), rel=0.25)


def test_a_share_has_a_mass_at_each_end_and_so_has_one_of_several_outputs():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 2, (9_000, 2))
    share = (x[:, 0] + 0.3 * rng.normal(size=len(x))).clip(0, 1)
    y = np.c_[share, x.sum(1) + 0.3 * rng.normal(size=len(x))]
    model = RFMGPRegressor(**FAST).fit(x[:6_000], y[:6_000]).output(0)

    x, share = x[6_000:], share[6_000:]
    at_zero, short_of_one = (model.predict_cdf(x, np.full(len(x), at)) for at in (0, 1 - 1e-7))
    assert np.abs(at_zero - ndtr(-x[:, 0] / 0.3)).mean() < 0.03
    assert np.abs(short_of_one - ndtr((1 - x[:, 0]) / 0.3)).mean() < 0.03
    intervals = model.predict_interval(x)
    assert intervals.min() == 0 and intervals.max() == 1
    assert covered(intervals, share).mean() > 0.95


def switched(n, seed):
    """A level that is exactly zero while a switch is off. The GP's mean is then only near zero."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 4))
    is_on = rng.random(n) < 0.8
    level = 80 + 10 * np.sin(2 * x[:, 0]) + 5 * x[:, 1] + rng.normal(size=n)
    return np.c_[x, is_on], np.where(is_on, level, 0.0)


@pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")
@pytest.mark.parametrize("bounds", [None, (0, None)], ids=["unbounded", "bounded"])
def test_the_std_is_the_size_of_the_means_error_on_a_mass_and_off_it(bounds):
    model = RFMGPRegressor(**FAST, target_bounds=bounds).fit(*switched(6_000, 0))
    x, y = switched(3_000, 1)
    mean, std = model.predict(x, return_std=True)
    z = (y - mean) / std
    assert np.abs(z[y == 0]).max() < 2
    assert z[y > 0].std() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("n", [40, 3_000])
def test_a_target_of_zeros_and_ones_is_all_mass(n):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n + 500, 2))
    y = 1.0 * (rng.random(len(x)) < expit(3 * x[:, 0]))
    model = RFMGPRegressor(**FAST).fit(x[:n], y[:n])
    intervals = model.predict_interval(x[n:], 0.8)
    assert np.isin(intervals, [0, 1]).mean() > 0.98
    assert covered(intervals, y[n:]).mean() > 0.8


def test_the_objectives_gradients_match_autograd():
    on_mass = (normal(2, 30, seed=0) > torch.tensor([[0.5], [9]])).float()
    for objective, outputs, factor in (
        (_LogLoss(normal(2, 30, seed=1).float(), on_mass), 2, 30),
        (_SquaredError(normal(30, seed=2).float(), normal(30, seed=3).sigmoid().float()), 1, 15),
    ):
        out = normal(outputs, 30, seed=4).float().requires_grad_()
        (expected,) = torch.autograd.grad(factor * objective.tuning_loss(out), out)
        rows = torch.arange(30)
        torch.testing.assert_close(objective.gradient(rows, out.detach()), expected)
        padded = np.pad(out.detach().numpy(), ((0, 0), (0, 2)), constant_values=1)
        on_host = objective.gradient_on_host(rows.numpy(), padded)
        np.testing.assert_allclose(on_host, np.pad(expected.numpy(), ((0, 0), (0, 2))), atol=1e-6)
