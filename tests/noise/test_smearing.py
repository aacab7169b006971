"""Under a transform, the mean is still the mean."""

import numpy as np
import pytest

from scalerfm import RFMGPRegressor
from synthetic import PLAIN, rmse

# Each has mean 1.
NOISES = {
    "skewed in logarithms": lambda rng, n: rng.gamma(0.5, 2, n),
    "log-normal": lambda rng, n: np.exp(0.7 * rng.normal(size=n) - 0.7**2 / 2),
}


def table(n, seed, noise):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (n, 2))
    mean = np.exp(5 + x[:, 0])
    if noise == "mostly zero":
        chance = 0.3 + 0.2 * x[:, 0]
        return x, (rng.random(n) < chance) * mean / chance * rng.gamma(8, 1 / 8, n), mean
    return x, mean * NOISES[noise](rng, n), mean


@pytest.mark.parametrize("noise", ["mostly zero", *NOISES])
def test_the_mean_is_unbiased_for_low_rows_and_for_high_ones(noise):
    transform = "log1p" if noise == "mostly zero" else "log"
    model = RFMGPRegressor(**PLAIN | {"effort": "balanced"}, target_transform=transform).fit(
        *table(6_000, 0, noise)[:2]
    )
    x, _, mean = table(2_000, 1, noise)
    predicted = model.predict(x)
    assert predicted.mean() == pytest.approx(mean.mean(), rel=0.07)
    for half in x[:, 0] < 0, x[:, 0] > 0:
        assert predicted[half].mean() == pytest.approx(mean[half].mean(), rel=0.25)


def test_one_typo_does_not_inflate_every_mean():
    x, y, mean = table(600, 0, "log-normal")
    y[:2] *= 2_000
    model = RFMGPRegressor(**PLAIN, target_transform="log").fit(x, y)
    assert rmse(model.predict(x), mean) < 0.5 * mean.mean()
