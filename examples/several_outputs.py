"""Where a thrown ball lands and how high it goes, with intervals that cover both at once."""

import numpy as np
import pandas as pd

from scalerfm import RFMGPRegressor


def throws(n, seed):
    rng = np.random.default_rng(seed)
    speed = rng.uniform(5, 20, n)
    angle = rng.uniform(0.2, 1.3, n)
    reach = (speed * rng.normal(1, 0.03, n)) ** 2 / 9.81
    outputs = {"distance": reach * np.sin(2 * angle), "height": reach * np.sin(angle) ** 2 / 2}
    return pd.DataFrame({"speed": speed, "angle": angle} | outputs)


def main():
    train = throws(3_000, seed=0)
    train.loc[::5, "height"] = np.nan  # such rows still teach the distance
    model = RFMGPRegressor(random_state=0).fit(train, ["distance", "height"])
    print(model.evaluate(throws(2_000, seed=1)))
    print(model.predict_interval({"speed": 12, "angle": 0.8}, joint=True))


if __name__ == "__main__":
    main()
