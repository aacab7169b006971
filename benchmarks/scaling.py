"""Generated rows beyond memory, and on Dask workers. Needs about 25 GB of disk."""

import argparse
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from harness import header, in_new_process, peak_gigabytes, row, warm_up

FILE_ROWS = 1_000_000
EFFECTS = np.random.default_rng(0).normal(size=1_000)


def table(n, seed):
    """A rough function of five directions and a category of 1,000 levels. The noise's sd runs from 0.1 to 0.5."""
    rng = np.random.default_rng([1, seed])
    x, level = rng.uniform(-1, 1, (10, n)), rng.integers(1_000, size=n)
    u, v, w, s = (x[0] + x[1]) / 2**0.5, (x[2] - x[3]) / 2**0.5, x[4], x[5]
    truth = np.abs(np.sin(4 * u)) + np.sin(5 * v * w) + np.abs(s - u * x[6]) + 0.5 * np.sign(w + s) * np.sqrt(np.abs(v))
    truth += 0.3 * EFFECTS[level]
    y = truth + (0.3 + 0.2 * x[7]) * rng.normal(size=n)
    shop = pa.DictionaryArray.from_arrays(level.astype(np.int32), [f"shop {each}" for each in range(1_000)])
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
    (test, truth), fitted = table(50_000, seed=999), time.perf_counter()
    predicted = model.predict_table(test, keep=["y"]).to_pandas()
    rate, error = len(test) / (time.perf_counter() - fitted), np.sqrt(np.mean((predicted["mean"] - truth) ** 2))
    coverage = predicted.y.between(predicted.lower, predicted.upper).mean()
    peak, plan = peak_gigabytes(), model.plan(paths, "y")
    costs = f"{fitted - start:.0f}", f"{plan.seconds:.0f}", f"{peak:.2f}", f"{plan.disk_bytes / 1e9:.1f}"
    return *costs, f"{coverage:.3f}", f"{error:.4f}", f"{rate:,.0f}"


def beyond_memory(folder, sizes):
    header(
        "rows", "Parquet GB", "fit, s", "planned", "peak GB", "planned disk GB", "95% coverage", "error", "queries/s"
    )
    for millions in sizes:
        paths = files(folder, 0, millions)
        size = sum(path.stat().st_size for path in paths) / 1e9
        row(f"{millions * FILE_ROWS:,}", f"{size:.1f}", *in_new_process(default_fit, paths))


def every_row(paths, more, workers, rounds):
    """With the most bytes that any one pass of the solver brought back to the driver."""
    import pickle

    from scalerfm import RFMGPRegressor
    from scalerfm_dask import local_client
    from scalerfm_dask._runner import DaskRunner
    from scalerfm_solvers._linear import nystrom

    received, passes, fetch, normal = [], [0], DaskRunner._result, nystrom._normal

    def counted_fetch(runner, future):
        received.append(len(pickle.dumps(blocks := fetch(runner, future))))
        return blocks

    def counted_pass(*arguments):
        received.clear()
        result = normal(*arguments)
        passes.append(sum(received))
        return result

    DaskRunner._result, nystrom._normal = counted_fetch, counted_pass
    with local_client(workers, threads=1) if workers else nullcontext() as client:
        start = time.perf_counter()
        options = {"posterior": "nystrom", "max_round_rows": None, "calibration_fraction": 0, "n_rounds": rounds}
        options["n_centres"] = 1_000
        model = RFMGPRegressor(**options, client=client, random_state=0).fit(paths, "y")
        fitted = time.perf_counter()
        model.calibrate(more)
        seconds = fitted - start, time.perf_counter() - fitted, time.perf_counter() - start
    report = model.evaluate(table(50_000, seed=999)[0])
    return *(f"{each:.0f}" for each in seconds), f"{max(passes):,}", f"{report.rmse:.6f}", f"{report.coverage:.3f}"


def on_workers(folder, sizes):
    """The first run is there to show whether the traffic depends on the rows."""
    header("where", "rows", "fit, s", "calibrate, s", "total, s", "bytes to the driver a pass", "RMSE", "95% coverage")
    pq.write_table(table(200_000, seed=998)[0], small := folder / "small.parquet")
    large = files(folder, 0, sizes[0]), files(folder, 100, 2)
    for paths, workers, rounds in (([small], table(10_000, seed=997)[0]), 2, 0), (large, 2, 5), (large, 0, 5):
        where, rows = (
            f"{workers} workers" if workers else "1 process",
            sum(pq.read_metadata(p).num_rows for p in paths[0]),
        )
        row(where, f"{rows:,}", *in_new_process(every_row, *paths, workers, rounds))


def main():
    parts = {part.__name__: part for part in (beyond_memory, on_workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--millions", nargs="+", type=int, default=[5, 50])
    parser.add_argument("--folder", type=Path, help="keep the generated files here, for the next run")
    options = parser.parse_args()
    in_new_process(warm_up)
    with nullcontext(options.folder) if options.folder else tempfile.TemporaryDirectory() as folder:
        Path(folder).mkdir(exist_ok=True)
        for name in options.only:
            parts[name](Path(folder), options.millions)


if __name__ == "__main__":
    main()
