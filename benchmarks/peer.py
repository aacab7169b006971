"""scalerfm beside a scaled LightGBM: the time of a fit, the RMSE and the 95% interval score.

The peer is what an expert would write for calibrated intervals. Bagged boosters give the mean, another
gives the size of their out-of-fold errors, and the ranks of held-out errors over that size give the
interval. Both sides get the same rows, the same categories and the same threads.
"""

import time
import warnings
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import joblib
import lightgbm
import numpy as np

import datasets
from harness import parser_of, warm_up
from results import table
from rivals import TAILS, conformal, frames
from scalerfm import RFMGPRegressor
from scalerfm._reports.scoring import interval_score

TABLES = {datasets.TAXI: "taxi", "houses": "houses", "concrete": "concrete"}
HEADLINES = {  # for the README
    datasets.TAXI: "New York taxi trips",
    "beijing-pm25": "Beijing air quality",
    "houses": "House prices",
    "concrete": "Concrete strength",
}
FOLDS = 4
BAGGED_ROWS = 500_000  # beyond which one booster is as good as four, and one fold is held out
MOST_FOLD_ROWS = 100_000  # of that fold
MOST_STOPPING_ROWS = 20_000
MOST_CALIBRATION_ROWS = 50_000  # as scalerfm's default


@dataclass
class ScaledLightGBM:
    threads: int
    seed: int

    def fit(self, x, y):
        self.is_large = len(y) > datasets.LARGE_ROWS
        shuffled = np.random.default_rng(self.seed).permutation(len(y))
        n_calibrating = min(len(y) // 10, MOST_CALIBRATION_ROWS)
        calibrating, learning = shuffled[:n_calibrating], shuffled[n_calibrating:]

        left_out, means = self._fit_means(x, y, learning)
        self._fit_size(x.iloc[left_out].assign(mean=means), np.abs(y[left_out] - means), y.std())
        mean, size = self._mean_and_size(x.iloc[calibrating])
        self.multiples = conformal((y[calibrating] - mean) / size, np.array(TAILS))
        return self

    def predict(self, x):
        """The mean, and the ends of the interval."""
        mean, size = self._mean_and_size(x)
        lower, upper = mean + self.multiples[:, None] * size
        return mean, lower, upper

    def _fit_means(self, x, y, rows):
        """Returns the rows that some booster left out, and its predictions of them."""
        is_bagged = len(y) <= BAGGED_ROWS
        folds = np.array_split(rows, FOLDS) if is_bagged else [rows[:MOST_FOLD_ROWS]]
        settings = {"objective": "l2", "num_leaves": 127 if self.is_large else 31}
        self.boosters = [
            self._boost(settings, x, y, np.setdiff1d(rows, fold), fold[:MOST_STOPPING_ROWS])
            for fold in folds
        ]
        pairs = zip(self.boosters, folds, strict=True)
        means = [booster.predict(x.iloc[fold], num_threads=self.threads) for booster, fold in pairs]
        return np.concatenate(folds), np.concatenate(means)

    def _fit_size(self, x, errors, target_sd):
        """The gamma objective has a log link, and needs errors above zero."""
        settings = {"objective": "gamma", "num_leaves": 15, "min_data_in_leaf": 50}
        places = np.arange(len(errors))
        stops = places % 5 == 0
        sizes = errors + target_sd / 1_000
        self.sizer = self._boost(settings, x, sizes, places[~stops], places[stops])

    def _mean_and_size(self, x):
        mean = np.mean([each.predict(x, num_threads=self.threads) for each in self.boosters], 0)
        return mean, self.sizer.predict(x.assign(mean=mean), num_threads=self.threads)

    def _boost(self, settings, x, y, training, stopping):
        shared = {
            "learning_rate": 0.1 if self.is_large else 0.05,
            "num_threads": self.threads,
            "seed": self.seed,
            "verbose": -1,
        }
        data = lightgbm.Dataset(x.iloc[training], y[training])
        watched = lightgbm.Dataset(x.iloc[stopping], y[stopping], reference=data)
        patience = lightgbm.early_stopping(30, verbose=False)
        return lightgbm.train(shared | settings, data, 1_000, [watched], callbacks=[patience])


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    rmse: float
    interval_score: float
    coverage: float

    @classmethod
    def of(cls, fit, predict, y):
        """``predict`` takes what ``fit`` returns, and gives the mean and the interval's ends."""
        start, cpu_start = time.perf_counter(), time.process_time()
        model = fit()
        seconds = time.perf_counter() - start, time.process_time() - cpu_start
        mean, lower, upper = predict(model)
        rmse = np.sqrt(np.mean((y - mean) ** 2))
        score = interval_score(y, lower, upper, 0.95).mean()
        return cls(*seconds, rmse, score, np.mean((lower <= y) & (y <= upper)))


def runs_on_split(data, name, seed, efforts, threads):
    """The peer's, and then one for each effort."""
    train, test = datasets.load(data, name, seed=seed)
    codes = datasets.CODES.get(name, [])
    y, y_test = train["target"].to_numpy(), test["target"].to_numpy()
    x, x_test = frames(train, test, codes)
    x.columns = x_test.columns = range(x.shape[1])  # LightGBM refuses some characters in a name
    fit_peer = partial(ScaledLightGBM(threads, seed).fit, x, y)

    def predict(model):
        predicted = model.predict_table(test)
        return (predicted[column].to_numpy() for column in ("mean", "lower", "upper"))

    def ours(effort):
        options = {"effort": effort, "n_jobs": threads, "random_state": seed}
        model = RFMGPRegressor(categorical_features=codes, **options)
        return Run.of(partial(model.fit, train, "target"), predict, y_test)

    return [Run.of(fit_peer, lambda peer: peer.predict(x_test), y_test), *map(ours, efforts)]


def mean_runs(data, name, efforts, threads):
    """Over three splits, or one of a large table."""
    seeds = range(1 if datasets.sizes(data)[name] > datasets.LARGE_ROWS else 3)
    with warnings.catch_warnings(action="ignore"):
        by_seed = [runs_on_split(data, name, seed, efforts, threads) for seed in seeds]
    return [Run(*means) for means in np.mean(by_seed, 0)]


def speed(data):
    """On every core."""
    columns = "Fit, s", "Over the peer's", "RMSE", "Interval score", "Coverage"
    labels = "scaled LightGBM", "scalerfm", 'scalerfm, `effort="fast"`'
    with table("peer-speed", "", *columns) as add:
        for name, shown in TABLES.items():
            runs = mean_runs(data, name, ["balanced", "fast"], joblib.cpu_count())
            for label, run in zip(labels, runs, strict=True):
                times = f"{run.seconds:.1f}", f"{run.seconds / runs[0].seconds:.2f}"
                scores = f"{run.rmse:#.3g}", f"{run.interval_score:#.3g}", f"{run.coverage:.3f}"
                add(f"{shown}: {label}", *times, *scores)


def tables(data):
    """On one thread each."""
    columns = (
        "Interval score",
        "Over the peer's",
        "RMSE over the peer's",
        "CPU time over the peer's",
    )
    all_ratios = {}
    sizes = datasets.sizes(data)
    with table("peer-tables", "", "Rows", *columns, "Coverage") as add:
        for name, n_rows in reversed(sizes.items()):
            peer, own = mean_runs(data, name, ["balanced"], threads=1)
            over = Run(*np.divide(own, peer))
            ratios = all_ratios[name] = [over.interval_score, over.rmse, over.cpu_seconds]
            cells = f"{own.interval_score:.4g}", *(f"{each:.2f}" for each in ratios)
            add(name, f"{n_rows:,}", *cells, f"{own.coverage:.3f}")
        medians = [f"{each:.2f}" for each in np.median(list(all_ratios.values()), 0)]
        add("Median", "", "", *medians, "")

    columns = "Over the peer's, on one thread", "Rows", "Interval score", "RMSE", "CPU time"
    with table("headline", *columns) as add:
        for name, shown in HEADLINES.items():
            add(shown, f"{sizes[name]:,}", *(f"{each:.2f}" for each in all_ratios[name]))
        add(f"The median of {len(sizes)} tables", "", *medians)


def main():
    parts = {part.__name__: part for part in (speed, tables)}
    options = parser_of(__doc__, list(parts)).parse_args()
    warm_up()
    for name in options.only:
        parts[name](options.data)


if __name__ == "__main__":
    main()
