"""The time and memory of 100 draws at many rows, beside those of `predict_interval`."""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import results
from harness import if_unchanged, in_new_process, peak_gigabytes
from scalerfm import RFMGPRegressor, load

DRAWS = 100


def satellite(folder, n_rows):
    """A map: a regular grid over the training rows."""
    table = pd.read_parquet(folder / "published/heaton-satellite.parquet")
    train = table[table.split == "train"].drop(columns="split")
    inputs = train.drop(columns="target")
    axes = (np.linspace(own.min(), own.max(), round(n_rows**0.5)) for _, own in inputs.items())
    grid = np.stack(np.meshgrid(*axes), 2).reshape(-1, 2)
    return train, pd.DataFrame(grid, columns=inputs.columns)


CALLS = {
    "predict_interval": lambda model, rows: model.predict_interval(rows),
    "sample_y": lambda model, rows: model.sample_y(rows, DRAWS),
}


def measure(call, folder):
    warnings.simplefilter("ignore")
    model = load(folder / "model").set_params(n_jobs=1)
    rows = folder / "rows.parquet"
    model.sample_y(pd.read_parquet(rows)[:10])  # loads the compiled loops
    start = time.process_time()
    CALLS[call](model, rows)
    return time.process_time() - start, peak_gigabytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of tables")
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    train, rows = satellite(options.data, options.rows)
    with (
        results.table(if_unchanged("draws", parser, options), "", "CPU seconds", "peak GB") as add,
        tempfile.TemporaryDirectory() as path,
    ):
        folder = Path(path)
        RFMGPRegressor(random_state=0).fit(train, "target").save(folder / "model")
        rows.to_parquet(folder / "rows.parquet")
        for call in CALLS:
            seconds, peak = in_new_process(measure, call, folder)
            add(f"`{call}`", f"{seconds:.0f}", f"{peak:.2f}")


if __name__ == "__main__":
    main()
