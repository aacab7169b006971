"""scalerfm beside a scaled LightGBM: the time of a fit, the RMSE and the 95% interval score.

The peer is what an expert would write for calibrated intervals. Bagged boosters give the mean, another
gives the size of their out-of-fold errors, and the ranks of held-out errors over that size give the
interval. Both sides get the same rows, the same categories and the same threads.
"""

import time
from dataclasses import dataclass

import lightgbm
import numpy as np
import torch

import datasets
from harness import header, parser_of, row
from rivals import TAILS, conformal, frames
from scalerfm import RFMGPRegressor
from scalerfm._reports.scoring import interval_score

TABLES = (datasets.TAXI, "houses", "concrete")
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


def timed(fit):
    """The result, and the seconds on the clock and of the processors."""
    start = np.array([time.perf_counter(), time.process_time()])
    result = fit()
    return result, np.array([time.perf_counter(), time.process_time()]) - start


def scores(y, mean, lower, upper):
    return np.array(
        [np.sqrt(np.mean((y - mean) ** 2)), interval_score(y, lower, upper, 0.95).mean()]
    )


def compare(data, name, seed, efforts):
    """For each effort, its two times, RMSE and interval score over the peer's."""
    train, test = datasets.load(data, name, seed=seed)
    codes = datasets.CODES.get(name, [])
    y, y_test = train["target"].to_numpy(), test["target"].to_numpy()
    x, x_test = frames(train, test, codes)
    x.columns = x_test.columns = range(x.shape[1])  # LightGBM refuses some characters in a name
    peer, seconds = timed(lambda: ScaledLightGBM(torch.get_num_threads(), seed).fit(x, y))
    theirs = np.r_[seconds, scores(y_test, *peer.predict(x_test))]

    def ours(effort):
        model = RFMGPRegressor(categorical_features=codes, effort=effort, random_state=seed)
        _, seconds = timed(lambda: model.fit(train, "target"))
        table = model.predict_table(test)
        predicted = (table[column].to_numpy() for column in ("mean", "lower", "upper"))
        return np.r_[seconds, scores(y_test, *predicted)]

    return [ours(effort) / theirs for effort in efforts]


def main():
    parser = parser_of(__doc__, None)
    parser.add_argument("--seeds", type=int, default=1, help="splits, whose ratios are averaged")
    parser.add_argument("--efforts", nargs="+", default=["balanced", "fast"])
    options = parser.parse_args()
    compare(options.data, "wine-quality", 0, options.efforts)  # which loads the compiled loops
    header("Over the scaled LightGBM", "Time", "Processor time", "RMSE", "Interval score")
    for name in options.only or TABLES:
        ratios = [
            compare(options.data, name, seed, options.efforts) for seed in range(options.seeds)
        ]
        for effort, own in zip(options.efforts, np.exp(np.log(ratios).mean(0)), strict=True):
            row(f"{name}, {effort}", *(f"{ratio:.2f}" for ratio in own))


if __name__ == "__main__":
    main()
