"""The tables of docs/benchmarks.md, from the results that tables.py has so far."""

import numpy as np
import pandas as pd
from scipy.stats import betabinom

KEY = ("table", "split", "seed", "method")
COVERAGES = (0.5, 0.8, 0.9, 0.95, 0.99)
PAPER_TABLES = ("concrete", "energy", "kin8nm", "power", "wine-red", "cpu-act")
SHARP_TABLES = ("yacht", "auto-mpg", "wine-red", "concrete", "kin8nm")
ABLATION_TABLES = ("wine-quality", "cpu-act", "kin8nm", "power", "brazilian-houses")
BOOSTERS = ["CatBoost", "LightGBM"]


def show(results, folder):
    runs, paper = pd.DataFrame(results), pd.read_csv(folder / "paper.csv", index_col="table")
    runs = runs.sort_values("rows", kind="stable")
    random, forward = runs[runs.split == "random"], runs[runs.split == "forward"]
    against_boosters(random)
    markdown("RMSE", means(random, "rmse", ["scalerfm", *BOOSTERS, "NGBoost", "GPyTorch"]))
    markdown("CRPS", means(random, "crps", ["scalerfm", "CatBoost", "NGBoost", "GPyTorch"]))
    against_paper(random, paper)
    coverage_checks(random[random.method == "scalerfm"])
    sharpness(random)
    forwards(forward)
    ablation(random[(random.seed == 0) & random.table.isin(ABLATION_TABLES)])


def means(runs, score, methods):
    """Tables by methods, averaged over the seeds."""
    table = runs.groupby(["table", "method"])[score].mean().unstack()  # sort=False would shuffle the values
    return table.reindex(index=runs.table.unique(), columns=methods).dropna(how="all")


def markdown(title, frame):
    print(f"\n## {title}\n\n| | {' | '.join(frame.columns)} |\n|---|{'--:|' * frame.shape[1]}")
    for name, row in frame.iterrows():
        print(f"| {name} | {' | '.join('' if pd.isna(value) else f'{value:.4g}' for value in row)} |")


def against_boosters(runs):
    scores = means(runs, "interval_score", ["scalerfm", *BOOSTERS, "NGBoost", "GPyTorch", "Linear"])
    scores["ratio"] = (scores.scalerfm / scores[BOOSTERS].min(axis=1)).round(2)
    scores["coverage"] = means(runs, "coverage", ["scalerfm"]).scalerfm.round(3)
    markdown("95% interval score", scores)
    rows = (runs.rows + runs.test_rows).groupby(runs.table).first()
    ratios = scores.ratio[rows[scores.index] >= 5_000].dropna()
    print(f"\n{len(ratios)} tables have 5,000 rows or more: median {ratios.median():.3f}, worst {ratios.max():.2f}.")


def against_paper(runs, paper):
    nll = means(runs, "nll", ["scalerfm", "CatBoost", "NGBoost", "GPyTorch", "paper recipe"])
    nll["paper: GP-RFM"], nll["paper: CatBoost"] = paper.gp_rfm_nll, paper.catboost_nll
    markdown("NLL", nll.round(3))
    wins = nll.scalerfm < nll[["paper: GP-RFM", "paper: CatBoost"]].min(axis=1)
    gap = (nll["paper recipe"] - nll["paper: GP-RFM"]).max()
    print(f"\nBelow both published figures on {wins.sum()} of {len(paper)}. The recipe's worst gap is {gap:+.3f}.")


def coverage_checks(runs):
    """With N calibration rows and a rank of r in each tail, the covered test rows are beta-binomial."""
    checks = [(run, *pair) for run in runs.itertuples() for pair in zip(COVERAGES, run.coverages, strict=True)]
    outside = []
    for run, nominal, measured in checks:
        rank = np.floor((run.calibration_rows + 1) * (1 - nominal) / 2 + 1e-9)
        law = betabinom(run.test_rows, run.calibration_rows + 1 - 2 * rank, 2 * rank)
        covered, tail = round(measured * run.test_rows), 0.025 / len(checks)
        if law.cdf(covered) < tail or (not run.tied and law.cdf(covered - 1) > 1 - tail):
            outside.append(f"{run.table}, seed {run.seed}: {measured:.3f} for {nominal}")
    print(f"\n## Coverage\n\n{len(outside)} of {len(checks)} checks fall outside their bounds.", *outside, sep="\n- ")


def sharpness(runs):
    methods = ["plain scaled", "plain sharp-gp"]
    table = pd.concat([means(runs, name, methods).add_suffix(f" {name}") for name in ("width", "coverage")], axis=1)
    markdown("Sharp Calibrated GPs, with constant noise and no refinement", table)


def forwards(runs):
    methods = ["scalerfm", *BOOSTERS, "no order_by", "no order_by, nystrom"]
    for score in "interval_score", "coverage", "rmse":
        markdown(f"Forward in time: {score}", means(runs, score, methods).round(3))


def ablation(runs):
    scores = means(runs, "interval_score", ["scalerfm", *(name for name in runs.method.unique() if "=" in name)])
    markdown("Ablation: interval score over the default's", scores.div(scores.scalerfm, axis=0).T[1:].round(2))
