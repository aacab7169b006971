"""Linear solves with kernel matrices: Cholesky, conjugate gradients, FALKON and EigenPro."""

from scalerfm_solvers._linear.cg import Operator
from scalerfm_solvers._linear.direct import cholesky, noisy_kernel, solve_direct
from scalerfm_solvers._linear.eigenpro import solve_eigenpro
from scalerfm_solvers._linear.falkon import import_falkon, solve_falkon
from scalerfm_solvers._linear.normal_equations import NormalEquations
from scalerfm_solvers._linear.nystrom import extend_nystrom, solve_nystrom
from scalerfm_solvers._linear.nystrom_centres import choose_centres
from scalerfm_solvers._linear.nystrom_factorisation import JITTER, NystromFactors, nystrom_factors
from scalerfm_solvers._linear.preconditioners import PRECONDITIONERS, lazy_rank, preconditioner
from scalerfm_solvers._linear.solution import Solution
from scalerfm_solvers._linear.system import KernelSystem, solve_cg
from scalerfm_solvers._linear.variance import solve_errors

__all__ = [
    "JITTER",
    "PRECONDITIONERS",
    "KernelSystem",
    "NormalEquations",
    "NystromFactors",
    "Operator",
    "Solution",
    "cholesky",
    "choose_centres",
    "extend_nystrom",
    "import_falkon",
    "lazy_rank",
    "noisy_kernel",
    "nystrom_factors",
    "preconditioner",
    "solve_cg",
    "solve_direct",
    "solve_eigenpro",
    "solve_errors",
    "solve_falkon",
    "solve_nystrom",
]
