"""A column of 384 numbers a row, such as a text's embedding, beside an ordinary one."""

import numpy as np
import pandas as pd

from scalerfm import RFMGPRegressor


def listings(n, seed):
    rng = np.random.default_rng(seed)
    description = rng.normal(size=(n, 384))
    charm = description.mean(1) * np.sqrt(384)
    rooms = rng.integers(1, 6, n)
    rent = 300 * rooms + 200 * charm + rng.normal(0, 30, n)
    return pd.DataFrame({"description": list(description), "rooms": rooms, "rent": rent})


def main():
    model = RFMGPRegressor(random_state=0).fit(listings(3_000, seed=0), "rent")
    print(model.evaluate(listings(1_000, seed=1)))
    for name, share in zip(model.feature_names_in_, model.feature_importances_, strict=True):
        print(f"importance of {name}: {share:.2f}")


if __name__ == "__main__":
    main()
