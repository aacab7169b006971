"""`keep_rows=False` against the default, on the tables of 5,000 rows or more that are not mostly noise."""

import argparse
import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import datasets
import results
from harness import warm_up
from scalerfm import RFMGPRegressor


def measured(train, test, **options):
    """The report, the saved megabytes, and the fit's CPU seconds."""
    start = time.process_time()
    model = RFMGPRegressor(**options).fit(train, "target")
    seconds = time.process_time() - start
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return model.set_params(tame_outliers=False).evaluate(test), size / 1e6, seconds


def compared(data, seed, name):
    """The ratios of the interval score, the RMSE and the time, and then the table's other cells."""
    warnings.simplefilter("ignore")
    train, test = datasets.load(data, name, "random", seed)
    shared = {
        "categorical_features": datasets.CODES.get(name, []),
        "random_state": seed,
        "n_jobs": 1,
    }
    default, default_size, default_seconds = measured(train, test, **shared)
    small, size, seconds = measured(train, test, **shared, keep_rows=False)
    scores = small.interval_score / default.interval_score
    ratios = scores, small.rmse / default.rmse, seconds / default_seconds
    return ratios, (f"{small.coverage:.3f}", f"{size:.1f}", f"{default_size:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of tables")
    parser.add_argument("--only", nargs="+", metavar="TABLE")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sizes = datasets.sizes(options.data)
    names = [name for name, rows in sizes.items() if rows >= 5_000 and name not in datasets.NOISY]
    names = options.only or names
    warm_up()

    columns = "Interval score", "RMSE", "Fit time", "Coverage", "MB", "The default's MB"
    with (
        results.table(None if options.only else "without-rows", "Table", *columns) as add,
        ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool,
    ):
        runs = list(pool.map(partial(compared, options.data, options.seed), names))
        for name, (ratios, cells) in zip(names, runs, strict=True):
            add(name, *(f"{each:.2f}" for each in ratios), *cells)
        medians = np.median([ratios for ratios, _ in runs], 0)
        add("Median", *(f"{each:.3f}" for each in medians), "", "", "")


if __name__ == "__main__":
    main()
