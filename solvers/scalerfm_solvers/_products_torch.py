"""Kernel products as tiles of ordinary torch operations, on any device."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from scalerfm_solvers._card_memory import over_blocks
from scalerfm_solvers._devices import moved
from scalerfm_solvers._kernels import root_beyond_rounding, slope, value
from scalerfm_solvers._local import Local, solve_local
from scalerfm_solvers._local_torch import TorchSteps
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._search_torch import Searcher, TorchSearcher

_PAIRS_IN_CACHE = 1 << 18
_BYTES_PER_PAIR = 48  # six float64 temporaries, which the Matérn kernels reach

T = TypeVar("T")


@dataclass(frozen=True)
class TorchProducts:
    """In float64, which TF32 and autocast do not touch. If x is on another device, its tiles are streamed here."""

    kernel: str
    device: torch.device

    # Up to here a search compares each query with every row. `cdist` and `topk` reach 50,000 queries a second there.
    exact_search_rows: ClassVar[int] = 1_000_000

    def matrix(self, x: Tensor, z: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(z))
        list(self._over_tiles(x, z, lambda rows, r: out[rows].copy_(value(self.kernel, r))))
        return out

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        v = self._here(v)
        return torch.cat(list(self._over_tiles(x, z, lambda _, r: (value(self.kernel, r) @ v).to(x.device))))

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        v, y, weight = map(self._here, (v, y, weight))

        def part(rows: slice, r: Tensor) -> Tensor:
            k = value(self.kernel, r)
            return k.T @ (weight[rows] * (k @ v - y[rows]))

        return functools.reduce(Tensor.add_, self._over_tiles(x, z, part)).to(x.device)

    def gram(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        weight = self._here(weight)
        out = weight.new_zeros(len(z), len(z))

        def add(rows: slice, r: Tensor) -> None:
            k = value(self.kernel, r)
            out.addmm_(k.T * weight[rows], k)

        list(self._over_tiles(x, z, add))
        return out.to(x.device)

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        z, v = self._here(z), self._here(v)

        def part(rows: slice, r: Tensor) -> Tensor:
            pull = slope(self.kernel, r) * v
            return (pull.sum(1, keepdim=True) * self._here(x[rows]) - pull @ z).to(x.device)

        return torch.cat(list(self._over_tiles(x, z, part)))

    def local(self, offsets: Tensor, noise: Tensor, y: Tensor) -> Local:
        q, k, d = offsets.shape

        def solve(rows: slice) -> Local:
            given = offsets, noise, y
            own, *sides = moved(given if rows == slice(0, q) else tuple(each[rows] for each in given), self.device)
            return moved(solve_local(TorchSteps(self.kernel, own), own, *sides), y.device)

        parts = list(self._over_blocks(solve, q, k * (k + d)))
        return parts[0] if len(parts) == 1 else Local(*map(torch.cat, zip(*parts, strict=True)))

    def searcher(self, rows: Rows) -> Searcher:
        """For rows that are on this device."""
        return TorchSearcher(rows)

    def _here(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float64)

    def _over_blocks(self, work: Callable[[slice], T], n: int, pairs_per_row: int) -> Iterator[T]:
        in_cache = _PAIRS_IN_CACHE // max(pairs_per_row, 1)
        return over_blocks(work, n, self.device, _BYTES_PER_PAIR * pairs_per_row, on_host=in_cache)

    def _over_tiles(self, x: Tensor, z: Tensor, work: Callable[[slice, Tensor], T]) -> Iterator[T]:
        """``work`` gets some rows of x, and their distances to z from |x|² - 2x'z + |z|² about the mean of z."""
        z = self._here(z)
        origin = z.mean(0)
        z = z - origin
        z_norms = z.square().sum(1)

        def with_distances(rows: slice) -> T:
            tile = self._here(x[rows]) - origin
            norms = tile.square().sum(1, keepdim=True) + z_norms
            return work(rows, root_beyond_rounding(torch.addmm(norms, tile, z.T, alpha=-2), norms, x.shape[1]))

        return self._over_blocks(with_distances, len(x), len(z) + x.shape[1])
