"""The time and memory of 100 draws at many rows, beside those of `predict_interval`."""

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from harness import header, in_new_process, parser_of, peak_gigabytes, row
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


def friedman(_, n_rows):
    """Rows in no order, in five dimensions, so that few in a row share a neighbour."""
    rng = np.random.default_rng(0)
    x = rng.random((50_000 + n_rows, 5))
    mean = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + x[:, 3:] @ [10, 5]
    table = pd.DataFrame(x).add_prefix("x")
    return table.assign(target=mean + rng.normal(size=len(x)))[:50_000], table[50_000:]


CALLS = {
    "predict_interval": lambda model, rows, _: model.predict_interval(rows),
    "sample_y": lambda model, rows, _: model.sample_y(rows, DRAWS),
    "sample_parquet, without noise": lambda model, rows, out: model.sample_parquet(
        rows, out, DRAWS, include_noise=False
    ),
}


def measure(call, folder):
    warnings.simplefilter("ignore")
    model = load(folder / "model").set_params(n_jobs=1)
    rows = folder / "rows.parquet"
    model.sample_y(pd.read_parquet(rows)[:10])  # loads the compiled loops
    start = time.process_time()
    CALLS[call](model, rows, folder / "draws.parquet")
    return time.process_time() - start, peak_gigabytes()


def main():
    tables = {each.__name__: each for each in (satellite, friedman)}
    parser = parser_of(__doc__, tables)
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    header("", "call", "CPU seconds", "over predict_interval's", "peak GB")
    for name in options.only:
        train, rows = tables[name](options.data, options.rows)
        with tempfile.TemporaryDirectory() as path:
            folder = Path(path)
            RFMGPRegressor(random_state=0).fit(train, "target").save(folder / "model")
            rows.to_parquet(folder / "rows.parquet")
            results = {call: in_new_process(measure, call, folder) for call in CALLS}
        for call, (seconds, peak) in results.items():
            ratio = seconds / results["predict_interval"][0]
            row(name, call, f"{seconds:.0f}", f"{ratio:.1f}", f"{peak:.2f}")


if __name__ == "__main__":
    main()
