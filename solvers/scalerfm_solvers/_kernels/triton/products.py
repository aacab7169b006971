"""Kernel products by the Triton kernels. Dense blocks and local solves stay with torch."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from scalerfm_solvers._kernels.torch_products import TorchProducts
from scalerfm_solvers._kernels.triton.launching import TritonError, interpreted, launch, triton_installed
from scalerfm_solvers._kernels.triton.points import Points, Tiling, central_point
from scalerfm_solvers._machine import over_blocks
from scalerfm_solvers._shards import BLOCK_ROWS

_PROGRAMS = 1_024  # enough to fill a card: about eight for each multiprocessor of an H100
_LEAST_SPAN = 4_096  # points that are worth a program of their own
_SIDES = 16  # right-hand sides in one product of tiles: the fewest that Triton takes
_FEW_SIDES = 3  # up to here, each right-hand side has programs of its own
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class TritonProducts(TorchProducts):
    """float32 goes to tensor cores, within 1e-4 of the float64 answer, and float64 is by differences."""

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        t = v.shape[1]
        # Triton 3.1 has no float64 matrix product, and with many right-hand sides that is most of the work.
        if _empty(x, z, v) or (t > _FEW_SIDES and x.dtype == torch.float64):
            return super().matmul(x, z, v)
        tiling, origin, centres = self._centres(z)
        sides = 1 if t <= _FEW_SIDES else _SIDES
        v = tiling.padded(torch.nn.functional.pad(v.to(self.device, x.dtype), (0, -t % sides)))
        strips = v.view(centres.n, -1, sides).transpose(0, 1).contiguous()
        constants = tiling.constants | {"KERNEL": self.kernel, "SIDES": sides}

        def multiply(block: Tensor, _: slice) -> Tensor:
            points = Points.of(block, tiling, origin)
            tiles = points.n // tiling.rows
            span = max(_span(centres.n, _PROGRAMS // (tiles * len(strips)), tiling), _LEAST_SPAN)
            spans = math.ceil(centres.n / span)
            out = block.new_empty(spans, len(strips), points.n, sides, dtype=torch.float64)
            launch("matmul", (tiles, len(strips), spans), *points, *centres, strips, out, x.shape[1], span, **constants)
            return out.sum(0).transpose(0, 1).flatten(1)[: len(block), :t]

        return torch.cat(list(self._over_rows(multiply, x, row_bytes=24 * v.shape[1])))

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        if _empty(x, z):
            return super().normal(x, z, v, y, weight)
        tiling, origin, centres = self._centres(z)
        v = tiling.padded(v.to(self.device, x.dtype))
        constants = tiling.constants | {"KERNEL": self.kernel}

        def multiply(block: Tensor, rows: slice) -> Tensor:
            points = Points.of(block, tiling, origin)
            targets, weights = (tiling.padded(self._here(each[rows])) for each in (y, weight))
            span = _span(points.n, _PROGRAMS, tiling)
            residual = block.new_empty(points.n)
            out = targets.new_empty(math.ceil(points.n / span), centres.n)
            given = *points, *centres, v, targets, weights
            launch("normal", (len(out),), *given, residual, out, x.shape[1], span, **constants)
            return out.sum(0)[: len(z)]

        return functools.reduce(torch.add, self._over_rows(multiply, x, row_bytes=48))

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        if _empty(x, z):
            return super().gradient(x, z, v)
        tiling, origin, centres = self._centres(z, on_cores=False)
        v = tiling.padded(v.to(self.device, x.dtype))
        constants = {"KERNEL": self.kernel, "ROWS": tiling.rows, "COLUMNS": tiling.columns}

        def pull(block: Tensor, _: slice) -> Tensor:
            points = Points.of(block, tiling, origin)
            out = torch.zeros_like(points.coordinates, dtype=torch.float64)
            given = points.coordinates, points.n, centres.coordinates, centres.n, v
            launch("gradient", (points.n // tiling.rows,), *given, out, x.shape[1], **constants)
            return out.T[: len(block)]

        return torch.cat(list(self._over_rows(pull, x, row_bytes=16 * x.shape[1])))

    def _centres(self, z: Tensor, on_cores: bool = True) -> tuple[Tiling, Tensor, Points]:
        z = z.to(self.device)
        tiling, origin = Tiling.of(z, on_cores), central_point(z)
        return tiling, origin, Points.of(z, tiling, origin)

    def _over_rows(self, work: Callable[[Tensor, slice], Tensor], x: Tensor, row_bytes: int) -> Iterator[Tensor]:
        """``work`` gets each block of x on this device, and takes ``row_bytes`` a row besides the block's `Points`."""

        def here(rows: slice) -> Tensor:
            return work(x[rows].to(self.device), rows).to(x.device)

        return over_blocks(here, len(x), self.device, row_bytes + 32 * (x.shape[1] + 32), BLOCK_ROWS)


def _empty(*operands: Tensor) -> bool:
    return any(each.numel() == 0 for each in operands)


def _span(n: int, programs: int, tiling: Tiling) -> int:
    """The points that each of about this many programs takes, in whole tiles."""
    tile = max(tiling.rows, tiling.columns)
    return tile * math.ceil(n / tile / max(programs, 1))


def require_triton(device: torch.device) -> None:
    if (fault := _fault(device)) is not None:
        raise TritonError(
            f"Triton cannot run on {device}: {fault}. It comes with CUDA builds of torch on Linux, and needs a "
            "C compiler and Python's headers. Install those, or use backend='auto'."
        )


@functools.cache
def _fault(device: torch.device) -> str | None:
    """One small product, with repeated rows and a ragged edge, against torch's."""
    if not triton_installed():
        return "it is not installed"
    x = torch.randn(100, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu") / 4
    z, v = x[80:], x[:20, :1]
    try:
        if device.type != "cuda" and not interpreted():
            return "it runs only on CUDA devices"
        actual, expected = (each("laplace", device).matmul(x, z, v) for each in (TritonProducts, TorchProducts))
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # its compiler, the C compiler and the driver each have errors of their own
        last_line = (str(error).strip() or "no reason given").splitlines()[-1].rstrip(".")
        return f"a trial raised {type(error).__name__} ({last_line})"
    return None if (actual - expected).norm() <= _TOLERANCE * expected.norm() else "a trial product came out wrong"
