"""Whole fits beside the peers, and the speed of prediction.

Each fit runs in a fresh process, from the Parquet file to a calibrated model, so its peak memory is its own.
"""

import importlib.util
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.base import clone

import datasets
from harness import header, in_new_process, parser_of, peak_gigabytes, row, warm_up

CODES = datasets.CODES[datasets.TAXI]
PACKAGES = {"SVGP": "gpytorch"}  # where it is not the peer's name


def ours(folder, codes, name="train"):
    from scalerfm import RFMGPRegressor

    start = time.perf_counter()
    model = RFMGPRegressor(categorical_features=codes, random_state=0).fit(folder / name, "target")
    seconds, report = time.perf_counter() - start, model.evaluate(folder / "test")
    scores = {"seconds": seconds, "peak": peak_gigabytes()} | report.to_dict()
    if name == "train" and codes != "auto":
        model.save(folder / "model")
    return scores


def theirs(folder, codes, method):
    import rivals
    from scalerfm import RFMGPRegressor

    importlib.import_module(PACKAGES.get(method, method.lower()))  # imports are timed for nobody
    start = time.perf_counter()
    train, test = pq.read_table(folder / "train"), pq.read_table(folder / "test")
    reading, splits = time.perf_counter() - start, RFMGPRegressor(categorical_features=codes, random_state=0)
    scores = rivals.run(method, splits, train, test, codes)
    return scores | {"seconds": reading + scores["seconds"], "peak": peak_gigabytes()}


def compare(folder, codes, peers, variants=()):
    """Peers that are not installed are left out."""
    runs = {"scalerfm": partial(ours, folder, codes), **dict(variants)}
    runs |= {
        peer: partial(theirs, folder, codes, peer)
        for peer in peers
        if importlib.util.find_spec(PACKAGES.get(peer, peer.lower()))
    }
    header("", "fit, s", "times scalerfm's", "peak GB", "RMSE", "95% coverage", "interval score")
    results = {}
    for label, run in runs.items():
        scores = results[label] = in_new_process(run)
        costs = f"{scores['seconds']:.1f}", f"{scores['seconds'] / results['scalerfm']['seconds']:.2f}"
        quality = f"{scores['rmse']:.4g}", f"{scores['coverage']:.3f}", f"{scores['interval_score']:.4g}"
        row(label, *costs, f"{scores['peak']:.2f}", *quality)
    return {label: scores for label, scores in results.items() if label not in dict(variants)}


def taxi(data, folder):
    train = write(data, folder, datasets.TAXI)
    odd = pq.read_table(data / f"{datasets.TAXI}.parquet", filters=~datasets.ORDINARY_TRIP)
    pq.write_table(pa.concat_tables([train, odd]), folder / "raw")
    variants = {
        "scalerfm, codes left as numbers": partial(ours, folder, "auto"),
        "the same, with every trip that the filter drops": partial(ours, folder, "auto", "raw"),
    }
    results = compare(folder, CODES, ["LightGBM", "CatBoost", "SVGP"], variants)
    in_new_process(prediction, folder)
    return results


def california(data, folder):
    write(data, folder, "california")
    return compare(folder, [], ["LightGBM", "CatBoost", "xRFM", "GPBoost"])


def small(data, _):
    """All 1,030 rows of concrete, in a warm process. The better of two tries."""
    from ngboost import NGBRegressor

    from scalerfm import RFMGPRegressor

    frame = pq.read_table(data / "concrete.parquet").to_pandas()
    x, y = frame.drop(columns="target").to_numpy(), frame["target"].to_numpy()
    header("", "fit, s")
    for label, model in {
        "scalerfm": RFMGPRegressor(random_state=0),
        "NGBoost, one uncalibrated fit with its defaults": NGBRegressor(random_state=0, verbose=False),
    }.items():
        tries = timeit.repeat(lambda model=model: clone(model).fit(x, y), number=1, repeat=2)
        row(label, f"{min(tries):.1f}")


def prediction(folder):
    """In bulk, from Parquet to Parquet; for one row, the median over 300 rows. The best of three tries."""
    import scalerfm

    model, test = scalerfm.load(folder / "model"), pq.read_table(folder / "test").drop_columns("target")

    def bulk(threads):
        start = time.perf_counter()
        model.set_params(n_jobs=threads).predict_parquet(folder / "test", folder / "out.parquet", overwrite=True)
        return len(test) / (time.perf_counter() - start)

    def one_row(call, rows):
        return 1e3 * np.median([timeit.timeit(lambda each=each: call(each), number=1) for each in rows])

    one, two = np.max([(bulk(1), bulk(2)) for _ in range(3)], 0)
    header("mean, std and interval", "1 thread", "2 threads", "ratio")
    row("rows a second", f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}")
    header("one row, ms", "Arrow", "pandas")
    tables = [test.slice(place, 1) for place in range(300)]
    kinds = tables, [table.to_pandas() for table in tables]
    for label, call in {
        "`predict_table`": model.predict_table,
        "`predict_interval`": model.predict_interval,
    }.items():
        row(label, *(f"{min(one_row(call, rows) for _ in range(3)):.1f}" for rows in kinds))


def write(data, folder, name):
    train, test = datasets.load(data, name, most_test_rows=None)
    pq.write_table(train, folder / "train")
    pq.write_table(test, folder / "test")
    return train


def draw(results, picture):
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure((4.5 * len(results), 3.6), layout="constrained")
    for ax, (table, runs) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for label, scores in runs.items():
            point = scores["seconds"], scores["interval_score"]
            ax.plot(*point, "o", color="C3" if label == "scalerfm" else "C0")
            ax.annotate(
                label, point, xytext=(0, -14 if label == "CatBoost" else 6), textcoords="offset points", ha="center"
            )
        ax.set(title=table, xscale="log", xlabel="seconds to fit and calibrate", ylabel="95% interval score")
        ax.margins(0.15)
        ax.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        ax.xaxis.set_major_formatter("{x:g}")
    figure.savefig(picture, dpi=110)


def main():
    parts = {part.__name__: part for part in (taxi, california, small)}
    parser = parser_of(__doc__, parts)
    parser.add_argument("--picture", type=Path, default=Path("docs/quality-and-time.png"))
    options = parser.parse_args()
    warm_up()
    results = {}
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = parts[name](options.data, Path(folder))
    if drawn := {name: runs for name, runs in results.items() if runs}:
        draw(drawn, options.picture)


if __name__ == "__main__":
    main()
