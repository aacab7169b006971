"""Measurements with their own error bars: a fit that uses them, and one that does not."""

import numpy as np
import pandas as pd

from scalerfm import RFMGPRegressor


def main():
    rng = np.random.default_rng(0)
    phase = rng.uniform(0, 10, 300)
    error_bar = rng.choice([0.05, 1.0], 300)
    flux = np.sin(phase) + rng.normal(0, error_bar)
    table = pd.DataFrame({"phase": phase, "flux": flux, "variance": error_bar**2})

    for stated in None, "variance":
        model = RFMGPRegressor(features=["phase"], calibration_fraction=0.2, random_state=0)
        model.fit(table, "flux", noise_variance=stated)
        error = np.sqrt(np.mean((model.predict(table) - np.sin(phase)) ** 2))
        print(f"noise_variance={stated}: error {error:.3f}")


if __name__ == "__main__":
    main()
