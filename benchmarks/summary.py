"""The tables of docs/comparisons.md, from the results that tables.py has so far."""

import numpy as np
import pandas as pd
from scipy.stats import betabinom

import results
from datasets import NOISY

KEY = ("table", "split", "seed", "method")
COVERAGES = (0.5, 0.8, 0.9, 0.95, 0.99)  # the levels that are checked: arbitrary
PAPER_TABLES = ("concrete", "energy", "kin8nm", "power", "wine-red", "cpu-act")
SHARP_TABLES = ("yacht", "auto-mpg", "wine-red", "concrete", "kin8nm")
ABLATION_TABLES = ("wine-quality", "cpu-act", "kin8nm", "power", "brazilian-houses")
EFFORTS = ("fast", "best")  # beside the default
BOOSTERS = ["CatBoost", "LightGBM"]
HARD_PEERS = ["tuned LightGBM", "RealMLP"]


def show(finished, folder, keep):
    """Print every table. With ``keep``, they replace the published ones."""
    paper = pd.read_csv(folder / "paper.csv", index_col="table")
    runs = pd.DataFrame(finished).sort_values("rows", kind="stable")
    random = runs[runs.split == "random"]
    forward = runs[runs.split == "forward"]
    tables = [
        *against_boosters(random),
        *against_hard_peers(random),
        ("tables-rmse", means(random, "rmse", ["scalerfm", *BOOSTERS, "NGBoost", "GPyTorch"])),
        ("tables-crps", means(random, "crps", ["scalerfm", "CatBoost", "NGBoost", "GPyTorch"])),
        *against_paper(random, paper),
        *sharpness(random),
        *forwards(forward),
        *ablation(random[(random.seed == 0) & random.table.isin(ABLATION_TABLES)]),
    ]
    for name, frame in tables:
        tabulate(name, frame, keep)
    coverage_checks(random[random.method.isin(["scalerfm", *EFFORTS])])


def means(runs, score, methods):
    """Tables by methods, averaged over the seeds."""
    # With sort=False, unstack would shuffle the values.
    table = runs.groupby(["table", "method"])[score].mean().unstack()
    return table.reindex(index=runs.table.unique(), columns=methods).dropna(how="all")


def tabulate(name, frame, keep):
    print(f"\n## {name}")
    with results.table(name if keep else None, "", *frame.columns) as add:
        for label, row in frame.iterrows():
            add(label, *("" if pd.isna(value) else f"{value:.4g}" for value in row))


def against_boosters(runs):
    """The ratios are of geometric means over the seeds."""
    peers = [*BOOSTERS, "NGBoost", "GPyTorch", "Linear"]
    scores = means(runs, "interval_score", ["scalerfm", *peers])
    logarithms = runs.assign(interval_score=np.log(runs.interval_score))
    typical = np.exp(means(logarithms, "interval_score", ["scalerfm", *EFFORTS, *BOOSTERS]))
    ratios = typical[["scalerfm", *EFFORTS]].div(typical[BOOSTERS].min(axis=1), axis=0)
    ratios = ratios.rename(columns={"scalerfm": "ratio"})
    coverage = means(runs, "coverage", ["scalerfm"]).scalerfm.rename("coverage")
    spread = range_over_splits(runs, BOOSTERS)
    columns = [scores, ratios.round(3), spread.round(2), coverage.round(3)]
    yield "tables-score", pd.concat(columns, axis=1)

    rows = (runs.rows + runs.test_rows).groupby(runs.table).first()[ratios.index]
    noisy = ratios.index.isin(NOISY)
    ratios = ratios.dropna(axis="columns")  # a headline is of all the tables
    long = ratios[(rows >= 5_000) & ~noisy]
    headlines = {
        f"{len(long)} tables of 5,000 rows or more, median": long.median(),
        "The worst of them": long.max(),
        f"{noisy.sum()} noisy tables, geometric mean": np.exp(np.log(ratios[noisy]).mean()),
        "The worst noisy table": ratios[noisy].max(),
    }
    yield "tables-ratios", pd.DataFrame(headlines).T.round(3)


def range_over_splits(runs, peers):
    """Of the default's interval score, over that of the peer that is best on the split."""
    scores = runs.pivot_table("interval_score", ["table", "seed"], "method")
    scores = scores.reindex(columns=["scalerfm", *peers])
    ratios = scores.scalerfm / scores[peers].min(axis=1)
    return ratios.groupby("table").agg(least="min", most="max")


def against_hard_peers(runs):
    """On the splits that every method has finished."""
    methods = ["fast", "scalerfm", "best", *HARD_PEERS]
    by_split = runs[runs.method.isin(methods)].groupby(["table", "seed"])
    shared = by_split.filter(lambda split: len(split) == len(methods))
    if shared.empty:
        return
    scores = means(shared, "interval_score", methods)
    spread = range_over_splits(shared, HARD_PEERS)
    yield "harder-score", scores.join(spread.round(2))
    yield "harder-rmse", means(shared, "rmse", methods)
    yield "harder-seconds", means(shared, "seconds", methods).round()


def against_paper(runs, paper):
    nll = means(runs, "nll", ["scalerfm", "CatBoost", "NGBoost", "GPyTorch", "paper recipe"])
    nll["paper: GP-RFM"] = paper.gp_rfm_nll
    nll["paper: CatBoost"] = paper.catboost_nll
    yield "tables-nll", nll.round(3)
    wins = nll.scalerfm < nll[["paper: GP-RFM", "paper: CatBoost"]].min(axis=1)
    gap = (nll["paper recipe"] - nll["paper: GP-RFM"]).max()
    print(f"\nBelow both published figures on {wins.sum()} of {len(paper)}.", end=" ")
    print(f"The recipe's worst gap is {gap:+.3f}.")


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


def sharpness(runs):
    methods = ["plain scaled", "plain sharp-gp"]
    widths = means(runs, "width", methods).add_suffix(" width")
    coverages = means(runs, "coverage", methods).add_suffix(" coverage")
    table = pd.concat([widths, coverages], axis=1)
    yield "sharp-tables", table


def forwards(runs):
    methods = ["scalerfm", *BOOSTERS, "no order_by", "no order_by, nystrom"]
    for score in "interval_score", "coverage", "rmse":
        yield f"future-{score.replace('_', '-')}", means(runs, score, methods).round(3)


def ablation(runs):
    variants = [name for name in runs.method.unique() if "=" in name]
    scores = means(runs, "interval_score", ["scalerfm", *variants])
    ratios = scores[variants].div(scores.scalerfm, axis=0)
    yield "ablation", ratios.T.round(2)
