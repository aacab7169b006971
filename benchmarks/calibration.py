"""Calibration on generated rows whose noise varies with x: how narrow each kind is, and its memory at scale."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from harness import in_new_process, peak_gigabytes
from scalerfm import RFMGPRegressor, load


def table(n, seed):
    """The noise's sd runs from 0.05 to 0.8, along a column that the mean ignores."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.uniform(-2, 2, (3, n))
    return pa.table({"a": a, "b": b, "c": c, "y": np.sin(2 * a) + b / 2 + 0.2 * np.exp(0.7 * c) * rng.normal(size=n)})


def widths():
    print("| noise | calibration | 95% coverage | width | interval score |\n|---|---|--:|--:|--:|")
    for noise in "constant", "varying":
        for calibration in "scaled", "sharp-gp", "sharp":
            model = RFMGPRegressor(noise=noise, calibration=calibration, calibration_fraction=0, random_state=0)
            report = model.fit(table(10_000, 0), "y").calibrate(table(50_000, 1)).evaluate(table(50_000, 2))
            scores = (f"{report[name]:.3f} |" for name in ("coverage", "width", "interval_score"))
            print(f"| {noise} | {calibration} |", *scores)
    return model


def calibrate(folder):
    start = time.perf_counter()
    rows = load(folder / "model").calibrate(folder / "rows").n_calibration_rows_
    return f"| {rows:,} | {time.perf_counter() - start:.0f} | {peak_gigabytes():.3f} |"


def main():
    with tempfile.TemporaryDirectory() as name:
        widths().save((folder := Path(name)) / "model")
        (folder / "rows").mkdir()
        print("\n| rows | seconds | peak GB |\n|--:|--:|--:|")
        for part in range(10):
            pq.write_table(table(500_000, 10 + part), folder / "rows" / f"{part}.parquet")
            if part in (0, 9):
                print(in_new_process(calibrate, folder), flush=True)


if __name__ == "__main__":
    main()
