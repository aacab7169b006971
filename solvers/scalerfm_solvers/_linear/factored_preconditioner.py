"""A low-rank factor and a sparse one, as a preconditioner for A = K + N:

    P = F F' + (S'S)⁻¹.

F is an (n, r) factor by randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022). The
sparse triangular S is Vecchia's (1988) approximation of the remainder A - F F': in a random order,
each row is conditioned on its k nearest predecessors. F takes the smooth part of the spectrum and S
the rough part. With k = 0 this is the Nyström preconditioner, and with r = 0 Vecchia's.

Building costs n r² + n k² (r + k), and applying n (2r + 2k).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from scalerfm_solvers._kernels import distances_from_gram, value
from scalerfm_solvers._linear.direct import cholesky
from scalerfm_solvers._linear.system import KernelSystem
from scalerfm_solvers._machine import over_blocks
from scalerfm_solvers._neighbours import build_search, solve_local
from scalerfm_solvers._shards import Rows, in_blocks

# These values are arbitrary. A preconditioner changes the steps of a solve, and not its answer.
_PIVOTS_AT_ONCE = 50
_ROWS_AT_ONCE = 2_048  # on the host
_LEAST_NOISE = 1e-10  # keeps the small systems definite
_LEAST_VARIANCE = 1e-9  # that is worth a column of F
_LEAST_EIGENVALUE = 1e-7  # likewise, as a share of the largest in its block of pivots
_ABSENT = 1e30  # the noise of a missing neighbour, which then gets no weight


class _Sparse(NamedTuple):
    """An n × n matrix in compressed rows. Its product is `embedding_bag`, which any device has."""

    columns: Tensor
    starts: Tensor  # (n,) where each row begins in the other two
    entries: Tensor

    @classmethod
    def with_transpose(cls, columns: Tensor, entries: Tensor) -> tuple["_Sparse", "_Sparse"]:
        """From (n, width) columns and entries."""
        n, width = columns.shape
        rows = torch.arange(n, device=columns.device)
        matrix = cls(columns.flatten(), rows * width, entries.flatten())
        ordered, order = matrix.columns.sort(stable=True)
        transposed = cls(order // width, torch.searchsorted(ordered, rows), matrix.entries[order])
        return matrix, transposed

    def __matmul__(self, v: Tensor) -> Tensor:
        bags = self.columns, v.contiguous(), self.starts
        return torch.nn.functional.embedding_bag(*bags, mode="sum", per_sample_weights=self.entries)


@dataclass(frozen=True)
class FactoredPreconditioner:
    """By Woodbury's identity, P⁻¹ = S'(I - G G')S, with G = S F C⁻ᵀ and C C' = I + (S F)'(S F)."""

    sparse: _Sparse  # S
    transposed: _Sparse  # S'
    dense: Tensor  # (n, r) G

    @classmethod
    def build(cls, system: KernelSystem, rank: int, k: int, generator: torch.Generator) -> Self:
        k = min(k, len(system) - 1)
        factor = _pivoted_cholesky(system, min(rank, len(system)), generator)
        sparse, transposed = _Sparse.with_transpose(*_vecchia(system, factor, k, generator))
        if not factor.shape[1]:
            return cls(sparse, transposed, factor)

        # F becomes S F and then G in place, since it may be most of the memory in use.
        for columns in factor.split(_PIVOTS_AT_ONCE, 1):
            columns.copy_(sparse @ columns)
        identity = torch.eye(factor.shape[1], dtype=factor.dtype, device=factor.device)
        inner = cholesky(identity.addmm_(factor.T, factor))
        for rows in factor.split(_ROWS_AT_ONCE):
            rows.copy_(torch.linalg.solve_triangular(inner.T, rows, upper=True, left=False))
        return cls(sparse, transposed, factor)

    def __call__(self, residual: Tensor) -> Tensor:
        whitened = self.sparse @ residual
        whitened.addmm_(self.dense, self.dense.T @ whitened, alpha=-1)
        return self.transposed @ whitened


def _pivoted_cholesky(system: KernelSystem, rank: int, generator: torch.Generator) -> Tensor:
    """F, of at most this rank. Pivots are drawn in blocks, by unexplained variance over noise."""
    z = system.z.double()
    factor = system.noise.new_zeros(len(system), rank)
    unexplained = torch.ones_like(system.noise)  # the diagonal of K - F F'
    filled = 0
    most_blocks = 2 * rank // _PIVOTS_AT_ONCE + 1  # a block may give fewer columns than pivots
    for _ in range(most_blocks):
        count = min(_PIVOTS_AT_ONCE, rank - filled)
        if count == 0 or unexplained.max() < _LEAST_VARIANCE:
            break
        # Exponential clocks draw without replacement.
        clocks = torch.empty(len(z), dtype=z.dtype).exponential_(generator=generator).to(z.device)
        pivots = (unexplained / (system.noise + _LEAST_NOISE) / clocks).topk(count).indices
        columns = system.products.matrix(z, z[pivots])
        columns.addmm_(factor[:, :filled], factor[pivots, :filled].T, alpha=-1)

        # Pivots of one block may repeat each other, so only well-determined directions are kept.
        values, vectors = torch.linalg.eigh(columns[pivots])
        kept = values > max(_LEAST_EIGENVALUE * float(values[-1]), _LEAST_VARIANCE)
        columns = columns @ (vectors[:, kept] / values[kept].sqrt())

        factor[:, filled : filled + columns.shape[1]] = columns
        filled += columns.shape[1]
        unexplained = (unexplained - columns.square().sum(1)).clamp_min(0)
    return factor[:, :filled]


def _vecchia(
    system: KernelSystem,
    factor: Tensor,
    k: int,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """The (n, k + 1) columns and entries of S.

    Row i is (eᵢ - w) / s, for the weights w on its neighbours and the sd s of what they leave.
    """
    n, d = system.z.shape
    rank = factor.shape[1]
    noise = system.noise + _LEAST_NOISE
    own = torch.arange(n, device=system.z.device)[:, None]
    if k == 0:
        unexplained = (1 - factor.square().sum(1)).clamp_min(0)
        return own, (unexplained + noise).rsqrt()[:, None]

    # With the random order as their time, a search of the past finds the rows' predecessors.
    order = torch.randperm(n, generator=generator).to(noise)
    rows = replace(Rows.of(system.z.float(), noise), time=order)
    index = build_search(system.products, in_blocks(rows), seed=0)

    def condition(part: slice) -> tuple[Tensor, Tensor]:
        near = index.query(system.products, rows.x[part], k, before=rows.time[part])
        members = torch.cat([near.position, own[part]], 1)
        near_noise = noise[near.position].masked_fill(near.weight == 0, _ABSENT)
        member_noise = torch.cat([near_noise, noise[part, None]], 1)
        if rank:
            return members, _remainder_rows(system, factor, members, member_noise)

        # The remainder is A itself, so this is a local GP.
        offsets = system.z[near.position] - system.z[part, None]
        local = solve_local(system.products, offsets, member_noise[:, :k], torch.zeros_like(near.y))
        sd = (local.variance.clamp_min(0) + noise[part]).sqrt()[:, None]
        return members, torch.cat([-local.weights, torch.ones_like(sd)], 1) / sd

    row_bytes = 32 * (k + 1) * (k + d + rank)
    on_host = _ROWS_AT_ONCE // 8 if rank else _ROWS_AT_ONCE  # each row gathers k + 1 rows of F
    blocks = over_blocks(condition, n, system.z.device, row_bytes, on_host)
    columns, entries = zip(*blocks, strict=True)
    return torch.cat(columns), torch.cat(entries)


def _remainder_rows(system: KernelSystem, factor: Tensor, members: Tensor, noise: Tensor) -> Tensor:
    """The last row of the inverse Cholesky factor of A - F F' among each set of members.

    Where rounding leaves no such factor, the row is the identity's.
    """
    z = system.z[members].double()
    low_rank = factor[members]
    remainder = value(system.products.kernel, distances_from_gram(z - z[:, -1:]))
    remainder.baddbmm_(low_rank, low_rank.mT, alpha=-1)
    lower, failed = torch.linalg.cholesky_ex(remainder + noise.diag_embed())

    last = torch.zeros_like(lower[..., :1])
    last[:, -1].fill_(1)
    solved = torch.linalg.solve_triangular(lower.mT, last, upper=True)
    return torch.where(failed[:, None, None] > 0, last, solved)[..., 0]
