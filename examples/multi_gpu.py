"""One process whose GPUs each hold a share of the rows. For a process a GPU, see `gpu_client`."""

import argparse
import tempfile
from pathlib import Path

import torch

from generated import write_table
from scalerfm import RFMGPRegressor


def main():
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--devices", nargs="+", default=gpus)
    options = parser.parse_args()
    if not options.devices:
        parser.error("torch finds no GPU. To try it without one, give --devices cpu cpu.")

    with tempfile.TemporaryDirectory() as name:
        train = write_table(Path(name) / "train", options.rows)
        test = write_table(Path(name) / "test", 2_000, seed=1)
        # The Nyström posterior is nearly all products, which is the work that devices share best.
        model = RFMGPRegressor(
            posterior="nystrom",
            max_round_rows=None,
            calibration_fraction=0.2,
            device=options.devices,
            random_state=0,
        )
        model.fit(train, "y")
        print(model.evaluate(test))


if __name__ == "__main__":
    main()
