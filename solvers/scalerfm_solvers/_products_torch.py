"""Kernel products as tiles of ordinary torch operations, on any device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from scalerfm_solvers._devices import HOST, moved, spare_bytes
from scalerfm_solvers._kernels import slope, value
from scalerfm_solvers._local import Local, dense_local

_PAIRS_IN_CACHE, _PAIRS_ON_CARD = 1 << 18, 1 << 26
_BYTES_PER_PAIR = 128  # a tile's temporaries, with room to spare


@dataclass(frozen=True)
class TorchProducts:
    """Tiles of x are streamed to the device, and computed in float64, which TF32 and autocast do not touch."""

    kernel: str
    device: torch.device

    def matrix(self, x: Tensor, z: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(z))
        for rows, r in self._distances(x, z):
            out[rows] = value(self.kernel, r).to(out)
        return out

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        v, out = self._here(v), x.new_empty(len(x), v.shape[1], dtype=torch.float64)
        for rows, r in self._distances(x, z):
            out[rows] = (value(self.kernel, r) @ v).to(out)
        return out

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        v, y, weight = map(self._here, (v, y, weight))
        out = torch.zeros_like(v)
        for rows, r in self._distances(x, z):
            k = value(self.kernel, r)
            out += (weight[rows] * (k @ v - y[rows])) @ k
        return out.to(x.device)

    def gram(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        weight = self._here(weight)
        out = weight.new_zeros(len(z), len(z))
        for rows, r in self._distances(x, z):
            k = value(self.kernel, r)
            out.addmm_(k.T * weight[rows], k)
        return out.to(x.device)

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        z, v, out = self._here(z), self._here(v), torch.empty_like(x, dtype=torch.float64)
        for rows, r in self._distances(x, z):
            pull = slope(self.kernel, r) * v
            out[rows] = (pull.sum(1, keepdim=True) * self._here(x[rows]) - pull @ z).to(out)
        return out

    def local(self, offsets: Tensor, noise: Tensor, y: Tensor) -> Local:
        step = self._rows_per_tile(y.shape[1] ** 2)
        tiles = zip(offsets.split(step), noise.split(step), y.split(step), strict=True)
        parts = [moved(dense_local(self.kernel, *map(self._here, tile)), y.device) for tile in tiles]
        return Local(*(torch.cat(field) for field in zip(*parts, strict=True)))

    def _here(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float64)

    def _rows_per_tile(self, pairs_per_row: int) -> int:
        on_card = min(_PAIRS_ON_CARD, spare_bytes(self.device) // _BYTES_PER_PAIR)
        return max(1, (_PAIRS_IN_CACHE if self.device == HOST else on_card) // max(pairs_per_row, 1))

    def _distances(self, x: Tensor, z: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Tiles of |x|² - 2x'z + |z|², about the mean of z. What is within its rounding error becomes zero."""
        z = self._here(z)
        origin = z.mean(0)
        z = z - origin
        z_norms = z.square().sum(1)
        rounding = 2 * (x.shape[1] + 2) * torch.finfo(torch.float64).eps
        step = self._rows_per_tile(len(z))
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            tile = self._here(x[rows]) - origin
            norms = tile.square().sum(1, keepdim=True) + z_norms
            squared = torch.addmm(norms, tile, z.T, alpha=-2)
            yield rows, squared.masked_fill_(squared <= norms.mul_(rounding), 0).sqrt_()
