"""What a card does: each back end's products, the neighbour search, and a whole default fit.

With `--device emulated`, the fit runs on the tests' emulated card, which gives counts, not times.
"""

import argparse
import os
import sys
import time
import timeit
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import datasets
from harness import header, row, stage_times
from scalerfm import RFMGPRegressor
from scalerfm._trees import boosting
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._kernels.keops.loading import KeopsError
from scalerfm_solvers._kernels.triton.launching import TritonError
from scalerfm_solvers._neighbours import build_search
from scalerfm_solvers._shards import Rows, in_blocks, placed
from scaling import table

GENERATED_ROWS = 1_000_000  # arbitrary
WARM_UP_ROWS = 30_000  # enough to take, and so to compile, every kernel and loop of a long table


def rate(count, work):
    """The best of three tries, since the first may compile. None if the back end is unavailable.

    ``work`` returns a tensor, which is read so that the card has finished.
    """
    try:
        return count / min(timeit.repeat(lambda: float(work().sum()), number=1, repeat=3))
    except (KeopsError, TritonError):
        return None


def shown(value, unit=1, digits=0):
    return "unavailable" if value is None else f"{value / unit:,.{digits}f}"


def products(device, n):
    def pairs_a_second(backend, columns):
        x = torch.randn(2 * n // 5, columns, device=device) / columns**0.5
        z = torch.randn(n // 16, columns, device=device) / columns**0.5
        v = torch.randn(n // 16, 1, device=device)
        if backend == "torch":  # which is far slower
            x = x[: len(x) // 10]
        pairs = len(x) * len(z)
        return rate(pairs, lambda: Products("laplace", backend, (device,)).matmul(x, z, v))

    header("Laplace K v, 10⁹ pairs a second", "8 columns", "32 columns")
    for backend in ("cpu", "torch") if device == "cpu" else ("triton", "torch", "keops"):
        row(backend, *(shown(pairs_a_second(backend, columns), 1e9, 1) for columns in (8, 32)))


def search(device, backend, n):
    def queries_a_second(columns):
        x = torch.randn(n, columns)
        products = Products("laplace", backend, (device,))
        shards = placed(in_blocks(Rows.of(x, x[:, 0])), (device,))
        index = build_search(products, shards, seed=0)
        queries = torch.randn(n // 16, columns, device=device)
        return rate(len(queries), lambda: index.query(products, queries, 64).y)

    header(f"nearest 64 of {n:,} rows", "10 columns", "32 columns")
    row("queries a second", *(shown(queries_a_second(columns)) for columns in (10, 32)))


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


def timed_fit(model, train, test, target):
    if len(train) > WARM_UP_ROWS:
        model.fit(train[:WARM_UP_ROWS], target).predict_table(test[:100])
    with stage_times() as seconds, tree_times() as of_trees:
        model.fit(train, target)
    header(f"a fit of {len(train):,} rows", "seconds")
    for stage, taken in seconds.items():
        row(stage, f"{taken:.2f}")
    for loss, taken in of_trees.items():
        row(f"Within those, trees on the host: {loss}", f"{taken:.2f}")
    model.predict_table(test[:100])  # which uploads the model
    start = time.perf_counter()
    model.predict_table(test)
    speed = len(test) / (time.perf_counter() - start)
    report = model.evaluate(test)
    header("fit, s", "rows predicted a second", "RMSE", "95% coverage")
    row(f"{seconds.total():.1f}", f"{speed:,.0f}", f"{report.rmse:.4g}", f"{report.coverage:.3f}")


def emulated_fit(model, train, test, target):
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import card

    with card.emulated() as ledger:
        model.set_params(device=card.NAME).fit(train, target)
        header(f"a fit of {len(train):,} rows", "operations", "waits", "uploads", "their MB")
        for stage, counts in (ledger.stages | {"In all": ledger.total}).items():
            cells = (f"{counts[name]:,}" for name in ("operations", "waits", "uploads"))
            row(stage, *cells, f"{counts['uploaded bytes'] / 1e6:.1f}")
        reports = {f"emulated card, {model.backend}": model.evaluate(test)}
    model.set_params(device="cpu", backend="auto").fit(train, target)
    reports["cores"] = model.evaluate(test)
    header("", "RMSE", "95% coverage", "interval score")
    for where, report in reports.items():
        row(where, f"{report.rmse:.4g}", f"{report.coverage:.3f}", f"{report.interval_score:.4g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="a torch device, or emulated")
    parser.add_argument("--backend", default="auto", help="of the search and the fit")
    parser.add_argument("--table", type=Path, help="a Parquet file. By default, generated rows")
    parser.add_argument("--target", default="target", help="its column to predict")
    parser.add_argument("--rows", type=int, help="to fit. By default the whole table, or a million")
    options = parser.parse_args()
    device = options.device
    train, test, target, codes = load(options)
    model = RFMGPRegressor(
        categorical_features=codes,
        backend=options.backend,
        random_state=0,
        verbose=0,
    )
    if device == "emulated":
        emulated_fit(model, train, test, target)
        return
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    print(name, "with torch", torch.__version__)
    products(device, options.rows or GENERATED_ROWS)
    search(device, options.backend, options.rows or GENERATED_ROWS)
    timed_fit(model.set_params(device=device), train, test, target)


if __name__ == "__main__":
    main()
