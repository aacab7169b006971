"""Label and covariate shift on a table of house prices, after the GP-RFM paper.

Each model learns from rows on one side of a threshold, and is tested on both sides. Coverage is
guaranteed only on the side that it knows. Calibrating on some shifted rows restores it on the
other.
"""

import argparse

import numpy as np
import pandas as pd

from scalerfm import RFMGPRegressor


def experiment(name, houses, shifted, target):
    rng = np.random.default_rng(0)
    held = rng.random(len(houses)) < 0.2
    spare = rng.random(len(houses)) < 0.5
    model = RFMGPRegressor(random_state=0).fit(houses[~shifted & ~held], target)
    show(f"{name}: familiar rows", model.evaluate(houses[~shifted & held]))
    show(f"{name}: shifted rows", model.evaluate(houses[shifted & ~spare]))
    model.calibrate(houses[shifted & spare])
    show(f"{name}: shifted, recalibrated", model.evaluate(houses[shifted & ~spare]))


def show(name, report):
    scores = report.rmse, report.nll, report.coverage, report.width, report.extrapolating
    print(f"{name:<40}", *(f"{score:>13.3f}" for score in scores))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="a Parquet file")
    parser.add_argument("--covariate", required=True, help="a column to shift along, like latitude")
    parser.add_argument("--target", default="target")
    options = parser.parse_args()

    houses = pd.read_parquet(options.table)
    headings = "RMSE", "NLL", "coverage", "width", "extrapolating"
    print(" " * 40, *(f"{heading:>13}" for heading in headings))
    for name, column in ("label shift", options.target), ("covariate shift", options.covariate):
        shifted = houses[column] > houses[column].quantile(0.8)
        experiment(name, houses, shifted.to_numpy(), options.target)


if __name__ == "__main__":
    main()
