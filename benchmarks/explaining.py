"""Attributions and slopes against the truth, and the time to predict, serve and explain rows."""

import time
import warnings

import numpy as np
import pandas as pd

import datasets
import results
from harness import parser_of
from scalerfm import ExtrapolationWarning, RFMGPRegressor

NOISE = 0.2
EXPLAINED_ROWS = 200


def additive(n_rows, seed):
    """A table with four idle columns, and the true term of each of the others."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.uniform(-2, 2, (n_rows, 7)), columns=list("abcdefg"))
    level = rng.integers(20, size=n_rows)
    table["level"] = [f"level {each}" for each in level]
    terms = {
        "a": np.sin(2 * table.a),
        "b": table.b**2 / 2,
        "c": table.c / 2,
        "level": np.cos(level),
    }
    table["target"] = sum(terms.values()) + NOISE * rng.normal(size=n_rows)
    return table, pd.DataFrame(terms)


def rms(values):
    return float(np.sqrt(np.mean(np.square(np.asarray(values)))))


def truth():
    """Attributions are in sds of the target, and slopes in the true slopes' root mean square."""
    with results.table(
        "explaining-truth",
        "Training rows",
        "Kernel",
        "Error of the values",
        "Values of idle columns",
        "Error of their sum",
        "Error of the slopes",
    ) as add:
        test, terms = additive(20_000, seed=1)
        terms = (terms - terms.mean())[:EXPLAINED_ROWS]
        sd = test.target.std()
        test = test[:EXPLAINED_ROWS]
        true_slopes = pd.DataFrame({"a": 2 * np.cos(2 * test.a), "b": test.b, "c": 0.5})
        for n_rows in 1_500, 20_000:
            model = RFMGPRegressor(random_state=0).fit(additive(n_rows, seed=0)[0], "target")
            explanation = model.explain(test)
            values = pd.DataFrame(explanation.values, columns=explanation.feature_names)
            sums = values.sum(axis=1) + explanation.base_values
            slopes = model.predict_gradient(test).to_pandas()[list(true_slopes)]
            add(
                f"{n_rows:,}",
                model.kernel_,
                f"{rms(values[list(terms)] - terms) / sd:.3f}",
                f"{rms(values.drop(columns=list(terms))) / sd:.4f}",
                f"{np.abs(sums - model.predict(test)).max() / sd:.0e}",
                f"{rms(slopes - true_slopes) / rms(true_slopes):.2f}",
            )


def taxi(folder):
    train, test = datasets.load(folder, datasets.TAXI, most_test_rows=None)
    codes = datasets.CODES[datasets.TAXI]
    model = RFMGPRegressor(categorical_features=codes, random_state=0).fit(train, "target")

    with results.table("serving", "With the taxi model", "") as add:
        for threads in 1, 2:
            model.set_params(n_jobs=threads)
            seconds = min(seconds_of(model.predict_table, test) for _ in range(2))
            add(
                f"`predict_table`, rows a second with `n_jobs={threads}`",
                f"{len(test) / seconds:,.0f}",
            )
        model.set_params(n_jobs=None)
        records = test[:500].to_pylist()
        for method in model.predict, model.predict_interval:
            seconds = [seconds_of(method, record) for record in records]
            add(f"`{method.__name__}` of one dict, median ms", f"{1e3 * np.median(seconds):.1f}")
        for method in model.explain, model.neighbours, model.predict_gradient:
            method(test[:2])
            add(f"`{method.__name__}` of 1,000 rows, s", f"{seconds_of(method, test[:1_000]):.2f}")


def seconds_of(method, data):
    start = time.perf_counter()
    method(data)
    return time.perf_counter() - start


def main():
    options = parser_of(__doc__, ["truth", "taxi"]).parse_args()
    warnings.simplefilter("ignore", ExtrapolationWarning)
    if "truth" in options.only:
        truth()
    if "taxi" in options.only:
        taxi(options.data)


if __name__ == "__main__":
    main()
