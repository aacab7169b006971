"""Whole fits beside the peers, and the speed of prediction.

Each fit runs in a fresh process, from the Parquet file to a calibrated model, so its peak memory is
its own.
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
EFFORTS = ("fast", "balanced", "best")
PACKAGES = {"SVGP": "gpytorch"}  # where it is not the peer's name
LABEL_OFFSETS = dict.fromkeys(EFFORTS, (0, -14)) | {"LightGBM": (32, -3)}  # in points


def package_of(peer):
    return PACKAGES.get(peer, peer.lower())


def ours(folder, codes, name="train", effort="balanced"):
    from scalerfm import RFMGPRegressor

    start = time.perf_counter()
    model = RFMGPRegressor(categorical_features=codes, effort=effort, random_state=0)
    model.fit(folder / name, "target")
    seconds = time.perf_counter() - start
    report = model.evaluate(folder / "test")
    scores = {"seconds": seconds, "peak": peak_gigabytes()} | report.to_dict()
    if name == "train" and codes != "auto" and effort == "balanced":
        model.save(folder / "model")
    return scores


def theirs(folder, codes, method):
    import rivals
    from scalerfm import RFMGPRegressor

    importlib.import_module(package_of(method))  # imports are timed for nobody
    start = time.perf_counter()
    train = pq.read_table(folder / "train")
    test = pq.read_table(folder / "test")
    reading = time.perf_counter() - start
    estimator = RFMGPRegressor(categorical_features=codes, random_state=0)  # for its splits
    scores = rivals.run(method, estimator, train, test, codes)
    return scores | {"seconds": reading + scores["seconds"], "peak": peak_gigabytes()}


def compare(folder, codes, peers, variants=()):
    """Peers that are not installed are left out."""
    runs = {effort: partial(ours, folder, codes, effort=effort) for effort in EFFORTS}
    runs |= dict(variants)
    installed = [peer for peer in peers if importlib.util.find_spec(package_of(peer))]
    runs |= {peer: partial(theirs, folder, codes, peer) for peer in installed}
    header("", "fit, s", "peak GB", "RMSE", "95% coverage", "interval score")
    results = {}
    for label, run in runs.items():
        scores = results[label] = in_new_process(run)
        row(
            label,
            f"{scores['seconds']:.1f}",
            f"{scores['peak']:.2f}",
            f"{scores['rmse']:.4g}",
            f"{scores['coverage']:.3f}",
            f"{scores['interval_score']:.4g}",
        )
    return {label: scores for label, scores in results.items() if label not in dict(variants)}


def taxi(data, folder):
    train = write(data, folder, datasets.TAXI)
    odd = pq.read_table(data / f"{datasets.TAXI}.parquet", filters=~datasets.ORDINARY_TRIP)
    pq.write_table(pa.concat_tables([train, odd]), folder / "raw")
    variants = {
        "balanced, codes left as numbers": partial(ours, folder, "auto"),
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
    x = frame.drop(columns="target").to_numpy()
    y = frame["target"].to_numpy()
    ngboost = NGBRegressor(random_state=0, verbose=False)
    models = {
        "scalerfm": RFMGPRegressor(random_state=0),
        "NGBoost, one uncalibrated fit with its defaults": ngboost,
    }
    header("", "fit, s")
    for label, model in models.items():
        tries = timeit.repeat(lambda model=model: clone(model).fit(x, y), number=1, repeat=2)
        row(label, f"{min(tries):.1f}")


def prediction(folder):
    """The best of three tries: in bulk, from Parquet to Parquet; for one row, the median of 300."""
    import scalerfm

    model = scalerfm.load(folder / "model")
    test = pq.read_table(folder / "test").drop_columns("target")

    def bulk(threads):
        start = time.perf_counter()
        model.set_params(n_jobs=threads)
        model.predict_parquet(folder / "test", folder / "out.parquet", overwrite=True)
        return len(test) / (time.perf_counter() - start)

    def one_row(call, rows):
        seconds = [timeit.timeit(partial(call, each), number=1) for each in rows]
        return 1e3 * np.median(seconds)

    one, two = np.max([(bulk(1), bulk(2)) for _ in range(3)], 0)
    header("mean, std and interval", "1 thread", "2 threads", "ratio")
    row("rows a second", f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}")
    header("one row, ms", "Arrow", "pandas")
    tables = [test.slice(place, 1) for place in range(300)]
    frames = [table.to_pandas() for table in tables]
    calls = {"`predict_table`": model.predict_table, "`predict_interval`": model.predict_interval}
    for label, call in calls.items():
        best = [min(one_row(call, rows) for _ in range(3)) for rows in (tables, frames)]
        row(label, *(f"{milliseconds:.1f}" for milliseconds in best))


def write(data, folder, name):
    train, test = datasets.load(data, name, most_test_rows=None)
    pq.write_table(train, folder / "train")
    pq.write_table(test, folder / "test")
    return train


def draw(results, picture):
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure((4.5 * len(results), 3.6), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for ax, (table, runs) in zip(panels, results.items(), strict=True):
        for label, scores in runs.items():
            point = scores["seconds"], scores["interval_score"]
            ax.plot(*point, "o", color="C3" if label in EFFORTS else "C0")
            offset = LABEL_OFFSETS.get(label, (0, 6))
            ax.annotate(label, point, xytext=offset, textcoords="offset points", ha="center")
        own = [(runs[effort]["seconds"], runs[effort]["interval_score"]) for effort in EFFORTS]
        ax.plot(*zip(*own, strict=True), color="C3", label="scalerfm, by effort")
        ax.legend(frameon=False)
        ax.set(title=table, xscale="log")
        ax.set(xlabel="seconds to fit and calibrate", ylabel="95% interval score")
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
