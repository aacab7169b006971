"""scalerfm and its rivals on every table, with one set of defaults. Prints a summary in Markdown.

Each finished run is appended to the results file, and is skipped when the command is run again.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import re
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import datasets
import rivals
import scalerfm
import summary
from scalerfm import ExtrapolationWarning, RFMGPRegressor
from summary import ABLATION_TABLES, COVERAGES, EFFORTS, HARD_PEERS, PAPER_TABLES, SHARP_TABLES

# As docs/method.md describes it.
PAPER_RECIPE = {
    "kernel": "laplace",
    "posterior": "exact",
    "refine": False,
    "noise": "constant",
    "calibration": None,
    "solver": "direct",
    "tame_outliers": False,
    "select_round": False,
    "centre_gradients": True,
    "lengthscale": 1.0,
    "ridge": 0.05,
    "metric_ridge": 1e-3,
}
PLAIN = {"kernel": "laplace", "trees": False, "noise": "constant", "refine": False}
ABLATIONS = [
    ("trees", False),
    ("kernel", "laplace"),
    ("feature_matrix", "identity"),
    ("feature_matrix", "diagonal"),
    ("posterior", "exact"),
    ("posterior", "nystrom"),
    ("refine", False),
    ("noise", "constant"),
    ("calibration", "sharp-gp"),
    ("calibration", "scaled"),
    ("calibration", "residual"),
    ("calibration", None),
]
SMALL_ROWS = 2_000  # up to which NGBoost and GPyTorch run too: arbitrary
HARD_PEERS_ROWS = 25_000  # beyond which they take hours on two cores
SCORES = ("rmse", "nll", "crps", "coverage", "width", "interval_score")


def runs(folder):
    """Every (table, split, seed, method), with scalerfm's parameters for it."""
    for table, rows in datasets.sizes(folder).items():
        for split, seed, method, parameters in runs_on(table, rows):
            yield (table, split, seed, method), parameters


def runs_on(table, rows):
    methods = ["scalerfm", "CatBoost", "LightGBM"]
    if rows <= SMALL_ROWS:
        methods += ["NGBoost", "GPyTorch"]
    for seed in range(1 if rows > datasets.LARGE_ROWS else 3):
        for method in [*methods, "Linear"]:
            yield "random", seed, method, {}
        for effort in EFFORTS:
            yield "random", seed, effort, {"effort": effort}
    if SMALL_ROWS < rows <= HARD_PEERS_ROWS:  # below that, each would be tuned for six folds
        for seed, method in itertools.product(range(3), HARD_PEERS):
            yield "random", seed, method, {}
    if table in PAPER_TABLES:
        # With the paper's own 20 seeds where a test set is a mere hundred rows.
        for seed in range(20 if rows <= SMALL_ROWS else 3):
            yield "random", seed, "paper recipe", PAPER_RECIPE
    if table in SHARP_TABLES:
        for calibration in "scaled", "sharp-gp":
            parameters = PLAIN | {"calibration": calibration}
            for seed in range(3):
                yield "random", seed, f"plain {calibration}", parameters
    if table in ABLATION_TABLES:
        for name, value in ABLATIONS:
            yield "random", 0, f"{name}={value}", {name: value}
    if table in datasets.TIME:
        for method in methods:
            yield "forward", 0, method, {"order_by": datasets.TIME[table]}
        yield "forward", 0, "no order_by", {}
        yield "forward", 0, "no order_by, nystrom", {"posterior": "nystrom"}


def ours(estimator, train, test):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.parquet"
        pq.write_table(train, path)
        model = estimator.fit(path, "target")
    # The peers are scored on every test row, so `evaluate` must not leave out placeholders.
    report = model.set_params(tame_outliers=False).evaluate(test)
    y = test["target"].to_numpy()
    tails = [(1 + sign * coverage) / 2 for coverage in COVERAGES for sign in (-1, 1)]
    bounds = model.predict_quantiles(test, tails)
    inside = (bounds[:, 0::2] <= y[:, None]) & (y[:, None] <= bounds[:, 1::2])
    scores = {name: report[name] for name in SCORES}
    scores["coverages"] = inside.mean(0).tolist()
    scores["calibration_rows"] = model.n_calibration_rows_
    return scores


def label(key):
    return "/".join(map(str, key))


def measure(folder, run):
    warnings.simplefilter("ignore", ExtrapolationWarning)  # the forward splits mean to
    key, parameters = run
    table, split, seed, method = key
    train, test = datasets.load(folder, table, split, seed)
    codes = datasets.CODES.get(table, [])
    estimator = RFMGPRegressor(
        categorical_features=codes,
        random_state=seed,
        verbose=0,
        **parameters,
    )
    start = time.perf_counter()
    if method in rivals.RIVALS:
        scores = rivals.run(method, estimator, train, test, codes)
    else:
        scores = ours(estimator, train, test)
    y = train["target"].to_numpy()
    facts = {"rows": len(train), "test_rows": len(test), "tied": len(np.unique(y)) < len(y) / 2}
    facts["seconds"] = time.perf_counter() - start
    return dict(zip(summary.KEY, key, strict=True)) | scores | facts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of tables, with paper.csv")
    parser.add_argument(
        "--results", type=Path, default=Path(f"results/tables-{scalerfm.__version__}.jsonl")
    )
    parser.add_argument("--only", default="", help="a regex over 'table/split/seed/method'")
    parser.add_argument("--workers", type=int, default=1, help="runs at a time, sharing the cores")
    options = parser.parse_args()

    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    results = [json.loads(line) for line in options.results.read_text().splitlines()]
    done = {tuple(result[name] for name in summary.KEY) for result in results}
    wanted = [
        (key, parameters)
        for key, parameters in runs(options.data)
        if key not in done and re.search(options.only, label(key))
    ]
    os.environ["OMP_NUM_THREADS"] = str(max(1, os.cpu_count() // options.workers))
    with multiprocessing.get_context("spawn").Pool(options.workers) as pool:
        for result in pool.imap_unordered(functools.partial(measure, options.data), wanted):
            results.append(result)
            with options.results.open("a") as file:
                print(json.dumps(result), file=file)
            name = label(result[part] for part in summary.KEY)
            outcome = f"interval score {result['interval_score']:.4g}, {result['seconds']:.0f} s"
            print(f"{name}: {outcome}", flush=True)
        # Leaving the block kills the workers. GPyTorch imports KeOps, which writes its cache at exit.
        pool.close()
        pool.join()
    done = {tuple(result[name] for name in summary.KEY) for result in results}
    summary.show(results, options.data, keep=all(key in done for key, _ in runs(options.data)))


if __name__ == "__main__":
    main()
