"""Generated tables: a million rows with 10 classes, a million with an embedding, and known noise."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import results
import scaling
from harness import in_new_process, peak_gigabytes, warm_up
from scalerfm import RFMGPClassifier, RFMGPRegressor

ROWS = 1_000_000
TEST_ROWS = 20_000
NUMBERS = 768
WRITTEN_ROWS = 50_000  # at a time


def timed_fit(kind, memory_limit, train, test, score):
    start = time.perf_counter()
    model = kind(memory_limit=memory_limit, random_state=0).fit(train, "y")
    seconds = time.perf_counter() - start
    peak = peak_gigabytes()
    report = model.evaluate(test)
    return f"{seconds:.0f}", f"{peak:.2f}", f"{score} {report[score]:.3f}", f"{report.coverage:.3f}"


def classes(folder):
    """The classes are the deciles of the scaling benchmark's target."""
    tables = [scaling.table(n, seed)[0] for seed, n in enumerate([ROWS, TEST_ROWS])]
    edges = np.quantile(tables[0]["y"], np.arange(1, 10) / 10)
    labelled = [
        each.drop_columns("y").append_column("y", [edges.searchsorted(each["y"])])
        for each in tables
    ]
    with results.table(
        "ten-classes", "Under a limit of 2 GB", "fit, s", "peak GB", "score", "95% coverage"
    ) as add:
        for kind, own, score in (
            (RFMGPRegressor, tables, "rmse"),
            (RFMGPClassifier, labelled, "log_loss"),
        ):
            paths = [folder / "train.parquet", folder / "test.parquet"]
            for table, path in zip(own, paths, strict=True):
                pq.write_table(table, path)
            add(kind.__name__, *in_new_process(timed_fit, kind, "2GB", *paths, score))


def embedded(n, seed):
    """No direction has more variance than another, and the target follows three. Its noise has sd 0.3."""
    rng = np.random.default_rng([2, seed])
    numbers = rng.standard_normal((n, NUMBERS), np.float32)
    directions = np.linalg.qr(np.random.default_rng(0).normal(size=(NUMBERS, 3)))[0]
    u, v, w = (numbers @ directions.astype(np.float32)).T
    price = rng.normal(size=n)
    y = np.sin(2 * u) + np.abs(v) + w * price / 2 + 0.3 * rng.normal(size=n)
    lists = pa.FixedSizeListArray.from_arrays(numbers.ravel(), NUMBERS)
    return pa.table({"text": lists, "price": price, "y": y})


def embedding(folder):
    pq.write_table(test := embedded(TEST_ROWS, seed=999), folder / "test.parquet")
    with pq.ParquetWriter(folder / "train.parquet", test.schema, use_dictionary=False) as writer:
        for seed in range(ROWS // WRITTEN_ROWS):
            writer.write_table(embedded(WRITTEN_ROWS, seed))
    with results.table(
        "embedding", "Under a limit of 4 GB", "fit, s", "peak GB", "score", "95% coverage"
    ) as add:
        paths = folder / "train.parquet", folder / "test.parquet"
        add(f"{NUMBERS} numbers", *in_new_process(timed_fit, RFMGPRegressor, "4GB", *paths, "rmse"))


def measured(n, seed):
    """The table and its true mean. The error bars are log-normal, and unrelated to the features."""
    rng = np.random.default_rng([3, seed])
    a, b, c = rng.uniform(-2, 2, (3, n))
    truth = np.sin(2 * a) * b + c**2 / 4
    sd = np.exp(rng.normal(-1, 1, n))
    return pa.table(
        {"a": a, "b": b, "c": c, "variance": sd**2, "y": truth + sd * rng.normal(size=n)}
    ), truth


def noise(_):
    with results.table(
        "known-noise", "rows", "noise_variance", "RMSE from the truth", "interval score", "coverage"
    ) as add:
        test, truth = measured(TEST_ROWS, seed=0)
        for n in 500, 20_000:
            for stated in None, "variance":
                model = RFMGPRegressor(features=["a", "b", "c"], random_state=0)
                report = model.fit(measured(n, seed=1)[0], "y", noise_variance=stated).evaluate(
                    test
                )
                error = np.sqrt(np.mean((model.predict(test) - truth) ** 2))
                add(
                    f"{n:,}",
                    "given" if stated else "ignored",
                    f"{error:.3f}",
                    f"{report.interval_score:.2f}",
                    f"{report.coverage:.3f}",
                )


def main():
    parts = {each.__name__: each for each in (classes, embedding, noise)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    warm_up()
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
