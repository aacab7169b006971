"""Generated tables whose truth is made of rules, or has a trend in time. RMSE over LightGBM's.

Each has normal noise of 0.1, and columns that do not matter.
"""

import argparse
import warnings

import numpy as np
import pyarrow as pa

import results
import rivals
from harness import if_unchanged
from scalerfm import ExtrapolationWarning, RFMGPRegressor

NOISE = 0.1
TEST_ROWS = 5_000


def steps(x, rng):
    y = np.floor(4 * x[:, 0]) + 2 * (x[:, 1] > 0.3) - 1.5 * (x[:, 2] > 0.7) * (x[:, 3] < 0.5)
    return {}, y


def tariffs(x, rng):
    """A price by zone and band of weight, with a surcharge and a discount."""
    zone = rng.integers(6, size=len(x))
    band = np.digitize(30 * x[:, 0], [1, 2, 5, 10, 20])
    price = np.random.default_rng(0).uniform(0, 1, (6, 6)).cumsum(1)[zone, band]
    y = (price + 1.5 * (x[:, 1] > 0.8)) * np.where(x[:, 2] > 0.6, 0.7, 1)
    return {"zone": np.array(list("ABCDEF"))[zone]}, y


def five_conditions(x, rng):
    return {}, 3.0 * (x[:, :5] > 0.25).all(1)


def growth(x, rng):
    """Tested on the tenth of the time that follows the training rows."""
    day = np.sort(rng.uniform(0, 1_000, len(x)))
    return {"day": day}, np.sin(6 * x[:, 0]) + x[:, 1] + day / 200


TRUTHS = steps, tariffs, five_conditions, growth


def tables(truth, n_rows, seed):
    rng = np.random.default_rng(seed)
    n_test = n_rows // 9 if truth is growth else TEST_ROWS
    x = rng.random((n_rows + n_test, 10))
    columns, y = truth(x, rng)
    columns |= {f"x{j}": column for j, column in enumerate(x.T)}
    table = pa.table(columns | {"target": y + NOISE * rng.normal(size=len(y))})
    return table[:n_rows], table[n_rows:]


def errors(truth, n_rows, seed):
    """Of the default, of the pure GP-RFM, and of LightGBM."""
    train, test = tables(truth, n_rows, seed)
    shared = {"random_state": seed, "order_by": "day" if truth is growth else None}
    models = RFMGPRegressor(**shared), RFMGPRegressor(**shared, trees=False)
    ours = [model.fit(train, "target").evaluate(test).rmse for model in models]
    return [*ours, rivals.run("LightGBM", RFMGPRegressor(**shared), train, test, [])["rmse"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_500, 20_000])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ExtrapolationWarning)  # growth means to
    with results.table(
        if_unchanged("rules", parser, options),
        "",
        "rows",
        "scalerfm",
        "`trees=False`",
        "LightGBM",
        "ratio",
    ) as add:
        for truth in TRUTHS:
            for n_rows in options.rows:
                by_seed = [errors(truth, n_rows, seed) for seed in range(options.seeds)]
                means = np.exp(np.log(by_seed).mean(0))
                cells = (f"{each:.3f}" for each in means)
                add(
                    truth.__name__.replace("_", " "),
                    f"{n_rows:,}",
                    *cells,
                    f"{means[0] / means[2]:.2f}",
                )


if __name__ == "__main__":
    main()
