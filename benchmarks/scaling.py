"""Generated rows beyond memory, and on Dask workers. Needs about 25 GB of disk."""

import argparse
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import results
from harness import in_new_process, peak_gigabytes, warm_up

FILE_ROWS = 1_000_000  # so that --millions counts files
MILLIONS = [5, 50]
EFFECTS = np.random.default_rng(0).normal(size=1_000)  # of the category's levels: arbitrary


def table(n, seed):
    """The rows, and their true mean: a rough function of five directions and of 1,000 levels.

    The noise's sd runs from 0.1 to 0.5.
    """
    rng = np.random.default_rng([1, seed])
    x = rng.uniform(-1, 1, (10, n))
    level = rng.integers(1_000, size=n)
    u = (x[0] + x[1]) / 2**0.5
    v = (x[2] - x[3]) / 2**0.5
    truth = np.abs(np.sin(4 * u)) + np.sin(5 * v * x[4]) + np.abs(x[5] - u * x[6])
    truth += 0.5 * np.sign(x[4] + x[5]) * np.sqrt(np.abs(v))
    truth += 0.3 * EFFECTS[level]
    y = truth + (0.3 + 0.2 * x[7]) * rng.normal(size=n)
    labels = [f"shop {number}" for number in range(1_000)]
    shop = pa.DictionaryArray.from_arrays(level.astype(np.int32), labels)
    return pa.table({f"x{j}": x[j] for j in range(10)} | {"shop": shop, "y": y}), truth


def files(folder, first, count):
    paths = [folder / f"{number:03}.parquet" for number in range(first, first + count)]
    for number, path in enumerate(paths, first):
        if not path.exists():
            pq.write_table(table(FILE_ROWS, number)[0], path, use_dictionary=["shop"])
    return paths


def default_fit(paths):
    from scalerfm import RFMGPRegressor

    start = time.perf_counter()
    model = RFMGPRegressor(memory_limit="2GB", random_state=0).fit(paths, "y")
    test, truth = table(50_000, seed=999)
    fitted = time.perf_counter()
    predicted = model.predict_table(test, keep=["y"]).to_pandas()
    rate = len(test) / (time.perf_counter() - fitted)
    error = np.sqrt(np.mean((predicted["mean"] - truth) ** 2))
    coverage = predicted.y.between(predicted.lower, predicted.upper).mean()
    peak = peak_gigabytes()
    plan = model.plan(paths, "y")
    seconds = f"{fitted - start:.0f}", f"{plan.seconds:.0f}"
    gigabytes = f"{peak:.2f}", f"{plan.disk_bytes / 1e9:.1f}"
    return *seconds, *gigabytes, f"{coverage:.3f}", f"{error:.4f}", f"{rate:,.0f}"


def beyond_memory(folder, sizes):
    costs = "fit, s", "planned, s", "peak GB", "planned disk GB"
    with results.table(
        "beyond-memory" if sizes == MILLIONS else None,
        "rows",
        "Parquet GB",
        *costs,
        "95% coverage",
        "error",
        "rows a second",
    ) as add:
        for millions in sizes:
            paths = files(folder, 0, millions)
            size = sum(path.stat().st_size for path in paths) / 1e9
            add(f"{millions * FILE_ROWS:,}", f"{size:.1f}", *in_new_process(default_fit, paths))


def every_row(paths, calibration_rows, workers, rounds):
    """A fit on all the rows, with the most bytes that a pass of the solver sent to the driver."""
    import pickle

    from scalerfm import RFMGPRegressor
    from scalerfm_dask import local_client
    from scalerfm_dask._runner import DaskRunner
    from scalerfm_solvers._linear import nystrom

    received = []
    passes = [0]
    fetch = DaskRunner._result
    normal = nystrom._normal

    def counted_fetch(runner, future):
        blocks = fetch(runner, future)
        received.append(len(pickle.dumps(blocks)))
        return blocks

    def counted_pass(*arguments):
        received.clear()
        result = normal(*arguments)
        passes.append(sum(received))
        return result

    DaskRunner._result = counted_fetch
    nystrom._normal = counted_pass
    with local_client(workers, threads=1) if workers else nullcontext() as client:
        start = time.perf_counter()
        model = RFMGPRegressor(
            posterior="nystrom",
            max_round_rows=None,
            calibration_fraction=0,
            n_rounds=rounds,
            n_centres=1_000,
            client=client,
            random_state=0,
        )
        model.fit(paths, "y")
        fitted = time.perf_counter()
        model.calibrate(calibration_rows)
        calibrated = time.perf_counter()
    report = model.evaluate(table(50_000, seed=999)[0])
    seconds = [f"{span:.0f}" for span in (fitted - start, calibrated - fitted, calibrated - start)]
    traffic = f"{max(passes):,}" if workers else ""
    return *seconds, traffic, f"{report.rmse:.6f}", f"{report.coverage:.3f}"


def on_workers(folder, sizes):
    """The first run is there to show whether the traffic depends on the rows."""
    costs = "fit, s", "calibrate, s", "total, s", "bytes a pass"
    with results.table(
        "every-row" if sizes == MILLIONS else None, "where", "rows", *costs, "RMSE", "95% coverage"
    ) as add:

        def run(paths, calibration_rows, workers, rounds):
            where = f"{workers} workers" if workers else "1 process"
            rows = sum(pq.read_metadata(path).num_rows for path in paths)
            cells = in_new_process(every_row, paths, calibration_rows, workers, rounds)
            add(where, f"{rows:,}", *cells)

        small = folder / "small.parquet"
        pq.write_table(table(200_000, seed=998)[0], small)
        large = files(folder, 0, sizes[0])
        calibration_files = files(folder, 100, 2)
        run([small], table(10_000, seed=997)[0], workers=2, rounds=0)
        run(large, calibration_files, workers=2, rounds=5)
        run(large, calibration_files, workers=0, rounds=5)


def main():
    parts = {part.__name__: part for part in (beyond_memory, on_workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--millions", nargs="+", type=int, default=MILLIONS)
    parser.add_argument("--folder", type=Path, help="keep the generated files here")
    options = parser.parse_args()
    in_new_process(warm_up)
    with nullcontext(options.folder) if options.folder else tempfile.TemporaryDirectory() as folder:
        Path(folder).mkdir(exist_ok=True)
        for name in options.only:
            parts[name](Path(folder), options.millions)


if __name__ == "__main__":
    main()
