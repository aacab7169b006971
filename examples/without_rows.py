"""A model that can be handed over: its size and its score beside the default's, and a search for a rare label."""

import pickle

import numpy as np
import pandas as pd

from scalerfm import RFMGPRegressor


def salaries(n, seed):
    rng = np.random.default_rng(seed)
    years = rng.uniform(0, 40, n)
    role = rng.choice(["clerk", "engineer", "manager"], n)
    usual = 30 + 12 * np.sqrt(years) * (1 + (role == "engineer") + 1.5 * (role == "manager"))
    return pd.DataFrame({"years": years, "role": role, "pay": usual * rng.lognormal(0, 0.1, n)})


def main():
    train, test = salaries(4_000, seed=0), salaries(2_000, seed=1)
    train.loc[:2, "role"] = "director"

    for keep_rows in True, False:
        model = RFMGPRegressor(keep_rows=keep_rows, random_state=0).fit(train, "pay")
        report = model.evaluate(test)
        stored = pickle.dumps(model)
        print(
            f"keep_rows={keep_rows}: {len(stored) / 1e6:.2f} MB, coverage {report.coverage:.3f}, "
            f"interval score {report.interval_score:.1f}, names the directors: {b'director' in stored}"
        )


if __name__ == "__main__":
    main()
