"""What a second thread gains for the taxi fit and its predictions, and what sixteen would.

A stage's serial share s follows from Amdahl's law, t₂ = t₁ (s + (1 - s) / 2). So it counts whatever
stops the second thread from helping, such as a shared cache, and not only code that runs alone.
"""

import argparse
import tempfile
import timeit
from collections import Counter
from functools import partial
from pathlib import Path

import datasets
import results
import speed
from harness import if_unchanged, stage_times, warm_up
from scalerfm import RFMGPRegressor

PROJECTED_CORES = 16  # arbitrary
# With two threads the trees train during the other stages, so only the sum of these can be compared.
OVERLAPPING = (
    "Refining",
    "Fitting the likelihood",
    "Fitting the centres",
    "Indexing",
    "Tuning",
    "Boosting",
)


def measure(folder, threads):
    """The seconds of each stage of the fit, and those of predicting."""
    model = RFMGPRegressor(
        categorical_features=speed.CODES,
        device="cpu",
        n_jobs=threads,
        random_state=0,
        verbose=0,
    )
    with stage_times() as seconds:
        model.fit(folder / "train", "target")
    out = folder / "out.parquet"
    predict = partial(model.predict_parquet, folder / "test", out, overwrite=True)
    by_stage = Counter()
    for stage, own in seconds.items():
        by_stage["From refining to boosting" if stage in OVERLAPPING else stage] += own
    return by_stage, timeit.timeit(predict, number=1)


def projected(one, two):
    """The serial share and the seconds on many cores, from the seconds on one and on two."""
    serial = min(max(2 * two / one - 1, 0), 1)
    return serial, one * (serial + (1 - serial) / PROJECTED_CORES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of tables")
    parser.add_argument(
        "--tries",
        type=int,
        default=1,
        help="of each number of threads, in turn. The quickest counts",
    )
    options = parser.parse_args()
    warm_up()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        speed.write(options.data, folder, datasets.TAXI)
        tries = [[measure(folder, threads) for threads in (1, 2)] for _ in range(options.tries)]
    by_threads = list(zip(*tries, strict=True))
    one, two = (min((fit for fit, _ in runs), key=Counter.total) for runs in by_threads)
    times = {stage: (one[stage], two[stage]) for stage in one}
    times["The fit"] = one.total(), two.total()
    times["Predicting"] = [min(predicting for _, predicting in runs) for runs in by_threads]

    projection = f"{PROJECTED_CORES} cores, projected s"
    with results.table(
        if_unchanged("cores", parser, options),
        "",
        "1 thread, s",
        "2 threads, s",
        "ratio",
        "serial share",
        projection,
    ) as add:
        for stage, (alone, together) in times.items():
            serial, many = projected(alone, together)
            measured = f"{alone:.1f}", f"{together:.1f}", f"{alone / together:.2f}"
            add(stage, *measured, f"{serial:.0%}", f"{many:.1f}")


if __name__ == "__main__":
    main()
