"""Calibration on generated rows with varying noise: each kind's width, and the memory at scale."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import results
from harness import in_new_process, peak_gigabytes
from scalerfm import RFMGPRegressor, load


def table(n, seed):
    """The noise's sd runs from 0.05 to 0.8, along a column that the mean ignores."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.uniform(-2, 2, (3, n))
    noise_sd = 0.2 * np.exp(0.7 * c)
    y = np.sin(2 * a) + b / 2 + noise_sd * rng.normal(size=n)
    return pa.table({"a": a, "b": b, "c": c, "y": y})


def widths():
    """Returns the last model: varying noise, with sharp quantiles."""
    with results.table(
        "calibration-kinds", "Noise", "Calibration", "95% coverage", "Width", "Interval score"
    ) as add:
        for noise in "constant", "varying":
            for calibration in "scaled", "sharp-gp", "sharp":
                model = RFMGPRegressor(
                    noise=noise,
                    calibration=calibration,
                    calibration_fraction=0,
                    random_state=0,
                )
                model.fit(table(10_000, seed=0), "y")
                model.calibrate(table(50_000, seed=1))
                report = model.evaluate(table(50_000, seed=2))
                scores = (f"{report[name]:.3f}" for name in ("coverage", "width", "interval_score"))
                add(noise, calibration, *scores)
    return model


def calibrate(folder):
    start = time.perf_counter()
    rows = load(folder / "model").calibrate(folder / "rows").n_calibration_rows_
    return f"{rows:,}", f"{time.perf_counter() - start:.0f}", f"{peak_gigabytes():.3f}"


def memory(folder):
    (folder / "rows").mkdir()
    with results.table("calibration-memory", "Rows", "Seconds", "Peak GB") as add:
        for part in range(10):
            pq.write_table(table(500_000, 10 + part), folder / "rows" / f"{part}.parquet")
            if part in (0, 9):
                add(*in_new_process(calibrate, folder))


def main():
    with tempfile.TemporaryDirectory() as name:
        widths().save(Path(name, "model"))
        memory(Path(name))


if __name__ == "__main__":
    main()
