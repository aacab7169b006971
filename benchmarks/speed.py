"""Whole fits beside the peers.

Each fit runs in a fresh process, from the Parquet file to a calibrated model, so its peak memory is
its own.
"""

import importlib.util
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import datasets
import results
from harness import in_new_process, parser_of, peak_gigabytes, warm_up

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
    return {"seconds": seconds, "peak": peak_gigabytes()} | report.to_dict()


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


def compare(name, folder, codes, peers, variants=()):
    """Peers that are not installed are left out."""
    runs = {effort: partial(ours, folder, codes, effort=effort) for effort in EFFORTS}
    runs |= dict(variants)
    installed = [peer for peer in peers if importlib.util.find_spec(package_of(peer))]
    runs |= {peer: partial(theirs, folder, codes, peer) for peer in installed}
    with results.table(
        name, "", "fit, s", "peak GB", "RMSE", "95% coverage", "interval score"
    ) as add:
        scored = {}
        for label, run in runs.items():
            scores = scored[label] = in_new_process(run)
            add(
                f'`"{label}"`' if label in EFFORTS else label,
                f"{scores['seconds']:.1f}",
                f"{scores['peak']:.2f}",
                f"{scores['rmse']:.4g}",
                f"{scores['coverage']:.3f}",
                f"{scores['interval_score']:.4g}",
            )
    return {label: scores for label, scores in scored.items() if label not in dict(variants)}


def taxi(data, folder):
    train = write(data, folder, datasets.TAXI)
    odd = pq.read_table(data / f"{datasets.TAXI}.parquet", filters=~datasets.ORDINARY_TRIP)
    pq.write_table(pa.concat_tables([train, odd]), folder / "raw")
    variants = {
        '`"balanced"`, codes left as numbers': partial(ours, folder, "auto"),
        "The same, with every trip that the filter drops": partial(ours, folder, "auto", "raw"),
    }
    return compare("taxi-fits", folder, CODES, ["LightGBM", "CatBoost", "SVGP"], variants)


def california(data, folder):
    write(data, folder, "california")
    return compare("california-fits", folder, [], ["LightGBM", "CatBoost", "xRFM", "GPBoost"])


def write(data, folder, name):
    train, test = datasets.load(data, name, most_test_rows=None)
    pq.write_table(train, folder / "train")
    pq.write_table(test, folder / "test")
    return train


def draw(scored, picture):
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure((4.5 * len(scored), 3.6), layout="constrained")
    panels = figure.subplots(1, len(scored), squeeze=False)[0]
    for ax, (table, runs) in zip(panels, scored.items(), strict=True):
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
    parts = {part.__name__: part for part in (taxi, california)}
    parser = parser_of(__doc__, parts)
    parser.add_argument("--picture", type=Path, default=Path("docs/quality-and-time.png"))
    options = parser.parse_args()
    warm_up()
    scored = {}
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            scored[name] = parts[name](options.data, Path(folder))
    if drawn := {name: runs for name, runs in scored.items() if runs}:
        draw(drawn, options.picture)


if __name__ == "__main__":
    main()
