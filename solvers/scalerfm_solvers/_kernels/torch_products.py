"""Kernel products as tiles of ordinary torch operations, on any device."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from scalerfm_solvers._kernels.profiles import slope, value
from scalerfm_solvers._kernels.torch_distances import root_beyond_rounding
from scalerfm_solvers._machine import over_blocks

_PAIRS_IN_CACHE = 1 << 18  # of a tile on the host, which is then 2 MB: arbitrary
_BYTES_PER_PAIR = 48  # six float64 temporaries, which the Matérn kernels reach

T = TypeVar("T")


@dataclass(frozen=True)
class TorchProducts:
    """A `Backend` in float64, which TF32 and autocast do not touch.

    A tile is some rows of K. If x is on another device, its tiles are streamed to this one.
    """

    kernel: str
    device: torch.device

    def matrix(self, x: Tensor, z: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(z))
        list(self._over_tiles(x, z, lambda rows, r: out[rows].copy_(value(self.kernel, r))))
        return out

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        v = self._here(v)

        def part(_: slice, r: Tensor) -> Tensor:
            return (value(self.kernel, r) @ v).to(x.device)

        return torch.cat(list(self._over_tiles(x, z, part)))

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        v, y, weight = map(self._here, (v, y, weight))

        def part(rows: slice, r: Tensor) -> Tensor:
            k = value(self.kernel, r)
            return k.T @ (weight[rows] * (k @ v - y[rows]))

        return functools.reduce(Tensor.add_, self._over_tiles(x, z, part)).to(x.device)

    def normal_of_several(
        self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor
    ) -> Tensor:
        return self.matmul(z, x, weight[:, None] * (self.matmul(x, z, v) - y))

    def gram(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        weight = self._here(weight)
        out = weight.new_zeros(len(z), len(z))

        def add(rows: slice, r: Tensor) -> None:
            k = value(self.kernel, r)
            out.addmm_(k.T * weight[rows], k)

        list(self._over_tiles(x, z, add))
        return out.to(x.device)

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        z, v = map(self._here, (z, v))

        def part(rows: slice, r: Tensor) -> Tensor:
            pull = slope(self.kernel, r) * v
            return (pull.sum(1, keepdim=True) * self._here(x[rows]) - pull @ z).to(x.device)

        return torch.cat(list(self._over_tiles(x, z, part)))

    def over_rows(self, work: Callable[[slice], T], n: int, pairs_per_row: int) -> Iterator[T]:
        """``work`` on slices of ``range(n)`` whose pairs fit the card, or the host's cache."""
        in_cache = _PAIRS_IN_CACHE // max(pairs_per_row, 1)
        return over_blocks(work, n, self.device, _BYTES_PER_PAIR * pairs_per_row, in_cache)

    def _here(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float64)

    def _over_tiles(self, x: Tensor, z: Tensor, work: Callable[[slice, Tensor], T]) -> Iterator[T]:
        """``work`` gets some rows of x, and their distances to z.

        Those come from |x|² - 2x'z + |z|², taken about the mean of z so that the norms are small.
        """
        z = self._here(z)
        origin = z.mean(0)
        z = z - origin
        z_norms = z.square().sum(1)

        def with_distances(rows: slice) -> T:
            tile = self._here(x[rows]) - origin
            norms = tile.square().sum(1, keepdim=True) + z_norms
            squared = torch.addmm(norms, tile, z.T, alpha=-2)
            return work(rows, root_beyond_rounding(squared, norms, x.shape[1]))

        return self.over_rows(with_distances, len(x), len(z) + x.shape[1])
