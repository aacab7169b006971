"""Log loss and 90% sets, beside LightGBM's and CatBoost's. The folder is that of the classes' tables.

The boosters stop early on scalerfm's tuning rows, and get their sets from its calibration rows.
"""

import time
import warnings

import numpy as np
import pyarrow.parquet as pq
import torch

import results
from harness import if_unchanged, parser_of
from rivals import QUICK_CATEGORIES, frames
from scalerfm import RFMGPClassifier
from scalerfm._setup import Plan

TABLES = ("adult", "electricity", "letter", "fars", "cover-rare", "cifar10-resnet18")
COVERAGE = 0.9
LARGE_ROWS = 50_000


def load(folder, name, seed):
    table = pq.read_table(folder / f"{name}.parquet")
    order = np.random.default_rng(seed).permutation(len(table))
    n_test = min(len(table) * 3 // 10, 50_000)
    return table.take(np.sort(order[n_test:])), table.take(order[:n_test])


def lightgbm(x, y, tuning, seed):
    from lightgbm import LGBMClassifier, early_stopping

    model = LGBMClassifier(
        n_estimators=3_000,
        learning_rate=0.05,
        num_leaves=127 if len(x) > LARGE_ROWS else 31,
        reg_lambda=1,  # without which a rare class makes it diverge
        random_state=seed,
        n_jobs=torch.get_num_threads(),
        verbose=-1,
    )
    return model.fit(x, y, eval_set=[tuning], callbacks=[early_stopping(50, verbose=False)])


def catboost(x, y, tuning, seed):
    from catboost import CatBoostClassifier

    large = len(x) > LARGE_ROWS
    model = CatBoostClassifier(
        iterations=1_000 if large else 2_000,
        learning_rate=0.15 if large else 0.1,
        cat_features=list(x.select_dtypes("category")),
        random_seed=seed,
        thread_count=torch.get_num_threads(),
        verbose=False,
        allow_writing_files=False,
        **(QUICK_CATEGORIES if large else {}),
    )
    return model.fit(x, y, eval_set=tuning, early_stopping_rounds=50)


def of_booster(fit, train, test, seed):
    """Log loss, the sets' coverage and size, and seconds."""
    with RFMGPClassifier(random_state=seed)._training(train, y="target") as (table, options, *_):
        split = Plan.of(table, options).split
    tunes, calibrates = (
        np.concatenate(list(table.batches.map(part))) for part in (split.tunes, split.calibrates)
    )
    classes, y = np.unique(train["target"], return_inverse=True)
    truth = np.arange(len(test)), classes.searchsorted(test["target"])
    x, x_test = frames(train, test, [])

    start = time.perf_counter()
    trains = ~tunes & ~calibrates
    model = fit(x[trains], y[trains], (x[tunes], y[tunes]), seed)
    held = model.predict_proba(x[calibrates])[np.arange(calibrates.sum()), y[calibrates]]
    seconds = time.perf_counter() - start
    p = model.predict_proba(x_test)
    sets = p >= np.sort(held)[int((len(held) + 1) * (1 - COVERAGE)) - 1]
    sets[np.arange(len(p)), p.argmax(1)] = True  # as in scalerfm's
    return -np.log(p[truth].clip(1e-15)).mean(), sets[truth].mean(), sets.sum(1).mean(), seconds


def of_scalerfm(train, test, seed):
    """The same, and then the least coverage of a class with 100 test rows, under by="class"."""
    start = time.perf_counter()
    model = RFMGPClassifier(n_jobs=torch.get_num_threads(), random_state=seed).fit(train, "target")
    seconds = time.perf_counter() - start
    report = model.evaluate(test, coverage=COVERAGE)
    truth = np.asarray(test["target"])[:, None] == model.classes_
    covered = (model.predict_set(test, COVERAGE, by="class") & truth).sum(0) / truth.sum(0).clip(1)
    own = covered[truth.sum(0) >= 100]
    return report.log_loss, report.coverage, report.set_size, seconds, own.min(), own.max()


def main():
    parser = parser_of(__doc__, TABLES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # of the rare classes, which are meant
    with results.table(
        if_unchanged("classes", parser, options),
        "",
        *("Log loss", "LightGBM's", "CatBoost's", "Ratio"),
        *("Fit, s", "LightGBM's, s", "CatBoost's, s"),
        *("Coverage", "By class", "Set size"),
        *("The better booster's coverage", "Its set size"),
    ) as add:
        ratios = []
        for name in options.only:
            tables = load(options.data, name, options.seed)
            loss, coverage, size, seconds, least, most = of_scalerfm(*tables, options.seed)
            peers = [of_booster(fit, *tables, options.seed) for fit in (lightgbm, catboost)]
            best_loss, best_coverage, best_size, _ = min(peers)
            ratios.append(loss / best_loss)
            add(
                name,
                *(f"{each:.4f}" for each in (loss, peers[0][0], peers[1][0])),
                f"{ratios[-1]:.3f}",
                *(f"{each:.0f}" for each in (seconds, peers[0][3], peers[1][3])),
                f"{coverage:.3f}",
                f"{least:.2f} to {most:.2f}",
                f"{size:.3f}",
                f"{best_coverage:.3f}",
                f"{best_size:.3f}",
            )
        add("Geometric mean", "", "", "", f"{np.exp(np.log(ratios).mean()):.3f}", *[""] * 8)


if __name__ == "__main__":
    main()
