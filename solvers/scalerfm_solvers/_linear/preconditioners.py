"""Preconditioners for A = K + N. All have one form,

    P = F F' + (S'S)⁻¹,

where F is a rank-r factor by randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022), and the sparse
triangular S is Vecchia's (1988) approximation of the remainder A - F F': in a random order, each row is
conditioned on its k nearest predecessors. F takes the smooth part of the spectrum and S the rough part. With
k = 0 this is the Nyström preconditioner, and with r = 0 Vecchia's. Building costs n r² + n k² (r + k), and
applying n (2r + 2k). On a large Laplace system, "nystrom" needs a higher rank than F could be held at, and is lazy.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from scalerfm_solvers._kernels import HOST_RATES, Rates, distances_from_gram, value
from scalerfm_solvers._linear.cg import Operator
from scalerfm_solvers._linear.direct import cholesky
from scalerfm_solvers._linear.lazy_preconditioner import LazyPreconditioner
from scalerfm_solvers._linear.system import KernelSystem
from scalerfm_solvers._machine import over_blocks
from scalerfm_solvers._neighbours import build_search, solve_local
from scalerfm_solvers._shards import Rows, in_blocks

# (r, k)
PRECONDITIONERS = {"combined": (200, 24), "nystrom": (500, 0), "vecchia": (0, 48)}
_SMALL_ROWS = 20_000  # beyond, more rank is worth more than neighbours are
_PIVOTS_AT_ONCE = 50
_ROWS_AT_ONCE = 2_048  # on the host
_HOST_RANK, _MOST_RANK = 4_000, 16_000  # of the lazy form, whose set-up takes 56 bytes times its square
_LEAST_NOISE = 1e-10  # keeps the small systems definite; a preconditioner need not be exact


def preconditioner(system: KernelSystem, kind: str, seed: int) -> Operator:
    if kind == "auto":
        kind = "combined" if len(system) <= _SMALL_ROWS else "nystrom"
    # Only the Laplace kernel's spectrum needs so high a rank. A smooth one's would make the lazy form indefinite.
    if kind == "nystrom" and len(system) > _SMALL_ROWS and system.products.kernel == "laplace":
        return LazyPreconditioner.build(system, lazy_rank(len(system), system.rates), seed)
    return _Factored.build(system, *PRECONDITIONERS[kind], torch.Generator().manual_seed(seed))


def lazy_rank(n_rows: int, rates: Rates = HOST_RATES) -> int:
    """A card's cap takes as long to set up on a million rows as the host's does on 100,000, if a quarter has room."""
    by_time = _HOST_RANK * (rates.flops / HOST_RATES.flops / 10) ** 0.5
    by_memory = ((rates.card_bytes or 0) / 4 / 56) ** 0.5
    return min(n_rows // 15, max(_HOST_RANK, int(min(by_time, by_memory, _MOST_RANK))))


class _Sparse(NamedTuple):
    """An n × n matrix in compressed rows. `embedding_bag` is torch's product with one that runs on any device."""

    columns: Tensor
    starts: Tensor
    entries: Tensor

    @classmethod
    def with_transpose(cls, columns: Tensor, entries: Tensor) -> tuple["_Sparse", "_Sparse"]:
        """From the same number of entries in each row."""
        n, width = columns.shape
        rows, columns, entries = torch.arange(n, device=columns.device), columns.flatten(), entries.flatten()
        ordered, order = columns.sort(stable=True)
        return cls(columns, rows * width, entries), cls(
            order // width, torch.searchsorted(ordered, rows), entries[order]
        )

    def __matmul__(self, v: Tensor) -> Tensor:
        bags = self.columns, v.contiguous(), self.starts
        return torch.nn.functional.embedding_bag(*bags, mode="sum", per_sample_weights=self.entries)


@dataclass(frozen=True)
class _Factored:
    """By Woodbury's identity, P⁻¹ = S'(I - G G')S, with G = S F C⁻ᵀ and C C' = I + (S F)'(S F)."""

    sparse: _Sparse  # S
    transposed: _Sparse
    dense: Tensor  # G

    @classmethod
    def build(cls, system: KernelSystem, rank: int, k: int, generator: torch.Generator) -> Self:
        factor = _pivoted_cholesky(system, min(rank, len(system)), generator)
        sparse, transposed = _Sparse.with_transpose(*_vecchia(system, factor, min(k, len(system) - 1), generator))
        if not factor.shape[1]:
            return cls(sparse, transposed, factor)
        for columns in factor.split(_PIVOTS_AT_ONCE, 1):  # in place, since F may be most of the memory in use
            columns.copy_(sparse @ columns)
        identity = torch.eye(factor.shape[1], dtype=factor.dtype, device=factor.device)
        inner = cholesky(identity.addmm_(factor.T, factor))
        for rows in factor.split(_ROWS_AT_ONCE):
            rows.copy_(torch.linalg.solve_triangular(inner.T, rows, upper=True, left=False))
        return cls(sparse, transposed, factor)

    def __call__(self, residual: Tensor) -> Tensor:
        white = self.sparse @ residual
        return self.transposed @ white.addmm_(self.dense, self.dense.T @ white, alpha=-1)


def _pivoted_cholesky(system: KernelSystem, rank: int, generator: torch.Generator) -> Tensor:
    """Pivots are drawn in blocks, in proportion to the variance that is still unexplained, over the noise."""
    z, factor = system.z.double(), system.noise.new_zeros(len(system), rank)
    remaining, filled = torch.ones_like(system.noise), 0
    for _ in range(2 * rank // _PIVOTS_AT_ONCE + 1):
        count = min(_PIVOTS_AT_ONCE, rank - filled)
        if count == 0 or remaining.max() < 1e-9:
            break
        clocks = torch.empty(len(z), dtype=z.dtype).exponential_(generator=generator).to(z.device)
        pivots = (remaining / (system.noise + _LEAST_NOISE) / clocks).topk(count).indices
        columns = system.products.matrix(z, z[pivots]).addmm_(factor[:, :filled], factor[pivots, :filled].T, alpha=-1)
        # Pivots of one block may repeat each other, so only its well-determined directions are kept.
        values, vectors = torch.linalg.eigh(columns[pivots])
        kept = values > max(1e-7 * float(values[-1]), 1e-9)
        columns = columns @ (vectors[:, kept] / values[kept].sqrt())
        factor[:, filled : filled + columns.shape[1]] = columns
        remaining, filled = (remaining - columns.square().sum(1)).clamp_min(0), filled + columns.shape[1]
    return factor[:, :filled]


def _vecchia(system: KernelSystem, factor: Tensor, k: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The (n, k + 1) columns and entries of S.

    Row i is (eᵢ - w) / s, for the weights w on its neighbours and the sd s of what they leave.
    """
    n, products, device = len(system), system.products, system.z.device
    noise, own = system.noise + _LEAST_NOISE, torch.arange(n, device=device)[:, None]
    if k == 0:
        return own, ((1 - factor.square().sum(1)).clamp_min(0) + noise).rsqrt()[:, None]

    rows = replace(Rows.of(system.z.float(), noise), time=torch.randperm(n, generator=generator).to(noise))
    index = build_search(products, in_blocks(rows), seed=0)

    def condition(part: slice) -> tuple[Tensor, Tensor]:
        near = index.query(products, rows.x[part], k, before=rows.time[part])
        members = torch.cat([near.position, own[part]], 1)
        # An absent neighbour is all noise.
        diagonal = torch.cat([noise[near.position].masked_fill(near.weight == 0, 1e30), noise[part, None]], 1)
        if factor.shape[1]:
            return members, _remainder_rows(system, factor, members, diagonal)
        offsets = system.z[near.position] - system.z[part, None]
        local = solve_local(products, offsets, diagonal[:, :k], torch.zeros_like(near.y))
        sd = (local.variance.clamp_min(0) + noise[part]).sqrt()[:, None]
        return members, torch.cat([-local.weights, torch.ones_like(sd)], 1) / sd

    row_bytes = 32 * (k + 1) * (k + system.z.shape[1] + factor.shape[1])
    on_host = _ROWS_AT_ONCE // 8 if factor.shape[1] else _ROWS_AT_ONCE
    columns, entries = zip(*over_blocks(condition, n, device, row_bytes, on_host), strict=True)
    return torch.cat(columns), torch.cat(entries)


def _remainder_rows(system: KernelSystem, factor: Tensor, members: Tensor, noise: Tensor) -> Tensor:
    """The last row of the inverse Cholesky factor of A - F F' among each set of members."""
    z, low_rank = system.z[members].double(), factor[members]
    kernel = value(system.products.kernel, distances_from_gram(z - z[:, -1:]))
    lower, failed = torch.linalg.cholesky_ex(kernel.baddbmm_(low_rank, low_rank.mT, alpha=-1) + noise.diag_embed())
    last = torch.zeros_like(lower[..., :1])
    last[:, -1].fill_(1)
    solved = torch.linalg.solve_triangular(lower.mT, last, upper=True)
    return torch.where(failed[:, None, None] > 0, last, solved)[..., 0]
