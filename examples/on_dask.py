"""A fit on Dask workers, and lazy intervals for a Dask DataFrame. Any Dask client will do."""

import argparse
import tempfile
from pathlib import Path

import dask.dataframe as dd

from generated import write_table
from scalerfm import RFMGPRegressor
from scalerfm_dask import local_client


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, local_client(options.workers) as client:
        train = write_table(Path(name) / "train", options.rows)
        test = write_table(Path(name) / "test", 5_000, seed=1)
        model = RFMGPRegressor(client=client, random_state=0).fit(train, "y")

        frame = dd.read_parquet(test)
        intervals = model.predict_interval(frame)
        y = frame.y.to_dask_array()
        coverage = ((intervals[:, 0] <= y) & (y <= intervals[:, 1])).mean()
        print(f"95% coverage of the lazy intervals: {coverage.compute():.3f}")


if __name__ == "__main__":  # workers import this file
    main()
