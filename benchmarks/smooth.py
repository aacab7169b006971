"""Smooth functions: few noiseless runs against scikit-learn's GP, and kin40k by kernel.

The peer has a Matérn 5/2 kernel, a lengthscale for each column and ten restarts.
"""

import warnings

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern

import results
from harness import parser_of
from scalerfm import RFMGPRegressor

RUNS = (30, 50, 100, 200)
SEEDS = range(3)
TEST_ROWS = 1_000

_HARTMANN_HEIGHTS = np.array([1.0, 1.2, 3.0, 3.2])
_HARTMANN3_RATES = np.array([[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]])
_HARTMANN3_CENTRES = 1e-4 * np.array(
    [[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]]
)
_HARTMANN6_RATES = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_HARTMANN6_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def branin(u):
    a = 15 * u[:, 0] - 5
    b = 15 * u[:, 1]
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def hartmann(u):
    rates = _HARTMANN3_RATES if u.shape[1] == 3 else _HARTMANN6_RATES
    centres = _HARTMANN3_CENTRES if u.shape[1] == 3 else _HARTMANN6_CENTRES
    return -np.exp(-(rates * (u[:, None] - centres) ** 2).sum(2)) @ _HARTMANN_HEIGHTS


def friedman(u):
    """Only the first five columns matter."""
    return (
        10 * np.sin(np.pi * u[:, 0] * u[:, 1])
        + 20 * (u[:, 2] - 0.5) ** 2
        + 10 * u[:, 3]
        + 5 * u[:, 4]
    )


def oblique_wave(u):
    """It varies along one direction, which is no column's."""
    return np.sin(2 * u.sum(1))


# Each takes points of the unit cube, with this many columns.
FUNCTIONS = {
    "Branin": (branin, 2),
    "Hartmann 3": (hartmann, 3),
    "Hartmann 6": (hartmann, 6),
    "Friedman": (friedman, 8),
    "oblique wave": (oblique_wave, 5),
}


def runs(name, n, seed):
    """X and y to train on, and then to test on."""
    function, width = FUNCTIONS[name]
    X = np.random.default_rng(seed).random((n + TEST_ROWS, width))
    y = function(X)
    return X[:n], y[:n], X[n:], y[n:]


def rmse(predicted, y):
    return np.sqrt(np.mean((predicted - y) ** 2))


def ours(X, y, X_test, y_test):
    """The RMSE, and the coverage of 90% intervals, since 30 runs cannot calibrate 95%."""
    model = RFMGPRegressor(random_state=0).fit(X, y)
    lower, upper = model.predict_interval(X_test, 0.9).T
    return rmse(model.predict(X_test), y_test), np.mean((lower <= y_test) & (y_test <= upper))


def peer(X, y, X_test, y_test):
    kernel = ConstantKernel() * Matern(np.ones(X.shape[1]), nu=2.5)
    model = GaussianProcessRegressor(
        kernel, normalize_y=True, n_restarts_optimizer=10, random_state=0
    )
    mean, std = model.fit(X, y).predict(X_test, return_std=True)
    return rmse(mean, y_test), np.mean(np.abs(mean - y_test) <= 1.645 * std)


def compare_on_simulators():
    with results.table(
        "simulators", "Function", "Runs", "RMSE", "scikit-learn's", "Coverage", "scikit-learn's"
    ) as add:
        for name in FUNCTIONS:
            for n in RUNS:
                tables = [runs(name, n, seed) for seed in SEEDS]
                error, covered = np.mean([ours(*table) for table in tables], 0)
                peer_error, peer_covered = np.mean([peer(*table) for table in tables], 0)
                add(
                    name,
                    n,
                    f"{error:.3g}",
                    f"{peer_error:.3g}",
                    f"{covered:.3f}",
                    f"{peer_covered:.3f}",
                )


def compare_kernels(path):
    table = pq.read_table(path)
    train = table.filter(pc.field("fold") != 0).drop_columns("fold")
    test = table.filter(pc.field("fold") == 0).drop_columns("fold")
    y = test["target"].to_numpy()
    with results.table("kin40k", "`kernel`", "`kernel_`", "RMSE over the target's sd") as add:
        for kernel in "laplace", "auto":
            model = RFMGPRegressor(kernel=kernel, random_state=0).fit(train, "target")
            error = rmse(model.predict(test), y) / y.std()
            add(f'`"{kernel}"`', model.kernel_, f"{error:.3f}")


if __name__ == "__main__":
    options = parser_of(__doc__, ["simulators", "kernels"]).parse_args()
    warnings.simplefilter("ignore")  # the peer's lengthscales often reach their bounds
    if "simulators" in options.only:
        compare_on_simulators()
    if "kernels" in options.only:
        compare_kernels(options.data / "targets" / "kin40k.parquet")
