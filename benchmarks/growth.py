"""Whether millions of rows still teach the model something.

A smooth function of four of ten columns has a true mean, so the error that is left can be measured
apart from the noise. Each table is written to Parquet, and fitted from there under a memory limit.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import results
from harness import if_unchanged, in_new_process, peak_gigabytes
from scalerfm import RFMGPRegressor

FILE_ROWS = 1_000_000
TEST_ROWS = 30_000
NOISE_SD = 0.5


def generated(n_rows, seed):
    """The table, and each row's true mean."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (10, n_rows)).astype(np.float32)
    mean = np.sin(2 * x[0]) + x[1] * x[2] / 2 + np.cos(x[3] + x[0])
    columns = {f"x{place}": column for place, column in enumerate(x)}
    return pa.table(columns | {"y": mean + NOISE_SD * rng.normal(size=n_rows)}), mean


def measure(millions):
    with tempfile.TemporaryDirectory() as folder:
        for number in range(millions):
            pq.write_table(generated(FILE_ROWS, number + 1)[0], Path(folder, f"{number}.parquet"))
        start = time.perf_counter()
        model = RFMGPRegressor(memory_limit="2GB", random_state=0, verbose=0).fit(folder, "y")
        seconds = time.perf_counter() - start
        test, truth = generated(TEST_ROWS, 0)
        error = np.sqrt(np.mean((model.predict(test) - truth) ** 2))
        coverage = model.evaluate(test).coverage
    return f"{seconds:.0f}", f"{peak_gigabytes():.2f}", f"{error:.4f}", f"{coverage:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", nargs="+", type=int, default=[3, 30], help="of rows")
    options = parser.parse_args()
    with results.table(
        if_unchanged("growth", parser, options),
        "Rows",
        "Fit, s",
        "Peak GB",
        "RMSE from the truth",
        "95% coverage",
    ) as add:
        for millions in options.millions:
            add(f"{millions} million", *in_new_process(measure, millions))


if __name__ == "__main__":
    main()
