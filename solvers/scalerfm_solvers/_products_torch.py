"""Kernel products as tiles of ordinary torch operations, on any device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from scalerfm_solvers._kernels import slope, value
from scalerfm_solvers._local import Local, dense_local

_PAIRS_PER_TILE = 1 << 18


@dataclass(frozen=True)
class TorchProducts:
    """Tiles are computed in float64, which also keeps TF32 and autocast from touching them."""

    kernel: str

    def matrix(self, x: Tensor, z: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(z))
        for rows, r in _distance_tiles(x, z):
            out[rows] = value(self.kernel, r)
        return out

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        v = v.double()
        out = v.new_empty(len(x), v.shape[1])
        for rows, r in _distance_tiles(x, z):
            out[rows] = value(self.kernel, r) @ v
        return out

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        v = v.double()
        out = torch.zeros_like(v)
        for rows, r in _distance_tiles(x, z):
            k = value(self.kernel, r)
            out += (weight[rows] * (k @ v - y[rows])) @ k
        return out

    def gram(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        out = z.new_zeros(len(z), len(z), dtype=torch.float64)
        for rows, r in _distance_tiles(x, z):
            k = value(self.kernel, r)
            out.addmm_(k.T * weight[rows], k)
        return out

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        z, out = z.double(), torch.empty_like(x, dtype=torch.float64)
        for rows, r in _distance_tiles(x, z):
            pull = slope(self.kernel, r) * v
            out[rows] = pull.sum(1, keepdim=True) * x[rows] - pull @ z
        return out

    def local(self, offsets: Tensor, noise: Tensor, y: Tensor) -> Local:
        return dense_local(self.kernel, offsets, noise, y)


def _distance_tiles(x: Tensor, z: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Distances by |x|² - 2x'z + |z|², about the mean of z. What is within its rounding error becomes zero."""
    origin = z.double().mean(0)
    z = z - origin
    z_norms = z.square().sum(1)
    rounding = 2 * (x.shape[1] + 2) * torch.finfo(torch.float64).eps
    step = max(1, _PAIRS_PER_TILE // max(len(z), 1))
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        tile = x[rows] - origin
        norms = tile.square().sum(1, keepdim=True) + z_norms
        squared = torch.addmm(norms, tile, z.T, alpha=-2)
        yield rows, squared.masked_fill_(squared <= norms.mul_(rounding), 0).sqrt_()
