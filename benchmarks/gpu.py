"""What a card does: a whole default fit, each back end's products, the search, and XGBoost.

With `--device emulated`, it is the tests' emulated card, which gives counts. Its times mean nothing.
`gpu_check.py` runs these parts, each in a process of its own.
"""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
import time
import timeit
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

import datasets
from gpu_check import ROOT, SKIPPED
from harness import header, row, stage_times
from scalerfm import ExtrapolationWarning, RFMGPRegressor, RFMRegressor
from scalerfm._reports.scoring import interval_score
from scalerfm._trees import boosting
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._kernels.keops.loading import KeopsError
from scalerfm_solvers._kernels.triton.launching import TritonError
from scalerfm_solvers._machine import own_threads
from scalerfm_solvers._neighbours import build_search
from scalerfm_solvers._shards import Rows, in_blocks, placed
from scaling import table

GENERATED_ROWS = 1_000_000  # arbitrary
WARM_UP_ROWS = 30_000  # enough to take, and so to compile, every kernel and loop of a long table
EMULATED_BYTES = 80 * 10**9  # as on an H100
MOST_DIFFERENCE = 0.05  # between two fits' scores. Those of 5,000 rows differ by 0.014


def skip(reason):
    print("Skipped:", reason)
    sys.exit(SKIPPED)


def rate(count, work):
    """The best of three tries, since the first may compile.

    ``work`` returns a tensor, which is read so that the card has finished.
    """
    return count / min(timeit.repeat(lambda: float(work().sum()), number=1, repeat=3))


def describe(options, devices, ledger):
    print("torch", torch.__version__, "on", os.cpu_count(), "cores")
    for device in devices:
        on_cuda = device.startswith("cuda")
        print(f"{device}:", torch.cuda.get_device_properties(device) if on_cuda else options.device)


def products(options, devices, ledger):
    device = devices[0]
    n = options.rows or GENERATED_ROWS

    def pairs_a_second(backend, columns, size):
        x = size * torch.randn(2 * n // 5, columns).to(device) / columns**0.5
        z = size * torch.randn(n // 16, columns).to(device) / columns**0.5
        v = torch.randn(n // 16, 1).to(device)
        if backend == "torch":  # which is far slower
            x = x[: len(x) // 10]
        pairs = len(x) * len(z)
        return rate(pairs, lambda: Products("laplace", backend, (device,)).matmul(x, z, v))

    # Tensor cores keep rows of norm 1. Those of norm 30 they leave to differences, as most real rows.
    shapes = {"8 columns": (8, 1), "32 columns": (32, 1), "32 columns, spread out": (32, 30)}
    header("Laplace K v, 10⁹ pairs a second", *shapes)
    unavailable = []
    for backend in ("cpu", "torch") if device == "cpu" else ("triton", "torch", "keops"):
        try:
            Products("laplace", backend, (device,)).check()
        except (KeopsError, TritonError) as error:
            unavailable.append(f"\nSkipped {backend}: {error}")
            continue
        row(backend, *(f"{pairs_a_second(backend, *each) / 1e9:,.1f}" for each in shapes.values()))
    print(*unavailable)


def search(options, devices, ledger):
    device = devices[0]
    n = options.rows or GENERATED_ROWS

    def queries_a_second(columns):
        x = torch.randn(n, columns)
        products = Products("laplace", options.backend, (device,))
        shards = placed(in_blocks(Rows.of(x, x[:, 0])), (device,))
        index = build_search(products, shards, seed=0)
        queries = torch.randn(n // 16, columns).to(device)
        return rate(len(queries), lambda: index.query(products, queries, 64).y)

    header(f"nearest 64 of {n:,} rows", "10 columns", "32 columns")
    with own_threads():
        row("queries a second", *(f"{queries_a_second(columns):,.0f}" for columns in (10, 32)))


def load(options):
    """The rows to fit and to test, the target, and the columns of codes."""
    if options.table is None:
        n = options.rows or GENERATED_ROWS
        train, _ = table(n, seed=0)
        test, _ = table(n // 8, seed=1)
        return train, test, "y", "auto"
    train, test = datasets.load(options.table.parent, options.table.stem, most_test_rows=None)
    if options.rows:
        sample = np.random.default_rng(0).permutation(len(train))[: options.rows]
        train = train.take(np.sort(sample))
        test = test[: options.rows]
    return train, test, options.target, datasets.CODES.get(options.table.stem, "auto")


@contextmanager
def tree_times():
    """Yields the seconds in which a booster was training, by its loss, once the block has ended."""
    spans = []
    boost = boosting._boost

    def timed(parameters, *arguments):
        start = time.perf_counter()
        booster = boost(parameters, *arguments)
        spans.append((start, time.perf_counter(), parameters["objective"]))
        return booster

    seconds = Counter()
    with patch.object(boosting, "_boost", timed):
        yield seconds
    counted = 0  # up to when, since several boosters train at once
    for start, end, loss in sorted(spans):
        seconds[loss] += max(0, end - max(start, counted))
        counted = max(counted, end)


def fit(options, devices, ledger):
    """From a Parquet file to calibrated intervals."""
    train, test, target, codes = load(options)
    on_cores = devices == ["cpu"]
    model = RFMGPRegressor(
        categorical_features=codes,
        effort=options.effort,
        device=devices,
        backend="auto" if on_cores else options.backend,
        random_state=0,
        verbose=0,
    )
    if len(train) > WARM_UP_ROWS and ledger is None:
        with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
            model.fit(train[:WARM_UP_ROWS], target).predict_table(test[:WARM_UP_ROWS])
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(train, path := Path(folder) / "train.parquet")
        with stage_times() as seconds, tree_times() as of_trees:
            model.fit(path, target)
    title = f"a fit of {len(train):,} rows on {', '.join(devices)}"
    header(title, "seconds")
    for stage, taken in seconds.items():
        row(stage, f"{taken:.2f}")
    for loss, taken in of_trees.items():
        row(f"Within those, trees on the host: {loss}", f"{taken:.2f}")
    if ledger is not None:
        show_counts(title, ledger)

    model.predict_table(test[:100])  # which uploads the model
    start = time.perf_counter()
    predicted = model.predict_table(test)
    speed = len(test) / (time.perf_counter() - start)
    mean, lower, upper = (predicted[name].to_numpy() for name in ("mean", "lower", "upper"))
    y = test[target].to_numpy().astype(float)
    compare(
        options.scores,
        "the cores" if on_cores else ", ".join(devices),
        {
            "fit, s": seconds.total(),
            "rows predicted a second": speed,
            "RMSE": np.sqrt(np.nanmean((y - mean) ** 2)),
            "95% coverage": ((lower <= y) & (y <= upper))[~np.isnan(y)].mean(),
            "interval score": np.nanmean(interval_score(y, lower, upper, 0.95)),
        },
    )


def show_counts(title, ledger):
    header(title, "operations", "waits", "uploads", "their MB")
    for stage, counts in (ledger.stages | {"In all": ledger.total}).items():
        cells = (f"{counts[name]:,}" for name in ("operations", "waits", "uploads"))
        row(stage, *cells, f"{counts['uploaded bytes'] / 1e6:.1f}")


def compare(path, where, own):
    """Add one fit's scores to those in the file, print them all, and fail if two are far apart."""
    fits = (json.loads(path.read_text()) if path.exists() else {}) | {where: own}
    path.write_text(json.dumps(fits))
    header("", *own)
    for name, scores in fits.items():
        row(name, *map(format, scores.values(), [".1f", ",.0f", ".4g", ".3f", ".4g"]))
    for score in "RMSE", "interval score":
        values = [scores[score] for scores in fits.values()]
        if not max(values) <= (1 + MOST_DIFFERENCE) * min(values):
            sys.exit(f"The fits disagree: their {score}s are over {MOST_DIFFERENCE:.0%} apart.")


def xgboost(options, devices, ledger):
    """Its mean alone, on the coordinates that scalerfm makes of the columns."""
    if importlib.util.find_spec("xgboost") is None:
        skip("xgboost is not installed.")
    import xgboost

    train, test, target, codes = load(options)
    quick = {"effort": "fast", "n_rounds": 0, "device": "cpu", "random_state": 0, "verbose": 0}
    encoder = RFMRegressor(categorical_features=codes, **quick).fit(train[:WARM_UP_ROWS], target)
    train, test = (each.filter(pc.is_finite(each[target])) for each in (train, test))
    x, queries = encoder.encode(train), encoder.encode(test)
    device = devices[0] if devices[0].startswith("cuda") else "cpu"
    model = xgboost.XGBRegressor(n_estimators=600, max_depth=10, learning_rate=0.12, device=device)
    start = time.perf_counter()
    model.fit(x, train[target].to_numpy())
    seconds = time.perf_counter() - start
    errors = model.get_booster().predict(xgboost.DMatrix(queries)) - test[target].to_numpy()
    header(f"XGBoost {xgboost.__version__}, 600 trees", "fit, s", "RMSE")
    row(device, f"{seconds:.1f}", f"{np.sqrt(np.mean(errors**2)):.4g}")


PARTS = {
    "describe": describe,
    "products": products,
    "search": search,
    "fit": fit,
    "cores": fit,
    "xgboost": xgboost,
}


@contextmanager
def opened(device, all_cards):
    """Yields the names of the devices, and the ledger of an emulated card or else None."""
    if device == "emulated":
        os.environ["TRITON_INTERPRET"] = "1"
        sys.path.append(str(ROOT / "tests"))
        import card

        with card.emulated(spare_bytes=EMULATED_BYTES) as ledger:
            yield card.PAIR if all_cards else [card.NAME], ledger
        return
    if device.startswith("cuda") and not torch.cuda.is_available():
        skip(f"torch {torch.__version__} finds no CUDA device.")
    cards = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if all_cards and len(cards) < 2:
        skip("there are not several cards.")
    yield cards if all_cards else [device], None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="a torch device, or emulated")
    parser.add_argument("--all-cards", action="store_true", help="in place of that one")
    parser.add_argument("--backend", default="auto", help="of the search and the fit")
    parser.add_argument("--table", type=Path, help="a Parquet file. By default, generated rows")
    parser.add_argument("--target", default="target", help="its column to predict")
    parser.add_argument("--rows", type=int, help="to fit. By default the whole table, or a million")
    parser.add_argument("--effort", default="balanced", help="of the fits")
    parser.add_argument("--only", nargs="+", choices=PARTS, help="the parts to run")
    parser.add_argument(
        "--scores", type=Path, help="a file that gathers the scores of several runs"
    )
    options = parser.parse_args()
    usual = ["describe", "products", "search", "fit"]
    if options.device == "emulated":
        usual = ["fit", "cores"]
        if options.backend == "auto":  # which would take Triton's interpreter, and hours
            options.backend = "torch"
    with tempfile.TemporaryDirectory() as folder:
        options.scores = options.scores or Path(folder) / "scores.json"
        for part in options.only or usual:
            device = "cpu" if part == "cores" else options.device
            with opened(device, options.all_cards and part != "cores") as (devices, ledger):
                PARTS[part](options, devices, ledger)


if __name__ == "__main__":
    main()
