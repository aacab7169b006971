"""95% intervals over a stream: of a frozen model, of one that is updated, and of one that observes."""

import copy
import warnings

import numpy as np
import pyarrow as pa

import datasets
import results
from harness import if_unchanged, parser_of
from scalerfm import RFMGPRegressor

TABLES = ("beijing-pm25", "noaa-tmax", "nycflights13")
CALLS = 40


def generated(seed):
    """3,000 rows to fit, then 2,000 like them, 2,000 after a jump, and 2,000 five times as noisy."""
    rng = np.random.default_rng(seed)
    place = np.arange(9_000)
    a, b, c = rng.uniform(-2, 2, (3, len(place)))
    noise = np.where(place < 7_000, 0.2, 1.0) * rng.normal(size=len(place))
    target = np.sin(2 * a) + b / 2 + 2 * (place >= 5_000) + noise
    table = pa.table({"a": a, "b": b, "c": c, "target": target})
    return table[:3_000], table[3_000:]


def calls_in_time(stream, order_by):
    """Of about equal rows. Rows of one time come together."""
    stream = stream.sort_by([(name, "ascending") for name in order_by])
    changes = [np.diff(stream[name].to_numpy()).astype(bool) for name in order_by]
    firsts = 1 + np.flatnonzero(np.any(changes, axis=0))
    cuts = firsts[firsts.searchsorted(np.arange(1, CALLS) * len(stream) / CALLS)]
    return [stream[a:b] for a, b in zip([0, *cuts], [*cuts, len(stream)], strict=True) if a < b]


def compare(fitted, calls):
    cells = []
    for method in None, "update", "observe":
        model = copy.copy(fitted)
        scores = []
        for rows in calls:
            report = model.evaluate(rows)
            scores.append((report.coverage, report.interval_score))
            if method:
                getattr(model, method)(rows)
        coverage, score = np.average(scores, axis=0, weights=list(map(len, calls)))
        cells.append(f"{coverage:.3f}, {score:.4g}")
    return f"{np.mean(list(map(len, calls))):,.0f}", *cells


def main():
    parser = parser_of(__doc__, ["generated", *TABLES])
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # of the drift that is being measured
    with results.table(
        if_unchanged("drift", parser, options),
        "Stream",
        "Rows a call",
        "Frozen",
        "`update`",
        "`observe`",
    ) as add:
        for name in options.only:
            if name == "generated":
                train, stream = generated(seed=1)
                model = RFMGPRegressor(random_state=0).fit(train, "target")
                for size in 20, 50, 200:
                    calls = [stream[at : at + size] for at in range(0, len(stream), size)]
                    add(name, *compare(model, calls))
            else:
                order_by = datasets.TIME[name]
                train, stream = datasets.load(options.data, name, "forward", most_test_rows=None)
                model = RFMGPRegressor(order_by=order_by, random_state=0).fit(train, "target")
                add(name, *compare(model, calls_in_time(stream, order_by)))


if __name__ == "__main__":
    main()
