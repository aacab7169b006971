"""Generated tables whose truth is known."""

import numpy as np
import pandas as pd
from scipy.special import expit

# For tests of the default's accuracy.
BALANCED = {"n_centres": 200, "n_rounds": 2, "random_state": 0}
QUICK = BALANCED | {"effort": "fast"}
WITH_TREES = QUICK | {"trees": True}  # of the shared `model`
WITH_TREES_FLAGS = "--n-centres 200 --n-rounds 2 --random-state 0 --effort fast --trees"
# The method of the paper, for tests of what a smoother kernel or the trees would stand in for.
PURE = {"kernel": "laplace", "trees": False}
PLAIN = QUICK | {
    "refine": False,
    "noise": "constant",
    "calibration": "scaled",
    "calibration_fraction": 0.2,
}
# Every stage of the default, with the caps set low enough to bite on a table of a few blocks.
LIGHT = WITH_TREES | {
    "n_rounds": 1,
    "n_neighbours": 16,
    "max_round_rows": 3_000,
    "max_global_rows": 5_000,
    "max_refine_rows": 3_000,
    "max_tuning_rows": 1_000,
    "max_calibration_rows": 3_000,
}
ENGINE_OUTPUTS = ["wear", "heat", "leak"]


def trips(n, seed):
    """Every kind of column. The noise is skewed, has sd 0.3 + 0.3 km, and an RMS of about 1.5."""
    rng = np.random.default_rng(seed)
    km = rng.uniform(0, 7, n)
    zone = rng.integers(40, size=n)
    start = pd.Timestamp("2024-01-01") + pd.to_timedelta(
        rng.uniform(0, 60 * 86_400, n).round(), "s"
    )
    vehicle = rng.choice(["car", "van", "bike"], n)
    rain = rng.random(n) < 0.3
    rush = np.sin(2 * np.pi * (start.hour + start.minute / 60) / 24).to_numpy()
    minutes = 10 + 3 * km + 4 * rush + 3 * np.sin(7.0 * zone) + 5 * (vehicle == "bike") + 2 * rain
    minutes += (0.3 + 0.3 * km) * (rng.gamma(4, 0.5, n) - 2)
    junk = np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n))
    columns = {
        "km": km,
        "zone": [f"z{z}" for z in zone],
        "start": start,
        "vehicle": vehicle,
        "rain": rain,
    }
    return pd.DataFrame(columns | {"junk": junk, "minutes": minutes})


def wave(n, seed, noise=lambda x: 0.1 + 0 * x[:, 0]):
    """x, y, the true mean and the true noise sd."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (n, 3))
    mean = np.sin(2 * x[:, 0]) + 0.5 * x[:, 1]
    sd = noise(x)
    return x, mean + sd * rng.normal(size=n), mean, sd


def matern_field(order, lengthscale, rng):
    """A function of two columns, drawn by random features from a Matérn GP of unit variance."""
    count = 1_000
    frequencies = rng.normal(size=(2, count)) / np.sqrt(
        rng.chisquare(2 * order, count) / (2 * order)
    )
    phases = rng.uniform(0, 2 * np.pi, count)
    amplitudes = rng.normal(size=count) * np.sqrt(2 / count)
    return lambda x: np.cos(x @ frequencies / lengthscale + phases) @ amplitudes


def rules(n, seed):
    """x, y and the true mean, which is made of steps. Two of the six columns are idle."""
    rng = np.random.default_rng(seed)
    x = rng.random((n, 6))
    mean = np.floor(3 * x[:, 0]) + 3 * (x[:, 1:4] > 0.3).all(1)
    return x, mean + 0.1 * rng.normal(size=n), mean


def birds(n, seed):
    """A table with a label, and the true (n, 3) probabilities of its sorted classes."""
    rng = np.random.default_rng(seed)
    wing, beak, junk = rng.uniform(-2, 2, (3, n))
    coast = rng.choice(["east", "west"], n)
    odds = np.exp([3 * np.sin(2 * wing), 2 * beak * (coast == "east"), wing * beak - 2]).T
    truth = odds / odds.sum(1, keepdims=True)
    drawn = (truth.cumsum(1) < rng.random((n, 1))).sum(1)
    columns = {"wing": wing, "beak": beak, "junk": junk, "coast": coast}
    return pd.DataFrame(columns | {"bird": np.array(["auk", "gull", "tern"])[drawn]}), truth


def engines(n, seed):
    """Three outputs on unlike scales, and their true means. Their noise has sd 0.1, 20 and 0.003."""
    rng = np.random.default_rng(seed)
    load, speed, junk = rng.uniform(-2, 2, (3, n))
    wear = np.sin(2 * load) + 0.5 * speed
    truth = np.c_[wear, 100 * (wear + 0.3 * load) + 500, 0.01 * (speed - wear)]
    noisy = truth + rng.normal(size=(n, 3)) * [0.1, 20, 0.003]
    columns = {"load": load, "speed": speed, "junk": junk}
    return pd.DataFrame(columns | dict(zip(ENGINE_OUTPUTS, noisy.T, strict=True))), truth


def reviews(n, seed, size=120):
    """The target follows one direction of an embedding, whose numbers all vary alike. Its noise has sd 0.1."""
    rng = np.random.default_rng(seed)
    text = rng.standard_normal((n, size), np.float32)
    tone = text @ np.random.default_rng(0).normal(size=size) / np.sqrt(size)
    price, junk = rng.normal(size=(2, n))
    stars = 2 * np.abs(tone) + 0.5 * price + 0.1 * rng.normal(size=n)
    return pd.DataFrame({"text": list(text), "price": price, "junk": junk, "stars": stars})


def assays(n, seed):
    """Each row states the variance of its own noise, which no feature predicts. With the true mean."""
    sd = np.exp(np.random.default_rng([1, seed]).normal(-1, 1, n))
    x, y, mean, _ = wave(n, seed, lambda _: sd)
    return pd.DataFrame(x, columns=list("abc")).assign(variance=sd**2, y=y), mean


def claims(n, seed, base=-2.2):
    """With each row's true chance of a claim, and its true mean."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, 2)), columns=["age", "value"])
    chance = expit(base + 0.7 * table.age).to_numpy()
    log_size = 7 + 0.4 * table.value.to_numpy()
    table["cost"] = (rng.random(n) < chance) * rng.lognormal(log_size, 0.8)
    return table, chance, chance * np.exp(log_size + 0.8**2 / 2)


def policies(n, seed, rate=0.3, excess=0.0, power=1.0):
    """Claims over some years, and their true means. Each row's rate also has a gamma factor of variance ``excess``.

    With a power above 1, the target is their cost, which follows Tweedie's law of that power.
    """
    rng = np.random.default_rng(seed)
    age, value = rng.uniform(-2, 2, (2, n))
    area = rng.integers(3, size=n)
    years = rng.uniform(0.2, 2, n)
    risk = np.exp(0.5 * value + 0.4 * np.sin(2 * age) + 0.3 * (area - 1))
    frailty = rng.gamma(1 / excess, excess, n) if excess else 1
    claims = rng.poisson(rate * years * risk ** (2 - power) * frailty)
    mean = rate * years * risk
    if power > 1:
        shape = (2 - power) / (power - 1)
        claims = rng.gamma(claims * shape, 1_000 * risk ** (power - 1) / shape)
        mean *= 1_000
    columns = {"age": age, "value": value, "area": np.array(["town", "city", "port"])[area]}
    return pd.DataFrame(columns | {"years": years, "claims": claims}), mean


def rising_noise(x):
    """Along a column that the mean ignores."""
    return 0.2 * np.exp(0.7 * x[:, 2])


def rmse(a, b):
    return float(np.sqrt(np.mean((np.asarray(a) - np.asarray(b)) ** 2)))


def covered(intervals, y):
    return (intervals[:, 0] <= y) & (y <= intervals[:, 1])


def shops(count, rng, rows=8, step=0):
    """The table and each row's shop. A shop's rows share its size, its age and an effect of sd 1."""
    shop = np.arange(count).repeat(rows)
    size, age = rng.normal(size=(count, 2))[shop].T
    price, noise = rng.normal(size=(2, len(shop)))
    y = size + price + step * (price > 0.3) + rng.normal(size=count)[shop] + 0.2 * noise
    return pd.DataFrame({"size": size, "age": age, "price": price, "y": y}), shop
