"""One contract for every solver, back end and dtype: the dense float64 answer, and a truthful report."""

import importlib.util
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import oracles
from oracles import normal, relative_error
from scalerfm import ConvergenceWarning, RFMGPRegressor, RFMRegressor
from scalerfm._metric import ON_CENTRES, SolverOptions, factorise, solve_in_full, solve_on_centres
from scalerfm._runtime import Context
from scalerfm_solvers._kernels import KERNELS, Products
from scalerfm_solvers._linear import PRECONDITIONERS, KernelSystem, preconditioner
from scalerfm_solvers._linear.cg import conjugate_gradient
from scalerfm_solvers._linear.lazy_preconditioner import LazyPreconditioner
from scalerfm_solvers._linear.nystrom_factorisation import JITTER
from scalerfm_solvers._shards import Rows, in_blocks
from synthetic import PLAIN, rmse, wave

HAS_FALKON = importlib.util.find_spec("falkon") is not None
FALKON = pytest.param(
    "falkon", marks=pytest.mark.skipif(not HAS_FALKON, reason="Falkon is not on PyPI")
)
ITERATIVE = ["nystrom", "cg", "eigenpro"]
# columns, ridge
CASES = {
    "ordinary": (4, 0.05),
    "tiny ridge": (4, 1e-7),
    "one column": (1, 0.01),
    "300 columns": (300, 0.01),
}


def problem(columns, dtype):
    """Weighted, and 20 rows are repeated with other targets."""
    n = 600 if columns < 100 else 300  # a product costs n² times the columns
    x = normal(n, columns, seed=0, dtype=dtype) / columns**0.5
    x[20:40] = x[:20]
    rows = Rows.of(x, x.sum(1).sin() + 0.1 * normal(n, seed=1), normal(n, seed=2).exp())
    return replace(rows, identity=x.unique(dim=0, return_inverse=True)[1]), normal(
        30, columns, seed=3
    ) / columns**0.5


def solve(solver, rows, ridge, **parameters):
    estimator = RFMRegressor(solver=solver, n_centres=80, random_state=0, **parameters)
    options, context = estimator._configuration()
    if solver in ON_CENTRES:
        shards = in_blocks(rows, 250)
        factors = factorise(shards, ridge, 80, context)
        return factors.centres, solve_on_centres(shards, factors, options.metric.solver, context)
    merged = rows.merge_repeats()
    return merged.x, solve_in_full(merged, ridge, options.metric.solver, context)


def check(solver, case, dtype, kernel="laplace", **parameters):
    columns, ridge = CASES[case]
    rows, queries = problem(columns, dtype)
    centres, solution = solve(
        solver, rows, ridge, tolerance=1e-5, max_steps=500, kernel=kernel, **parameters
    )
    if solver in ON_CENTRES:
        expected, _ = oracles.nystrom_gp(
            kernel, rows.x, rows.y, ridge / rows.weight, centres, JITTER, queries
        )
    else:
        expected, _ = oracles.gp(kernel, rows.x, rows.y, ridge / rows.weight, queries)
    assert solution.status == "converged"
    assert solution.residual < 1.1e-5
    assert (
        relative_error(oracles.kernel(kernel, queries, centres) @ solution.value, expected) < 1e-3
    )


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("backend", ["cpu", "torch", "keops"])
@pytest.mark.parametrize("solver", ["direct", *ITERATIVE, FALKON])
def test_every_solver_gives_the_dense_answer(solver, backend, dtype, case):
    check(solver, case, dtype, backend=backend)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("solver", [*ITERATIVE, FALKON])
def test_every_solver_takes_every_kernel(solver, kernel):
    check(solver, "ordinary", torch.float32, kernel)


@pytest.mark.parametrize("backend", ["cpu", "torch", "keops"])
@pytest.mark.parametrize("solver", ITERATIVE)
@pytest.mark.parametrize(
    ("status", "limits"), [("max_steps", (1e-5, 2)), ("stalled", (1e-17, 3_000))]
)
def test_a_solve_that_falls_short_says_why_with_its_true_residual(status, limits, solver, backend):
    rows = problem(4, torch.float32)[0].merge_repeats()[:400]
    _, solution = solve(
        solver, rows, 0.05, backend=backend, tolerance=limits[0], max_steps=limits[1]
    )
    assert (solution.status, solution.steps) == (status, len(solution.history))
    assert solution.residual > limits[0]
    if solver != "nystrom":
        matrix = oracles.kernel("laplace", rows.x, rows.x) + (0.05 / rows.weight).diag()
        assert solution.residual == pytest.approx(
            relative_error(matrix @ solution.value, rows.y), abs=1e-6
        )


@pytest.mark.parametrize("solver", ITERATIVE)
def test_a_value_that_is_not_finite_is_an_error(solver):
    rows, _ = problem(4, torch.float32)
    rows.y[50] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        solve(solver, rows, 0.05)


@pytest.fixture(scope="module")
def unpreconditioned():
    z = normal(2_500, 3, seed=0) / 8
    b = normal(2_500, 2, seed=1)
    system = KernelSystem(Products("laplace"), z, 0.003 * normal(2_500, seed=2).exp())
    return system, b, conjugate_gradient(system.multiply, b, 1e-4, 999)


@pytest.mark.parametrize("kind", PRECONDITIONERS)
def test_each_preconditioner_is_symmetric_and_saves_most_of_the_steps(kind, unpreconditioned):
    system, b, plain = unpreconditioned
    precondition = preconditioner(system, kind, seed=0)
    helped = conjugate_gradient(system.multiply, b, 1e-4, 999, precondition)
    torch.testing.assert_close(inner := b.T @ precondition(b), inner.T)
    assert helped.status == plain.status == "converged"
    assert helped.steps < plain.steps / 5


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(("columns", "ridge"), [(9, 0.003), (9, 1e-7), (1, 1e-7)])
def test_the_lazy_preconditioner_inverts_the_dense_nystrom_matrix(backend, columns, ridge):
    kernel = "laplace"
    z = normal(900, columns, seed=0, dtype=torch.float32) / 8
    b = normal(900, 13, seed=1)
    system = KernelSystem(Products(kernel, backend), z, ridge * normal(900, seed=2).exp())
    lazy = LazyPreconditioner.build(system, 150, seed=0)
    cross, inner = (oracles.kernel(kernel, rows, lazy.centres) for rows in (z, lazy.centres))
    low_rank = cross @ torch.linalg.solve(inner + JITTER * torch.eye(150), cross.T)
    dense = low_rank + (1 - low_rank.diagonal() + system.noise).clamp_min(1e-6).diag()
    assert relative_error(lazy(b), torch.linalg.solve(dense, b)) < 1e-4


@pytest.mark.parametrize("check_every", [3, 8])
@pytest.mark.parametrize("max_steps", [10, 999])
def test_rare_checks_give_the_answer_and_the_report_of_checking_each_step(check_every, max_steps):
    z = normal(300, 3, seed=0)
    b = normal(300, 3, seed=1)
    matrix = oracles.kernel("laplace", z, z) + torch.eye(300)
    b[:, 0] = torch.linalg.eigh(matrix)[1][:, -3:].sum(1)  # which converges long before the others
    often = conjugate_gradient(matrix.mm, b, 1e-3, max_steps, check_every=1)
    rarely = conjugate_gradient(matrix.mm, b, 1e-3, max_steps, check_every=check_every)
    assert (rarely.status, rarely.steps) == (often.status, often.steps)
    torch.testing.assert_close(rarely.value, often.value, rtol=0, atol=1e-5)


def test_a_large_smooth_systems_preconditioner_stays_definite():
    z = normal(20_001, 2, seed=0) / 8
    precondition = preconditioner(
        KernelSystem(Products("rbf"), z, torch.full_like(z[:, 0], 1e-7)), "auto", seed=0
    )
    smooth = torch.stack([z[:, 0] ** i * z[:, 1] ** j for i in range(3) for j in range(3)], 1)
    assert ((smooth * precondition(smooth)).sum(0) > 0).all()


@pytest.mark.parametrize("solver", ["cg", "eigenpro"])
def test_a_warm_start_saves_steps(solver):
    rows = problem(4, torch.float32)[0].merge_repeats()
    options = SolverOptions(solver, "auto", n_centres=1, tolerance=1e-4, max_steps=200)
    context = Context(Products("laplace"))
    cold = solve_in_full(rows, 0.05, options, context)
    warm = solve_in_full(rows.at(1.002 * rows.x), 0.05, options, context, cold.value)
    assert warm.steps < cold.steps


@pytest.mark.parametrize("solver", ["direct", *ITERATIVE, FALKON])
def test_the_model_keeps_a_report_of_every_solve(solver):
    x, y, *_ = wave(700, seed=0)
    x_new, _, truth, _ = wave(300, seed=1)
    model = RFMRegressor(solver=solver, n_rounds=1, n_centres=200, random_state=0).fit(x, y)
    assert [(each.stage, each.solver, each.status) for each in model.solves_] == [
        (stage, solver, "converged") for stage in ("round 0", "round 1", "function")
    ]
    assert rmse(model.predict(x_new), truth) < 0.06


@pytest.mark.parametrize("solver", [*ITERATIVE, FALKON])
def test_not_converging_warns_and_names_the_remedy(solver):
    with pytest.warns(ConvergenceWarning, match=f"'{solver}' solver.*Raise `max_steps`"):
        model = RFMRegressor(
            solver=solver, effort="fast", n_rounds=0, n_centres=99, max_steps=1, tolerance=1e-6
        ).fit(*wave(700, seed=0)[:2])
    assert (model.solves_[-1].status, model.solves_[-1].steps) == ("max_steps", 1)


def test_the_iterative_variance_comes_down_to_choleskys_and_never_passes_it():
    x, y, *_ = wave(1_500, seed=0)
    queries, *_ = wave(200, seed=1)

    def variance(**parameters):
        fixed = {
            "calibration": None,
            "feature_matrix": "identity",
            "kernel": "laplace",
            "posterior": "exact",
            "n_neighbours": 8,
        }
        model = RFMGPRegressor(**PLAIN | fixed | parameters).fit(x, y)
        return model.predict(queries, return_std=True, include_noise=False)[1] ** 2

    exact = variance(solver="direct")
    bound = variance(solver="cg", variance="bound")
    with pytest.warns(ConvergenceWarning):
        early = variance(solver="cg", max_steps=1, tolerance=1e-8)
    ratios = np.stack([bound, early, variance(solver="cg", tolerance=1e-4)]) / exact
    assert (np.diff(ratios.max(1)) < 0).all()
    assert ratios.min() > 1 - 1e-7
    assert ratios[-1].max() < 1.001


@pytest.mark.skipif(HAS_FALKON, reason="Falkon is installed")
def test_a_missing_falkon_is_named():
    with pytest.raises(ImportError, match=r"needs the Falkon package.*solver='nystrom'"):
        RFMRegressor(solver="falkon").fit([[1], [2]], [1, 2])


BROKEN_KEOPS = """
import warnings, torch, card
from scalerfm_solvers import kernel_matmul
from scalerfm_solvers._kernels import Products
x = torch.ones(3, 2)
try:
    kernel_matmul(x, x, x, backend="keops")
except OSError as error:
    print(error)
with card.emulated(), warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print([Products("laplace", "auto", (card.NAME,)).matmul(x, x, x).sum().item() for _ in range(2)])
print(len(caught), caught[0].message)
"""


def test_without_a_compiler_auto_falls_back_once_and_keops_is_an_error(tmp_path):
    environment = os.environ | {
        "PATH": "",
        "CXX": "",
        "TRITON_INTERPRET": "0",
        "KEOPS_CACHE_FOLDER": str(tmp_path),
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    result = subprocess.run(
        [sys.executable, "-c", BROKEN_KEOPS], env=environment, capture_output=True, text=True
    )
    error, sums, warning = result.stdout.splitlines()
    assert error.startswith("KeOps cannot run on cpu")
    assert "C++ compiler" in error
    assert sums == "[18.0, 18.0]"
    assert warning.startswith("1 Falling back on backend='torch'. Triton cannot run on meta")
    assert "KeOps cannot run on meta" in warning
