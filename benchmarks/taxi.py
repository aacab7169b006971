"""The taxi task, from Parquet to calibrated intervals, beside CatBoost; and the speed of `kernel_matmul`.

Each fit runs in a fresh process, so its time includes reading the file and its peak memory is its own.
"""

import argparse
import functools
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import datasets
from harness import in_new_process, peak_gigabytes, warm_up

CODES = datasets.CODES[datasets.TAXI]


def ours(folder, codes, name="train"):
    from scalerfm import RFMGPRegressor

    start = time.perf_counter()
    model = RFMGPRegressor(categorical_features=codes, random_state=0).fit(folder / f"{name}.parquet", "target")
    seconds, report = time.perf_counter() - start, model.evaluate(folder / "test.parquet")
    return seconds, peak_gigabytes(), report.rmse, report.coverage, report.width, report.interval_score


def catboost(folder, codes):
    """1,000 trees with native categories, conformally scaled on 50,000 rows."""
    from catboost import CatBoostRegressor

    import rivals
    from tables import conformal, interval_score

    start = time.perf_counter()
    train, test = (pq.read_table(folder / f"{part}.parquet") for part in ("train", "test"))
    (x, x_test), y, y_test = (rivals.frames(train, test, codes), train["target"].to_numpy(), test["target"].to_numpy())
    held = np.random.default_rng(0).permutation(len(y)) < 50_000
    model = CatBoostRegressor(
        loss_function="RMSEWithUncertainty", iterations=1_000, verbose=False, allow_writing_files=False
    )
    model.set_params(**rivals.QUICK_CATEGORIES)
    model.fit(x[~held], y[~held], cat_features=list(x.select_dtypes("category")))
    mean, variance = model.predict(x[held]).T
    tails = conformal((y[held] - mean) / np.sqrt(variance), np.array([0.025, 0.975]))
    seconds, (mean, variance) = time.perf_counter() - start, model.predict(x_test).T
    lower, upper = mean + np.sqrt(variance) * tails[:, None]
    scores = (lower <= y_test) & (y_test <= upper), upper - lower, interval_score(y_test, lower, upper, 0.95)
    return seconds, peak_gigabytes(), np.sqrt(np.mean((y_test - mean) ** 2)), *map(np.mean, scores)


def products():
    import torch

    from scalerfm_solvers import kernel_matmul

    def rates(d):
        x, z, v = torch.randn(40_000, d) / d**0.5, torch.randn(4_096, d) / d**0.5, torch.randn(4_096, 1)

        def blocks(rows):
            return lambda: torch.cat([torch.exp(-torch.cdist(block, z)) @ v for block in x.split(rows)])

        calls = [lambda: kernel_matmul(x, z, v), *map(blocks, (64, 256, 1_024, 4_096))]
        fused, *plain = (len(x) * len(z) / min(timeit.repeat(call, number=1, repeat=4)) / 1e9 for call in calls)
        return fused, max(plain)

    print("| columns | `kernel_matmul` | torch, at its best block size | ratio |\n|--:|--:|--:|--:|")
    for d in (8, 32, 96):
        fused, plain = rates(d)
        print(f"| {d} | {fused:.2f} | {plain:.2f} | {fused / plain:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of tables")
    folder = parser.parse_args().data

    with tempfile.TemporaryDirectory() as name:
        in_new_process(warm_up)
        in_new_process(products)
        train, test = datasets.load(folder, datasets.TAXI, most_test_rows=None)
        odd = pq.read_table(folder / f"{datasets.TAXI}.parquet", filters=~datasets.ORDINARY_TRIP)
        for part, table in {"train": train, "test": test, "raw": pa.concat_tables([train, odd])}.items():
            pq.write_table(table, Path(name) / f"{part}.parquet")
        print("\n| | fit, s | peak GB | RMSE | 95% coverage | width | interval score |\n|---|" + "--:|" * 6)
        for label, fit, codes in [
            ("scalerfm", ours, CODES),
            ("scalerfm, codes left as numbers", ours, "auto"),
            ("the same, with every trip that the filter drops", functools.partial(ours, name="raw"), "auto"),
            ("CatBoost", catboost, CODES),
        ]:
            row = "| {} | {:.0f} | {:.2f} | {:.2f} | {:.3f} | {:.1f} | {:.1f} |"
            print(row.format(label, *in_new_process(fit, Path(name), codes)), flush=True)


if __name__ == "__main__":
    main()
