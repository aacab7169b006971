"""The width of a cross-fitted model's 95% intervals, over that after `calibrate` on 2,000 fresh rows."""

import argparse
import copy
import warnings

import numpy as np
import pandas as pd

import results
from harness import if_unchanged
from scalerfm import RFMGPRegressor

FRESH_ROWS = 2_000
TEST_ROWS = 2_000


def wide(n, rng):
    """Prices with heavy-tailed noise. Its 30 columns encode to 70 coordinates, and most say little."""
    quality = rng.normal(size=(n, 1))
    table = pd.DataFrame(0.6 * quality + 0.8 * rng.normal(size=(n, 20))).add_prefix("measure ")
    grades = np.digitize(0.5 * quality + rng.normal(size=(n, 10)), [-2, -1, 1, 2])
    table = table.join(pd.DataFrame(np.array(list("abcde"))[grades]).add_prefix("grade "))
    signal = 0.1 * (table.iloc[:, :3].sum(axis=1) + quality[:, 0])
    return table.assign(target=200 * np.exp(signal + 0.08 * rng.standard_t(5, size=n)))


def narrow(n, rng):
    """Friedman's function of five columns, with noise that grows along one."""
    x = rng.random((n, 5))
    mean = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + x[:, 3:] @ [10, 5]
    target = mean + (0.3 + x[:, 3]) * rng.normal(size=n)
    return pd.DataFrame(x).add_prefix("x").assign(target=target)


def ratio_and_coverage(make, n, seed):
    table = make(n + FRESH_ROWS + TEST_ROWS, np.random.default_rng(seed))
    model = RFMGPRegressor(random_state=seed).fit(table[:n], "target")
    recalibrated = copy.copy(model).calibrate(table[n:-TEST_ROWS])
    own, needed = (each.evaluate(table[-TEST_ROWS:]) for each in (model, recalibrated))
    return own.width / needed.width, own.coverage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    seeds = range(options.seeds)
    warnings.simplefilter("ignore")
    with results.table(
        if_unchanged("short-tables", parser, options),
        "",
        "rows",
        "seeds within 25%",
        "ratio of widths",
        "coverage",
    ) as add:
        for make in wide, narrow:
            for n in 400, 1_000:
                ratios, coverages = np.array(
                    [ratio_and_coverage(make, n, seed) for seed in seeds]
                ).T
                add(
                    make.__name__,
                    f"{n:,}",
                    f"{(np.abs(ratios - 1) <= 0.25).sum()} of {len(seeds)}",
                    f"{ratios.min():.2f} to {ratios.max():.2f}",
                    f"{coverages.min():.3f} to {coverages.max():.3f}",
                )


if __name__ == "__main__":
    main()
