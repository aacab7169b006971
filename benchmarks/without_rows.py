"""`keep_rows=False` against the default, on the tables of 5,000 rows or more that are not mostly noise."""

import argparse
import tempfile
import time
import warnings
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of tables")
    parser.add_argument("--only", nargs="+", metavar="TABLE")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sizes = datasets.sizes(options.data)
    names = [name for name, rows in sizes.items() if rows >= 5_000 and name not in datasets.NOISY]
    warnings.simplefilter("ignore")
    warm_up()

    with results.table(
        None if options.only else "without-rows",
        "Table",
        "Rows",
        "Interval score",
        "RMSE",
        "Fit time",
        "Coverage",
        "MB",
        "The default's MB",
    ) as add:
        ratios = []
        for name in options.only or reversed(names):
            train, test = datasets.load(options.data, name, "random", options.seed)
            shared = {
                "categorical_features": datasets.CODES.get(name, []),
                "random_state": options.seed,
            }
            default, default_size, default_seconds = measured(train, test, **shared)
            small, size, seconds = measured(train, test, **shared, keep_rows=False)
            scores = small.interval_score / default.interval_score
            ratios.append([scores, small.rmse / default.rmse, seconds / default_seconds])
            cells = f"{small.coverage:.3f}", f"{size:.1f}", f"{default_size:.1f}"
            add(name, f"{len(train):,}", *(f"{each:.2f}" for each in ratios[-1]), *cells)
        add("Median", "", *(f"{each:.3f}" for each in np.median(ratios, 0)), "", "", "")


if __name__ == "__main__":
    main()
