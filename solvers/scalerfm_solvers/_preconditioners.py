"""Preconditioners for A = K + N. All have one form,

    P = F F' + (S'S)⁻¹,

where F is a rank-r factor by randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022), and the sparse
triangular S is Vecchia's (1988) approximation of the remainder A - F F': in a random order, each row is
conditioned on its k nearest predecessors. F takes the smooth part of the spectrum and S the rough part. With
k = 0 this is the Nyström preconditioner, and with r = 0 Vecchia's. Building costs n r² + n k² (r + k), and
applying n (2r + 2k). On a large Laplace system, "nystrom" needs a higher rank than F could be held at, and is lazy.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from scalerfm_solvers._cg import Operator
from scalerfm_solvers._direct import cholesky
from scalerfm_solvers._indexing import build_index
from scalerfm_solvers._kernels import distances, value
from scalerfm_solvers._lazy_preconditioner import LazyPreconditioner
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._shards import in_blocks
from scalerfm_solvers._system import KernelSystem

# (r, k)
PRECONDITIONERS = {"combined": (200, 24), "nystrom": (500, 0), "vecchia": (0, 48)}
_SMALL_ROWS = 20_000  # beyond, more rank is worth more than neighbours are
_PIVOTS_AT_ONCE = 50
_ROWS_AT_ONCE = 2_048
_LEAST_NOISE = 1e-10  # keeps the small systems definite; a preconditioner need not be exact


def preconditioner(system: KernelSystem, kind: str, seed: int) -> Operator:
    if kind == "auto":
        kind = "combined" if len(system) <= _SMALL_ROWS else "nystrom"
    # Only the Laplace kernel's spectrum needs so high a rank. A smooth one's would make the lazy form indefinite.
    if kind == "nystrom" and len(system) > _SMALL_ROWS and system.products.kernel == "laplace":
        return LazyPreconditioner.build(system, lazy_rank(len(system)), seed)
    return _Factored.build(system, *PRECONDITIONERS[kind], torch.Generator().manual_seed(seed))


def lazy_rank(n_rows: int) -> int:
    return min(n_rows // 15, 4_000)


@dataclass(frozen=True)
class _Factored:
    """By Woodbury's identity, P⁻¹ = S'(I - G G')S, with G = S F C⁻ᵀ and C C' = I + (S F)'(S F)."""

    sparse: csr_array  # S
    dense: Tensor  # G

    @classmethod
    def build(cls, system: KernelSystem, rank: int, k: int, generator: torch.Generator) -> Self:
        factor = _pivoted_cholesky(system, min(rank, len(system)), generator)
        sparse = _vecchia(system, factor, min(k, len(system) - 1), generator)
        for columns in factor.split(_PIVOTS_AT_ONCE, 1):  # in place, since F may be most of the memory in use
            columns.copy_(torch.from_numpy(sparse @ columns.numpy()))
        inner = cholesky(torch.eye(factor.shape[1], dtype=factor.dtype).addmm_(factor.T, factor))
        for rows in factor.split(_ROWS_AT_ONCE):
            rows.copy_(torch.linalg.solve_triangular(inner.T, rows, upper=True, left=False))
        return cls(sparse, factor)

    def __call__(self, residual: Tensor) -> Tensor:
        white = torch.from_numpy(self.sparse @ residual.numpy())
        return torch.from_numpy(self.sparse.T @ white.addmm_(self.dense, self.dense.T @ white, alpha=-1).numpy())


def _pivoted_cholesky(system: KernelSystem, rank: int, generator: torch.Generator) -> Tensor:
    """Pivots are drawn in blocks, in proportion to the variance that is still unexplained, over the noise."""
    z, factor = system.z.double(), system.noise.new_zeros(len(system), rank)
    remaining, filled = torch.ones_like(system.noise), 0
    for _ in range(2 * rank // _PIVOTS_AT_ONCE + 1):
        count = min(_PIVOTS_AT_ONCE, rank - filled)
        if count == 0 or remaining.max() < 1e-9:
            break
        clocks = torch.empty_like(remaining).exponential_(generator=generator)
        pivots = (remaining / (system.noise + _LEAST_NOISE) / clocks).topk(count).indices
        columns = system.products.matrix(z, z[pivots]).addmm_(factor[:, :filled], factor[pivots, :filled].T, alpha=-1)
        # Pivots of one block may repeat each other, so only its well-determined directions are kept.
        values, vectors = torch.linalg.eigh(columns[pivots])
        kept = values > max(1e-7 * float(values[-1]), 1e-9)
        columns = columns @ (vectors[:, kept] / values[kept].sqrt())
        factor[:, filled : filled + columns.shape[1]] = columns
        remaining, filled = (remaining - columns.square().sum(1)).clamp_min(0), filled + columns.shape[1]
    return factor[:, :filled]


def _vecchia(system: KernelSystem, factor: Tensor, k: int, generator: torch.Generator) -> csr_array:
    """Row i of S is (eᵢ - w) / s, for the weights w on its neighbours and the sd s of what they leave."""
    n, products = len(system), system.products
    noise, own = system.noise + _LEAST_NOISE, torch.arange(n)[:, None]
    if k == 0:
        sd = ((1 - factor.square().sum(1)).clamp_min(0) + noise).sqrt()
        return csr_array((1 / sd.numpy(), np.arange(n), np.arange(n + 1)), (n, n))

    rows = replace(Rows.of(system.z.float(), noise), time=torch.randperm(n, generator=generator).double())
    index, places, entries = build_index(products, in_blocks(rows), seed=0), [], []
    for start in range(0, n, _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        near = index.query(products, rows.x[part], k, before=rows.time[part])
        members = torch.cat([near.position, own[part]], 1)
        # An absent neighbour is all noise.
        diagonal = torch.cat([noise[near.position].masked_fill(near.weight == 0, 1e30), noise[part, None]], 1)
        places.append(members)
        if factor.shape[1]:
            entries.append(_remainder_rows(system, factor, members, diagonal))
        else:
            offsets = system.z[near.position] - system.z[part, None]
            local = products.local(offsets, diagonal[:, :k], torch.zeros_like(near.y))
            sd = (local.variance.clamp_min(0) + noise[part]).sqrt()[:, None]
            entries.append(torch.cat([-local.weights, torch.ones_like(sd)], 1) / sd)
    starts = np.arange(n + 1) * (k + 1)
    return csr_array((torch.cat(entries).flatten().numpy(), torch.cat(places).flatten().numpy(), starts), (n, n))


def _remainder_rows(system: KernelSystem, factor: Tensor, members: Tensor, noise: Tensor) -> Tensor:
    """The last row of the inverse Cholesky factor of A - F F' among each set of members."""
    rows, device = [], system.products.device
    for places, diagonal in zip(members.split(256), noise.split(256), strict=True):
        z, low_rank = system.z[places].to(device, torch.float64), factor[places].to(device)
        remainder = value(system.products.kernel, distances(z, z)).baddbmm_(low_rank, low_rank.mT, alpha=-1)
        lower, failed = torch.linalg.cholesky_ex(remainder + diagonal.to(device).diag_embed())
        last = torch.zeros_like(lower[..., :1])
        last[:, -1] = 1
        solved = torch.linalg.solve_triangular(lower.mT, last, upper=True)
        rows.append(torch.where(failed[:, None, None] > 0, last, solved)[..., 0].cpu())
    return torch.cat(rows)
