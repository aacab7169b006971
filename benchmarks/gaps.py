"""The defaults in the gaps between data, and the function's own std beside its true error."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import datasets
import results
from harness import parser_of
from scalerfm import ExtrapolationWarning, RFMGPRegressor

TEST_ROWS = 3_000
SIZES = (1_500, 5_000, 20_000, 100_000)


def matern(order, lengthscale, rng, count=2_000):
    """A function of two columns with unit variance, by random features."""
    spreads = lengthscale * np.sqrt(rng.chisquare(2 * order, count) / (2 * order))
    frequencies = rng.normal(size=(2, count)) / spreads
    phases = rng.uniform(0, 2 * np.pi, count)
    amplitudes = rng.normal(size=count) * np.sqrt(2 / count)

    def values(x):
        blocks = np.array_split(x, len(x) // 2_000 + 1)
        return np.concatenate([np.cos(each @ frequencies + phases) @ amplitudes for each in blocks])

    return values


def friedman(x):
    a, b, c, d, e = x.T[:5]
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def fitted(x, y):
    return RFMGPRegressor(random_state=0, verbose=0).fit(x, y)


def own_and_true(model, x, truth):
    mean, std = model.predict(x, return_std=True, include_noise=False)
    return np.sqrt(np.mean(std**2)), np.sqrt(np.mean((mean - truth) ** 2))


def variances(_):
    """Each cell is the root mean square of the function's std, and that over its true error."""
    rng = np.random.default_rng(0)
    functions = {  # with their columns, and the noise's sd
        "Friedman": (friedman, 10, 1.0),
        "Matérn 3/2": (matern(1.5, 0.1, rng), 2, 0.3),
        "Matérn 1/2": (matern(0.5, 0.2, rng), 2, 0.3),
    }
    with results.table("variances", "Function", *(f"{n:,} rows" for n in SIZES)) as add:
        for name, (function, width, sd) in functions.items():
            cells = []
            for n in SIZES:
                x = rng.random((n + TEST_ROWS, width))
                truth = function(x)
                model = fitted(x[:n], truth[:n] + sd * rng.normal(size=n))
                own, true = own_and_true(model, x[n:], truth[n:])
                cells.append(f"{own:.3f}; {own / true:.2f}")
            add(name, *cells)


def clouded_field(rng):
    """Two scales, and noise of sd 0.1. Another field's peaks are hidden, as by clouds."""
    x = rng.random((40_000, 2))
    y = matern(1.5, 0.3, rng)(x) + 0.5 * matern(1.5, 0.01, rng)(x) + 0.1 * rng.normal(size=len(x))
    hidden = matern(2.5, 0.08, rng)(x) > 0.6
    return x[~hidden], y[~hidden], x[hidden], y[hidden]


def shops(count, rng):
    """Eight rows of each, which share two columns and an effect of sd 1."""
    shop = np.arange(count).repeat(8)
    x = np.c_[rng.normal(size=(count, 2))[shop], rng.normal(size=len(shop))]
    return x, x[:, 0] + x[:, 2] + rng.normal(size=count)[shop] + 0.2 * rng.normal(size=len(x))


def satellite(folder):
    table = pd.read_parquet(folder / "published" / "heaton-satellite.parquet")
    parts = (table[table.split == part] for part in ("train", "test"))
    return [
        each for part in parts for each in (part.drop(columns=["split", "target"]), part.target)
    ]


def gaps(folder):
    rng = np.random.default_rng(0)
    with results.table("gaps", "Test rows", "RMSE", "Interval score", "Coverage") as add:
        for name, (x, y, *test) in {
            "heaton-satellite's clouds": satellite(folder),
            "A generated field's clouds": clouded_field(rng),
            "New shops, without `groups`": (*shops(400, rng), *shops(1_000, rng)),
        }.items():
            report = fitted(x, y).evaluate(*test)
            add(
                name, f"{report.rmse:.3f}", f"{report.interval_score:.2f}", f"{report.coverage:.3f}"
            )


def size(folder):
    train, _ = datasets.load(folder, "houses")
    with tempfile.TemporaryDirectory() as saved:
        fitted(train, "target").save(saved)
        n_bytes = sum(path.stat().st_size for path in Path(saved).rglob("*") if path.is_file())
    print(f"\nThe model of houses, with {len(train):,} rows: {n_bytes / 1e6:.1f} MB")


PARTS = {each.__name__: each for each in (gaps, variances, size)}

if __name__ == "__main__":
    options = parser_of(__doc__, list(PARTS)).parse_args()
    warnings.simplefilter("ignore", ExtrapolationWarning)
    for part in options.only:
        PARTS[part](options.data)
