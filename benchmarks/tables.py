"""scalerfm and other packages on every table, with one set of defaults and one thread each.

Each finished run is added to a log, and is skipped when the command is run again.
"""

import functools
import json
import multiprocessing
import os
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import datasets
import rivals
import scalerfm
import summary
from harness import parser_of
from scalerfm import ExtrapolationWarning, RFMGPRegressor
from summary import BOOSTERS, COVERAGES, TUNED_PEERS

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
CHANGES = [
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
ABLATIONS = {f"`{name}={value!r}`".replace("'", '"'): {name: value} for name, value in CHANGES}
VARIANTS = ABLATIONS | {
    "fast": {"effort": "fast"},
    "best": {"effort": "best"},
    "paper recipe": PAPER_RECIPE,
    "scaled": PLAIN | {"calibration": "scaled"},
    "sharp-gp": PLAIN | {"calibration": "sharp-gp"},
}

PAPER_TABLES = ("concrete", "energy", "kin8nm", "power", "wine-red", "cpu-act")
SHARP_TABLES = ("yacht", "auto-mpg", "wine-red", "concrete", "kin8nm")
ABLATION_TABLES = ("wine-quality", "cpu-act", "kin8nm", "power", "brazilian-houses")
# The smallest that are not cross-fitted, since the tuned peers take minutes on each.
TUNED_TABLES = (*ABLATION_TABLES, "net-assets", "lending-club", "deliveries")
N_SPLITS = 3
SMALL_ROWS = 2_000  # up to which NGBoost and GPyTorch run too: arbitrary
SCORES = ("rmse", "nll", "crps", "coverage", "width", "interval_score")


class Run(NamedTuple):
    table: str
    split: str
    seed: int
    method: str

    def __str__(self):
        return "/".join(map(str, self))

    @property
    def parameters(self):
        """For scalerfm's estimator, from which a peer takes its internal splits."""
        order = {"order_by": datasets.TIME[self.table]} if self.split == "forward" else {}
        return VARIANTS.get(self.method, {}) | order


def on_splits(table, methods, n_splits=N_SPLITS):
    return [Run(table, "random", seed, method) for seed in range(n_splits) for method in methods]


def boosters(sizes):
    for table, rows in sizes.items():
        methods = ["scalerfm", "fast", *BOOSTERS, "Linear"]
        if rows <= SMALL_ROWS:
            methods += ["NGBoost", "GPyTorch"]
        yield from on_splits(table, methods, 1 if rows > datasets.LARGE_ROWS else N_SPLITS)
    for table in PAPER_TABLES:
        # With the paper's own 20 seeds where a test set is a mere hundred rows.
        yield from on_splits(
            table, ["paper recipe"], 20 if sizes[table] <= SMALL_ROWS else N_SPLITS
        )


def tuned(_):
    for table in TUNED_TABLES:
        yield from on_splits(table, [*TUNED_PEERS, "best", "scalerfm", "fast"])


def future(_):
    for table in datasets.TIME:
        yield from (Run(table, "forward", 0, method) for method in ["scalerfm", *BOOSTERS])


def ablation(_):
    for table in ABLATION_TABLES:
        yield from on_splits(table, ["scalerfm", *ABLATIONS], n_splits=1)


def sharp(_):
    for table in SHARP_TABLES:
        yield from on_splits(table, ["scaled", "sharp-gp"])


# Each part's runs, and what publishes their results.
PARTS = {
    "boosters": (boosters, summary.against_boosters),
    "ablation": (ablation, summary.ablation),
    "sharp": (sharp, summary.sharpness),
    "future": (future, summary.future),
    "tuned": (tuned, summary.against_tuned_peers),
}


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


def measure(folder, run):
    warnings.simplefilter("ignore", ExtrapolationWarning)  # the forward splits mean to
    train, test = datasets.load(folder, run.table, run.split, run.seed)
    codes = datasets.CODES.get(run.table, [])
    estimator = RFMGPRegressor(
        categorical_features=codes, random_state=run.seed, verbose=0, n_jobs=1, **run.parameters
    )
    start = time.perf_counter()
    if run.method in rivals.RIVALS:
        scores = rivals.run(run.method, estimator, train, test, codes)
    else:
        scores = ours(estimator, train, test)
    y = train["target"].to_numpy()
    facts = {"rows": len(train), "test_rows": len(test), "tied": len(np.unique(y)) < len(y) / 2}
    facts["seconds"] = time.perf_counter() - start
    return run._asdict() | scores | facts


def run_of(result):
    return Run(*(result[name] for name in Run._fields))


def results_of(runs, folder, log, pool):
    """Those in the log are read, and the others are measured and added to it."""
    finished = {run_of(result): result for result in map(json.loads, log.read_text().splitlines())}
    left = [run for run in runs if run not in finished]
    for result in pool.imap_unordered(functools.partial(measure, folder), left):
        finished[run := run_of(result)] = result
        with log.open("a") as file:
            print(json.dumps(result), file=file)
        outcome = f"interval score {result['interval_score']:.4g}, {result['seconds']:.0f} s"
        print(f"{run}: {outcome}", flush=True)
    return pd.DataFrame([finished[run] for run in runs]).sort_values("rows", kind="stable")


def main():
    parser = parser_of(__doc__, PARTS)
    parser.add_argument("--log", type=Path, default=f"results/tables-{scalerfm.__version__}.jsonl")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="runs at a time")
    options = parser.parse_args()
    options.log.parent.mkdir(parents=True, exist_ok=True)
    options.log.touch()

    os.environ["OMP_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(options.workers) as pool:
        for name in options.only:
            runs_on, publish = PARTS[name]
            runs = list(runs_on(datasets.sizes(options.data)))
            publish(results_of(runs, options.data, options.log, pool), options.data)
        # Leaving the block kills the workers. GPyTorch imports KeOps, which writes its cache at exit.
        pool.close()
        pool.join()


if __name__ == "__main__":
    main()
