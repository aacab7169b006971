"""A short comparison of a device with the CPU, on generated rows: the products, and a whole default fit."""

import argparse
import time
import timeit

import torch

from harness import header, row, warm_up
from scalerfm import RFMGPRegressor
from scalerfm_solvers import kernel_matmul
from scalerfm_solvers._keops import KeopsError
from scaling import table


def pairs_a_second(backend, device, columns):
    x, z, v = (torch.randn(*shape, device=device) / 4 for shape in ((100_000, columns), (4_096, columns), (4_096, 1)))
    try:
        seconds = min(timeit.repeat(lambda: float(kernel_matmul(x, z, v, backend=backend).sum()), number=1, repeat=3))
    except KeopsError:
        return "unavailable"
    return f"{len(x) * len(z) / seconds / 1e9:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", type=int, default=300_000)
    options = parser.parse_args()
    device = options.device
    print(torch.cuda.get_device_name(device) if device.startswith("cuda") else device, "with torch", torch.__version__)
    warm_up()

    header("back end", "10⁹ pairs a second, 8 columns", "32 columns")
    for backend, where in ("cpu", "cpu"), ("torch", device), ("keops", device):
        row(f"{backend} on {where}", *(pairs_a_second(backend, where, columns) for columns in (8, 32)))

    header("device", "fit, s", "RMSE", "95% coverage")
    (train, _), (test, _) = table(options.rows, seed=0), table(20_000, seed=1)
    for where in dict.fromkeys(["cpu", device]):
        start = time.perf_counter()
        model = RFMGPRegressor(device=where, random_state=0).fit(train, "y")
        seconds, report = time.perf_counter() - start, model.evaluate(test)
        row(where, f"{seconds:.0f}", f"{report.rmse:.4f}", f"{report.coverage:.3f}")


if __name__ == "__main__":
    main()
