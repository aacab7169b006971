"""The choice of a preconditioner for the full kernel's system. docs/benchmarks.md races them."""

import torch

from scalerfm_solvers._kernels import HOST_RATES, Rates
from scalerfm_solvers._linear.cg import Operator
from scalerfm_solvers._linear.factored_preconditioner import FactoredPreconditioner
from scalerfm_solvers._linear.lazy_preconditioner import LazyPreconditioner
from scalerfm_solvers._linear.system import KernelSystem

# The rank r and the neighbours k of each `FactoredPreconditioner`. The values are arbitrary.
PRECONDITIONERS = {"combined": (200, 24), "nystrom": (500, 0), "vecchia": (0, 48)}
# "combined" won on small systems, and "nystrom" on 30,000 taxi rows. The cut between is arbitrary.
_SMALL_ROWS = 20_000

# The lazy form's rank. The first three values are arbitrary.
_ROWS_PER_CENTRE = 15
_HOST_RANK = 4_000  # the most on the host
_MOST_RANK = 16_000  # on any card
_BYTES_PER_ENTRY = 56  # of an m × m matrix while it is built: room for seven in float64


def preconditioner(system: KernelSystem, kind: str, seed: int) -> Operator:
    """r -> P⁻¹r, for a P near the system. ``kind`` is "auto" or one of `PRECONDITIONERS`."""
    large = len(system) > _SMALL_ROWS
    if kind == "auto":
        kind = "nystrom" if large else "combined"
    # Only the Laplace kernel's spectrum needs more rank than can be held. A smooth kernel's would
    # make the lazy form indefinite.
    if kind == "nystrom" and large and system.products.kernel == "laplace":
        return LazyPreconditioner.build(system, lazy_rank(len(system), system.rates), seed)
    rank, n_neighbours = PRECONDITIONERS[kind]
    generator = torch.Generator().manual_seed(seed)
    return FactoredPreconditioner.build(system, rank, n_neighbours, generator)


def lazy_rank(n_rows: int, rates: Rates = HOST_RATES) -> int:
    """The centres of a `LazyPreconditioner`.

    Building costs n m². A card's cap takes as long on a million rows as the host's does on 100,000,
    provided that it fits in a quarter of the card's memory.
    """
    speedup = rates.flops / HOST_RATES.flops
    by_time = _HOST_RANK * (speedup / 10) ** 0.5
    by_memory = ((rates.card_bytes or 0) / 4 / _BYTES_PER_ENTRY) ** 0.5
    cap = max(_HOST_RANK, int(min(by_time, by_memory, _MOST_RANK)))
    return min(n_rows // _ROWS_PER_CENTRE, cap)
