"""One process in which each card holds its share of the rows. For a process on each GPU, see `gpu_client`."""

import argparse
import tempfile
from pathlib import Path

import torch

from generated import write_table
from scalerfm import RFMGPRegressor


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--devices", nargs="+", default=[f"cuda:{gpu}" for gpu in range(torch.cuda.device_count())])
    options = parser.parse_args()
    if not options.devices:
        parser.error("torch finds no GPU. To try it without one, give --devices cpu cpu.")

    with tempfile.TemporaryDirectory() as name:
        train, test = write_table(Path(name) / "train", options.rows), write_table(Path(name) / "test", 2_000, seed=1)
        # The Nyström posterior is nearly all products, which is the work that devices share best.
        model = RFMGPRegressor(posterior="nystrom", max_round_rows=None, calibration_fraction=0.2, random_state=0)
        print(model.set_params(device=options.devices).fit(train, "y").evaluate(test))


if __name__ == "__main__":
    main()
