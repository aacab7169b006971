"""The tables of docs/comparisons.md, from the runs of tables.py.

Each part's function takes a frame with a row for each of its runs, and the folder of tables.
"""

import numpy as np
import pandas as pd
from scipy.stats import betabinom

import results
from datasets import NOISY

COVERAGES = (0.5, 0.8, 0.9, 0.95, 0.99)  # the levels that are checked: arbitrary
BOOSTERS = ["CatBoost", "LightGBM"]
TUNED_PEERS = ["tuned LightGBM", "RealMLP"]
EFFORTS = {"fast": '`"fast"`', "scalerfm": '`"balanced"`', "best": '`"best"`'}


def against_boosters(runs, folder):
    """The ratios are of geometric means over the seeds."""
    small_peers = ["NGBoost", "GPyTorch"]
    scores = means(runs, "interval_score", ["scalerfm", *BOOSTERS, *small_peers, "Linear"])
    logarithms = runs.assign(interval_score=np.log(runs.interval_score))
    typical = np.exp(means(logarithms, "interval_score", ["scalerfm", "fast", *BOOSTERS]))
    ratios = typical[["scalerfm", "fast"]].div(typical[BOOSTERS].min(axis=1), axis=0)
    ratios = ratios.rename(columns={"scalerfm": "ratio"})
    spread = range_over_splits(runs, BOOSTERS)
    coverage = means(runs, "coverage", ["scalerfm"]).rename(columns={"scalerfm": "coverage"})
    all_ratios = ratios.join(spread)[["ratio", "least", "most", "fast"]]
    publish("tables-score", as_text(scores), as_text(all_ratios, ".2f"), as_text(coverage, ".3f"))
    publish("tables-ratios", as_text(headlines(ratios, runs), ".2f"))
    publish("tables-rmse", as_text(means(runs, "rmse", ["scalerfm", *BOOSTERS, *small_peers])))
    publish("tables-crps", as_text(means(runs, "crps", ["scalerfm", "CatBoost", *small_peers])))
    against_paper(runs, pd.read_csv(folder / "paper.csv", index_col="table"))
    coverage_checks(runs[runs.method.isin(EFFORTS)])


def headlines(ratios, runs):
    rows = (runs.rows + runs.test_rows).groupby(runs.table).first()[ratios.index]
    noisy = ratios.index.isin(NOISY)
    long = ratios[(rows >= 5_000) & ~noisy]
    lines = {
        f"{len(long)} tables of 5,000 rows or more, median": long.median(),
        "The worst of them": long.max(),
        f"{noisy.sum()} noisy tables, geometric mean": np.exp(np.log(ratios[noisy]).mean()),
        "The worst noisy table": ratios[noisy].max(),
    }
    return pd.DataFrame(lines).T


def against_paper(runs, paper):
    nll = means(runs, "nll", ["scalerfm", "CatBoost", "NGBoost", "GPyTorch", "paper recipe"])
    nll["paper: GP-RFM"] = paper.gp_rfm_nll
    nll["paper: CatBoost"] = paper.catboost_nll
    publish("tables-nll", as_text(nll, ".3f"))
    wins = nll.scalerfm < nll[["paper: GP-RFM", "paper: CatBoost"]].min(axis=1)
    gap = (nll["paper recipe"] - nll["paper: GP-RFM"]).max()
    print(f"\nBelow both published figures on {wins.sum()} of {len(paper)}.", end=" ")
    print(f"The recipe's worst gap is {gap:+.3f}.")


def against_tuned_peers(runs, _):
    def by_method(score):
        return means(runs, score, [*EFFORTS, *TUNED_PEERS]).rename(columns=EFFORTS)

    spread = range_over_splits(runs, TUNED_PEERS)
    publish("harder-score", as_text(by_method("interval_score")), as_text(spread, ".2f"))
    publish("harder-rmse", as_text(by_method("rmse")))
    publish("harder-seconds", as_text(by_method("seconds"), ".0f"))
    coverage_checks(runs[runs.method == "best"])


def future(runs, _):
    methods = ["scalerfm", *BOOSTERS]
    publish("future-interval-score", as_text(means(runs, "interval_score", methods)))
    publish("future-coverage", as_text(means(runs, "coverage", methods), ".3f"))
    publish("future-rmse", as_text(means(runs, "rmse", methods)))


def ablation(runs, _):
    scores = means(runs, "interval_score", runs.method.unique())
    ratios = scores.drop(columns="scalerfm").div(scores.scalerfm, axis=0)
    publish("ablation", as_text(ratios.T, ".2f"))


def sharpness(runs, _):
    methods = ["scaled", "sharp-gp"]
    widths = means(runs, "width", methods).add_suffix(" width")
    coverages = means(runs, "coverage", methods).add_suffix(" coverage")
    publish("sharp-tables", as_text(widths), as_text(coverages, ".3f"))


def means(runs, score, methods):
    """Tables by methods, averaged over the seeds."""
    # With sort=False, unstack would shuffle the values.
    table = runs.groupby(["table", "method"])[score].mean().unstack()
    return table.reindex(index=runs.table.unique(), columns=methods)


def range_over_splits(runs, peers):
    """Of the default's interval score, over that of the peer that is best on the split. One split has none."""
    scores = runs.pivot_table("interval_score", ["table", "seed"], "method")
    ratios = (scores.scalerfm / scores[peers].min(axis=1)).dropna().groupby("table")
    return ratios.agg(least="min", most="max").where(ratios.size() > 1, axis="index")


def coverage_checks(runs):
    """List the coverages that chance does not explain, at 5% over all the checks (Bonferroni).

    With N calibration rows and a rank of r in each tail, the number of test rows that are covered
    is beta-binomial, with shapes N + 1 - 2r and 2r. Tied targets may cover more than that.
    """
    checks = [
        (run, nominal, measured)
        for run in runs.itertuples()
        for nominal, measured in zip(COVERAGES, run.coverages, strict=True)
    ]
    outside = []
    for run, nominal, measured in checks:
        rank = np.floor((run.calibration_rows + 1) * (1 - nominal) / 2 + 1e-9)
        law = betabinom(run.test_rows, run.calibration_rows + 1 - 2 * rank, 2 * rank)
        covered = round(measured * run.test_rows)
        tail = 0.025 / len(checks)
        too_few = law.cdf(covered) < tail
        too_many = law.cdf(covered - 1) > 1 - tail
        if too_few or (too_many and not run.tied):
            outside.append(
                f"{run.method} on {run.table}, seed {run.seed}: {measured:.3f} for {nominal}"
            )
    print("\n## Coverage\n")
    count = f"{len(outside)} of {len(checks)} checks fall outside their bounds."
    print(count, *outside, sep="\n- ")


def as_text(frame, style=".4g"):
    return frame.map(lambda value: "" if pd.isna(value) else f"{value:{style}}")


def publish(name, *frames):
    """One table, with the frames side by side, in the first one's order of rows."""
    joined = pd.concat(frames, axis=1)
    print(f"\n## {name}")
    with results.table(name, "", *joined.columns) as add:
        for label, row in joined.iterrows():
            add(label, *row)
