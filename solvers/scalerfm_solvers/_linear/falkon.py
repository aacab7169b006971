"""The solve of `nystrom`, by the Falkon package (Meanti, Carratino, Rosasco and Rudi, 2020)."""

import importlib
from typing import Any

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear.nystrom import nystrom_residual
from scalerfm_solvers._linear.nystrom_factorisation import JITTER, NystromFactors
from scalerfm_solvers._linear.solution import Solution, Status
from scalerfm_solvers._machine import HOST, moved
from scalerfm_solvers._neighbours import assign
from scalerfm_solvers._shards import Rows, in_blocks

_FIRST_STEPS = 10  # before the first check. Arbitrary. Each later run doubles the steps so far


def import_falkon() -> Any:
    try:
        return importlib.import_module("falkon")
    except ImportError as error:
        raise ImportError(
            f"solver='falkon' needs the Falkon package, which cannot be imported ({error}). "
            "It is not on PyPI: see https://falkonml.github.io/falkon/install.html, "
            "or use solver='nystrom', which solves the same problem."
        ) from error


def solve_falkon(
    products: Products,
    rows: Rows,
    factors: NystromFactors,
    tolerance: float,
    max_steps: int,
) -> Solution:
    """Falkon reports no residual, so it runs for ever more steps, and ours is measured in between.

    It works in float64, since its float32 jitter would change the problem.
    """
    rows = moved(rows, HOST)  # Falkon streams to the card by itself
    factors = factors.on(HOST)
    model = _falkon_model(products, rows, factors)
    x = rows.x.double().contiguous()
    y = rows.y.reshape(len(rows), -1).contiguous()

    steps = 0
    residual = torch.inf
    while residual > tolerance and steps < max_steps:
        model.maxiter = min(max(steps, _FIRST_STEPS), max_steps - steps)
        alpha = model.fit(x, y, warm_start=model.beta_).alpha_.squeeze(1).cpu().clone()
        steps += model.maxiter
        residual = nystrom_residual(products, in_blocks(rows), factors, alpha)
    status: Status = "converged" if residual <= tolerance else "max_steps"
    return Solution(alpha, status, steps, residual)


def _falkon_model(products: Products, rows: Rows, factors: NystromFactors) -> Any:
    """Our problem in Falkon's terms. It multiplies its penalty by n, and its jitter by m."""
    falkon = import_falkon()
    centres = factors.centres.double()
    options = falkon.FalkonOptions(
        use_cpu=products.device == HOST,
        keops_active="no",
        never_store_kernel=True,
        cg_tolerance=0.0,
        cg_epsilon_64=1e-300,
        pc_epsilon_64=JITTER / len(centres),
    )
    kernel = {
        "laplace": lambda: falkon.kernels.LaplacianKernel(1.0, options),
        "matern32": lambda: falkon.kernels.MaternKernel(1.0, 1.5, options),
        "matern52": lambda: falkon.kernels.MaternKernel(1.0, 2.5, options),
        "rbf": lambda: falkon.kernels.GaussianKernel(1.0, options),
    }[products.kernel]()

    def weights(y: Tensor, x: Tensor, places: Tensor) -> Tensor:
        return rows.weight[places, None]

    weight_fn = None if rows.weight.eq(1).all() else weights
    selector = falkon.center_selection.FixedSelector(centres, idx_centers=assign(centres, rows.x))
    penalty = factors.ridge / len(rows)
    return falkon.Falkon(
        kernel, penalty, len(centres), selector, weight_fn=weight_fn, options=options
    )
