"""Insurance claims: how many each policy will have, and what they will cost."""

import argparse

import numpy as np
import pandas as pd

from scalerfm import RFMGPRegressor


def policies(n, seed):
    rng = np.random.default_rng(seed)
    age = rng.integers(18, 85, n)
    power = rng.lognormal(4.3, 0.3, n)
    region = rng.choice(["city", "coast", "country"], n)
    years = rng.uniform(0.1, 1, n)
    rate = (
        0.15 * (1 + 2 * np.exp((18 - age) / 6)) * (power / 75) * np.where(region == "city", 1.5, 1)
    )
    claims = rng.poisson(rate * years)
    cost = rng.gamma(0.7 * claims, 2_000 * (power / 75))
    columns = {"age": age, "power": power, "region": region, "years": years}
    return pd.DataFrame(columns | {"claims": claims, "cost": cost})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    n = parser.parse_args().rows
    past, book = policies(n, seed=0), policies(n // 2, seed=1)

    for target, likelihood in ("claims", "poisson"), ("cost", "tweedie"):
        model = RFMGPRegressor(
            likelihood=likelihood, features=["age", "power", "region"], random_state=0
        )
        model.fit(past, target, exposure="years")
        print(f"\n{target}\n{model.evaluate(book)}\n")

        totals = model.predict_total(book, by="region").to_pandas().set_index("region")
        print(totals.assign(observed=book.groupby("region")[target].sum()).round())
        print(
            "For a year of the first three policies:", model.predict(book[:3], exposure=1).round(3)
        )


if __name__ == "__main__":
    main()
