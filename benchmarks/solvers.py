"""The solvers against each other: agreement with Cholesky, residual against time, and the largest fits."""

import tempfile
import time
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

import datasets
import results
from harness import in_new_process, parser_of, peak_gigabytes, warm_up
from scalerfm import ConvergenceWarning, RFMGPRegressor, RFMRegressor
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear import (
    PRECONDITIONERS,
    KernelSystem,
    preconditioner,
    solve_cg,
    solve_eigenpro,
)
from scalerfm_solvers._machine import own_threads

TAXI = {"categorical_features": datasets.CODES[datasets.TAXI], "random_state": 0}
BARE = {"refine": False, "noise": "constant", "calibration": None}  # the GP itself
TARGET, TIME_CAP = 1e-4, 60


def first_rows(table, count):
    return table.take(np.random.default_rng(0).permutation(len(table))[:count])


def agreement(data, _):
    """Whole fits, rounds included. The variances share the direct fit's metric, so that only the solver differs."""
    train, test = datasets.load(data, "protein")
    train, test = first_rows(train, 10_000), test[:1_000]
    target_sd = np.std(train["target"].to_numpy())

    def timed_fit(solver):
        start = time.perf_counter()
        model = RFMRegressor(solver=solver, random_state=0).fit(train, "target")
        return model, time.perf_counter() - start

    fits = {solver: timed_fit(solver) for solver in ("direct", "cg", "eigenpro")}
    direct, _ = fits["direct"]

    @cache
    def variances(solver, variance):
        shared = {"posterior": "exact", "feature_matrix": direct.feature_matrix_, "random_state": 0}
        exact = RFMGPRegressor(**BARE, **shared, solver=solver, variance=variance)
        _, std = exact.fit(train, "target").predict(test, return_std=True, include_noise=False)
        return std**2

    def over_cholesky(solver, variance="auto"):
        ratio = variances(solver, variance) / variances("direct", "auto")
        return f"{ratio.min():.6f}", f"{np.median(ratio):.4f}", f"{ratio.max():.4f}"

    of_means = "fit, s", "RMS gap to direct, % of sd"
    of_variances = "variance over Cholesky's: least", "median", "most"
    with results.table("solver-agreement", "solver", *of_means, *of_variances) as add:
        for solver, (model, seconds) in fits.items():
            gap = np.sqrt(np.mean((model.predict(test) - direct.predict(test)) ** 2)) / target_sd
            add(solver, f"{seconds:.0f}", f"{100 * gap:.2f}", *over_cholesky(solver))
        add('cg, with `variance="bound"`', "", "", *over_cholesky("cg", "bound"))


def race(data, picture):
    """The posterior's own system on 30,000 taxi rows. Steps are evenly spaced in time, after the set-up."""
    from matplotlib.figure import Figure

    train = first_rows(datasets.load(data, datasets.TAXI)[0], 30_000)
    engine = (
        RFMGPRegressor(**TAXI, **BARE, posterior="exact", kernel="laplace")
        .fit(train, "target")
        ._head.posterior.engine
    )
    system = KernelSystem(
        Products("laplace"), engine.rows.x, engine.hyperparameters.ridge / engine.rows.weight
    )
    y, ax = (
        (engine.rows.y - engine.hyperparameters.mean)[:, None],
        Figure((7, 4), layout="constrained").add_subplot(),
    )

    def timed(work):
        start = time.perf_counter()
        with own_threads():
            return work(), time.perf_counter() - start

    def cg(kind, cap):
        precondition, set_up = timed(
            lambda: preconditioner(system, kind, 0) if kind else torch.clone
        )
        return *timed(
            lambda: solve_cg(system, precondition, y, TARGET, int(cap / step), None)
        ), set_up

    def eigenpro():
        set_up = timed(lambda: solve_eigenpro(system, y, TARGET, 0, None, 0))[1] - step
        solution, seconds = timed(
            lambda: solve_eigenpro(system, y, TARGET, int(TIME_CAP / step), None, 0)
        )
        return solution, seconds - set_up, set_up

    step = min(timed(lambda: system.multiply(y))[1] for _ in range(3))
    with results.table(
        "solver-race", "solver", "set-up, s", "steps", "total, s", "residual"
    ) as add:
        runs = {
            **{f"cg, {kind}": cg(kind, TIME_CAP) for kind in PRECONDITIONERS},
            "eigenpro": eigenpro(),
        }
        runs["plain CG"] = cg(None, 4.2 * sum(runs["cg, nystrom"][1:]))
        for name, (solution, seconds, set_up) in runs.items():
            add(
                name,
                f"{set_up:.1f}",
                solution.steps,
                f"{set_up + seconds:.0f}",
                f"{solution.residual:.1e}",
            )
            ax.semilogy(
                set_up + np.linspace(0, seconds, solution.steps + 1),
                [1, *solution.history],
                label=name,
            )
    ax.set(
        xlabel="seconds, set-up included",
        ylabel="relative residual",
        title="(K + σ²I) α = y on 30,000 taxi rows",
    )
    ax.axhline(TARGET, color="0.6", linewidth=0.8)
    ax.legend()
    ax.figure.savefig(picture, dpi=110)


def large_fit(folder, name, parameters, queries):
    warnings.simplefilter("error", ConvergenceWarning)
    start = time.perf_counter()
    model = RFMGPRegressor(**TAXI, **parameters).fit(folder / name, "target")
    test, fitted = pq.read_table(folder / "test"), time.perf_counter()
    model.predict(test[:queries], return_std=True)
    predicted = time.perf_counter()
    # The coverage is over every test row, so the exact posterior changes to its cheap bound.
    model._model = model._model.with_heads(
        [replace(model._head, posterior=model._head.posterior.for_means())]
    )
    report = model.evaluate(test)
    return (
        model.solves_[-1].steps,
        f"{fitted - start:.0f}",
        f"{queries:,}",
        f"{predicted - fitted:.0f}",
        f"{peak_gigabytes():.2f}",
        f"{report.rmse:.2f}",
        f"{report.coverage:.3f}",
    )


def largest(data, _):
    train, test = datasets.load(data, datasets.TAXI)
    with (
        results.table(
            "largest-solves",
            "fit",
            "steps",
            "fit, s",
            "variances",
            "their time, s",
            "peak GB",
            "RMSE",
            "95% coverage",
        ) as add,
        tempfile.TemporaryDirectory() as name,
    ):
        for part, table in {"all": train, "some": first_rows(train, 100_000), "test": test}.items():
            pq.write_table(table, Path(name) / part)
        for label, part, parameters, queries in [
            (
                '`posterior="exact"`, `variance="solve"`, 100,000 rows',
                "some",
                BARE | {"posterior": "exact", "variance": "solve"},
                100,
            ),
            (
                f'`posterior="nystrom"`, all {len(train):,} rows in every round',
                "all",
                {"posterior": "nystrom", "max_round_rows": None},
                30_000,
            ),
        ]:
            add(label, *in_new_process(large_fit, Path(name), part, parameters, queries))


def main():
    parts = {part.__name__: part for part in (agreement, race, largest)}
    parser = parser_of(__doc__, parts)
    parser.add_argument("--picture", type=Path, default=Path("docs/residuals.png"))
    options = parser.parse_args()
    warm_up()
    for name in options.only:
        parts[name](options.data, options.picture)


if __name__ == "__main__":
    main()
