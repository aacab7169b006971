"""A fit within a memory limit, with a checkpoint, and predictions streamed back to Parquet."""

import argparse
import tempfile
from pathlib import Path

from generated import write_table
from scalerfm import RFMGPRegressor, load


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--memory-limit", default="2GB")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train = write_table(folder / "train", options.rows)
        test = write_table(folder / "test", 5_000, seed=1)
        model = RFMGPRegressor(
            memory_limit=options.memory_limit,
            checkpoint_dir=folder / "checkpoint",
            random_state=0,
        )
        print(model.plan(train, "y"), end="\n\n")
        model.fit(train, "y").save(folder / "model")

        model = load(folder / "model")
        model.predict_parquet(test, folder / "predictions.parquet", keep=["y"])
        print(model.evaluate(test))


if __name__ == "__main__":
    main()
