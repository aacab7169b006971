"""kernel="auto", a lengthscale for each column on small tables, and the effort of refinement."""

import numpy as np
import pytest
import torch

from scalerfm import RFMGPRegressor, RFMRegressor
from scalerfm._metric.refinement import _Pool
from scalerfm_solvers._kernels import KERNELS
from scalerfm_solvers._learning.relevance import RelevancePrior, _profile
from scalerfm_solvers._shards import Rows

pytestmark = pytest.mark.filterwarnings("ignore::scalerfm.ExtrapolationWarning")

QUICK = {"n_rounds": 1, "n_centres": 150, "random_state": 0}
UNCALIBRATED = QUICK | {"calibration": None, "noise": "constant"}


def waves(n, seed):
    X = np.random.default_rng(seed).random((n, 3))
    return X, np.sin(5 * X[:, 0]) * np.cos(4 * X[:, 1]) + X[:, 2] ** 2


def branin(n, seed):
    X = 15 * np.random.default_rng(seed).random((n, 2)) - [5, 0]
    a, b = X.T
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return X, valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def error(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


@pytest.mark.parametrize("posterior", ["vecchia", "exact", "nystrom", None])
def test_a_smooth_function_gets_a_smooth_kernel(posterior):
    model = (
        RFMGPRegressor(posterior=posterior, **UNCALIBRATED) if posterior else RFMRegressor(**QUICK)
    )
    model.set_params(effort="fast").fit(*waves(500, 0))
    assert model.kernel_ != "laplace"
    chosen = error(model, *waves(300, 1))
    model.set_params(kernel="laplace").fit(*waves(500, 0))
    assert model.kernel_ == "laplace"
    assert chosen < 0.7 * error(model, *waves(300, 1))


def test_a_rough_function_keeps_the_laplace_kernel():
    rng = np.random.default_rng(0)
    X = np.sort(rng.random(600))[:, None]
    walk = (rng.normal(size=600) * np.sqrt(np.diff(X[:, 0], prepend=0))).cumsum()
    assert RFMGPRegressor(posterior="vecchia", **UNCALIBRATED).fit(X, walk).kernel_ == "laplace"


def test_the_chosen_kernel_survives_a_checkpoint(tmp_path):
    model = RFMGPRegressor(
        posterior="vecchia", effort="fast", checkpoint_dir=tmp_path, **UNCALIBRATED
    )
    X, y = waves(400, 0)
    expected = model.fit(X, y).predict(X[:20] + 0.01)
    (tmp_path / "posterior").rename(tmp_path / "lost")
    np.testing.assert_allclose(model.fit(X, y).predict(X[:20] + 0.01), expected)
    assert model.kernel_ != "laplace"


def test_fifty_runs_of_a_simulator_give_close_means_and_honest_intervals():
    model = RFMGPRegressor(random_state=0).fit(*branin(50, 0))
    X, y = branin(500, 1)
    lower, upper = model.predict_interval(X, 0.9).T
    assert error(model, X, y) < 0.04 * y.std()
    assert np.mean((lower <= y) & (y <= upper)) > 0.8


def test_a_dozen_runs_leave_the_gp_unsure_of_new_points():
    """What Bayesian optimisation needs: no chance direction, and no column switched off."""
    ratios = []
    for seed in range(8):
        X = np.random.default_rng(seed).random((212, 6))
        y = np.exp(-3 * np.square(X - 0.3).sum(1))
        model = RFMGPRegressor(calibration=None, random_state=0).fit(X[:12], y[:12])
        mean, std = model.predict(X[12:], return_std=True, include_noise=False)
        ratios.append(np.median(np.abs(mean - y[12:]) / std) / 0.6745)
    assert np.median(ratios) < 1.4


def test_a_direction_that_is_no_columns_is_still_learned_from_thirty_runs():
    X = np.random.default_rng(0).random((330, 5))
    y = np.sin(2 * X.sum(1))
    model = RFMGPRegressor(calibration=None, random_state=0).fit(X[:30], y[:30])
    assert error(model, X[30:], y[30:]) < 0.3 * y.std()


def test_the_gradient_of_the_lengthscales_prior_meets_finite_differences():
    loss = RelevancePrior().loss
    point = np.array([-0.5, 0.0, 4.0, -9.0])
    differences = [
        (loss(point + step)[0] - loss(point - step)[0]) / 2e-5 for step in 1e-5 * np.eye(4)
    ]
    np.testing.assert_allclose(loss(point)[1], differences, atol=1e-7)


def test_a_fixed_matrix_is_not_replaced_by_lengthscales():
    model = RFMGPRegressor(feature_matrix=np.diag([1.0, 0.0]), **UNCALIBRATED).fit(*branin(50, 0))
    first, second = model.predict(np.array([[1.0, 2.0], [1.0, 12.0]]))
    assert first == pytest.approx(second)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_gradient_in_the_lengthscales_meets_finite_differences(kernel):
    X, y = map(torch.from_numpy, waves(30, 0))

    def profile(logarithms):
        return _profile(
            kernel,
            Rows.of(X, y),
            X / torch.from_numpy(np.exp(logarithms[:3])),
            np.exp(logarithms[3]),
        )

    point = np.array([-0.5, 0.0, 0.5, -4.0])
    differences = [
        (profile(point + step)[0] - profile(point - step)[0]) / 2e-5 for step in 1e-5 * np.eye(4)
    ]
    np.testing.assert_allclose(profile(point)[1], differences, rtol=1e-4, atol=1e-7)


def test_effort_sets_the_rows_that_refinement_visits(monkeypatch):
    train = _Pool.train
    visits = {"fast": 0, "balanced": 0, "best": 0}

    def counted(pool, parameters, schedule):
        visits[model.effort] += schedule.steps * schedule.batch
        train(pool, parameters, schedule)

    monkeypatch.setattr(_Pool, "train", counted)
    model = RFMGPRegressor(posterior="vecchia", kernel="laplace", n_neighbours=8, **UNCALIBRATED)
    for effort in visits:
        model.set_params(effort=effort).fit(*waves(600, 0))
    assert 2 * visits["fast"] < visits["balanced"] < visits["best"] / 1.5
