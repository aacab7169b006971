"""Counts and costs beside LightGBM with the same objective, on one thread. Times are of the CPU."""

import time
import warnings

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import mean_tweedie_deviance

import results
from harness import parser_of
from scalerfm import RFMGPRegressor

# Events a row, the variance of each row's own gamma factor, and Tweedie's power.
LAWS = {
    "Rare counts": (0.1, 0.0, 1.0),
    "Overdispersed counts": (1.0, 0.5, 1.0),
    "Large counts": (30.0, 0.0, 1.0),
    "Tweedie costs": (0.2, 0.0, 1.6),
}


def timed(work):
    start = time.process_time()
    return work(), time.process_time() - start


def deviance(table, mean, power):
    rates = table.target / table.exposure, mean / table.exposure
    return (
        mean_tweedie_deviance(*rates, sample_weight=table.exposure, power=power)
        * table.exposure.mean()
    )


def ours(train, power):
    likelihood = "poisson" if power == 1 else "tweedie"
    model = RFMGPRegressor(likelihood=likelihood, n_jobs=1, device="cpu", random_state=0)
    return model.fit(train, "target", exposure="exposure")


def features(table):
    return table.drop(columns=["target", "exposure"])


def dataset(table):
    return lightgbm.Dataset(features(table), table.target / table.exposure, weight=table.exposure)


def settings(power):
    objective = (
        {"objective": "tweedie", "tweedie_variance_power": power}
        if power > 1
        else {"objective": "poisson"}
    )
    return objective | {"learning_rate": 0.05, "num_threads": 1, "verbose": -1}


def tuned_lightgbm(train, power):
    """It is told the true power. Its leaves and rounds are chosen on a fifth of the rows, and it is then refitted."""
    cut = len(train) * 4 // 5

    def trial(leaves):
        own = settings(power) | {"num_leaves": leaves, "learning_rate": 0.1}
        stop = lightgbm.early_stopping(50, verbose=False)
        booster = lightgbm.train(
            own, dataset(train[:cut]), 2_000, [dataset(train[cut:])], callbacks=[stop]
        )
        return min(booster.best_score["valid_0"].values()), booster.best_iteration, own

    _, rounds, best = min(map(trial, (4, 12, 31)), key=lambda each: each[0])
    return lightgbm.train(best, dataset(train), rounds)


def generated_table(n, law, is_smooth, seed):
    """With the true means. Two of its six numeric columns are noise."""
    events, excess, power = LAWS[law]
    rng = np.random.default_rng(seed)
    a, b, c, d, *_ = x = rng.normal(size=(6, n))
    level = rng.integers(6, size=n)
    if is_smooth:
        log_rate = 0.5 * a + 0.4 * np.sin(2 * b) + 0.25 * c * np.tanh(d) + 0.4 * np.sin(2 * level)
    else:
        log_rate = 0.8 * (a > 0.5) - 0.7 * ((b > 0) & (c < 0.3)) + 0.6 * ((level == 2) & (d > -0.5))
    exposure = rng.uniform(0.1, 1.5, n)
    frailty = rng.gamma(1 / excess, excess, n) if excess else 1
    target = rng.poisson(events * exposure * frailty * np.exp((2 - power) * log_rate))
    if power > 1:
        shape = (2 - power) / (power - 1)
        target = rng.gamma(shape * target, np.exp((power - 1) * log_rate) / shape)
    table = pd.DataFrame(x.T, columns=list("abcdef"))
    table["level"] = pd.Categorical.from_codes(level, list("uvwxyz"))
    return table.assign(exposure=exposure, target=target), events * exposure * np.exp(log_rate)


def generated(_):
    with results.table(
        "counts-generated",
        "Law",
        "Rate",
        "Deviance over the truth's, ×100",
        "LightGBM's",
        "90% coverage",
        "Power",
    ) as add:
        for law, (*_, power) in LAWS.items():
            for is_smooth in True, False:
                train, _ = generated_table(20_000, law, is_smooth, seed=10)
                test, truth = generated_table(20_000, law, is_smooth, seed=11)
                model = ours(train, power)
                predicted = model.predict_table(test, 0.9).to_pandas()
                peer = tuned_lightgbm(train, power).predict(features(test)) * test.exposure
                least = deviance(test, truth, power)
                add(
                    law,
                    "smooth" if is_smooth else "steps",
                    *(
                        f"{100 * (deviance(test, each, power) - least):.2f}"
                        for each in (predicted["mean"], peer)
                    ),
                    f"{test.target.between(predicted.lower, predicted.upper).mean():.3f}",
                    f"{model.report_.power:.2f}",
                )


def motor(folder):
    table = pd.read_parquet(folder / "published/fremtpl2.parquet").rename(
        columns={"Exposure": "exposure"}
    )
    table = table.astype(dict.fromkeys(["Area", "VehBrand", "VehGas", "Region"], "category"))
    train, test = (table[table.split == part].drop(columns="split") for part in ("train", "test"))
    booster, peer_seconds = timed(lambda: lightgbm.train(settings(1), dataset(train), 300))
    model, seconds = timed(lambda: ours(train, 1))
    peer = booster.predict(features(test)) * test.exposure
    (total,) = model.predict_total(test).to_pylist()

    with results.table(
        "counts-motor",
        "",
        "Deviance, ×100",
        "Seconds",
        f"Total, where the truth is {test.target.sum():,}",
    ) as add:
        interval = f"{total['total']:,.0f}, from {total['lower']:,.0f} to {total['upper']:,.0f}"
        add(
            "scalerfm",
            f"{100 * deviance(test, model.predict(test), 1):.3f}",
            f"{seconds:.1f}",
            interval,
        )
        add(
            "LightGBM",
            f"{100 * deviance(test, peer, 1):.3f}",
            f"{peer_seconds:.1f}",
            f"{peer.sum():,.0f}",
        )


def main():
    parts = {"motor": motor, "generated": generated}
    arguments = parser_of(__doc__, list(parts)).parse_args()
    warnings.simplefilter("ignore")
    ours(
        generated_table(3_000, "Rare counts", True, seed=0)[0], 1
    )  # so that no time includes compiling
    for name in arguments.only:
        parts[name](arguments.data)


if __name__ == "__main__":
    main()
