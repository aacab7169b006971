"""Kernel products by the Triton kernels. Dense blocks and local solves stay with torch."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from scalerfm_solvers._kernels.checks import checked
from scalerfm_solvers._kernels.torch_products import TorchProducts
from scalerfm_solvers._kernels.triton.launching import (
    TritonError,
    interpreted,
    kernels,
    launch,
    raised,
    triton_installed,
)
from scalerfm_solvers._kernels.triton.points import Points, Tiling, central_point
from scalerfm_solvers._machine import HOST, is_card_error, over_blocks
from scalerfm_solvers._shards import BLOCK_ROWS

_PROGRAMS = 1_024  # enough to fill a card: about eight for each multiprocessor of an H100
_LEAST_SPAN = 4_096  # points that are worth a program of their own: arbitrary
_SIDES = 16  # right-hand sides in one product of tiles: the fewest that Triton takes
_FEW_SIDES = 3  # up to here, each right-hand side has programs of its own: arbitrary


@dataclass(frozen=True)
class TritonProducts(TorchProducts):
    """A `Backend` for CUDA cards.

    float32 goes to tensor cores, within 1e-4 of the float64 answer, and float64 is by differences.
    Each program writes partial sums of its own, which torch then adds, so their order is fixed.
    """

    def __post_init__(self) -> None:
        if self.kernel not in kernels().FORMULAS:
            raise NotImplementedError(
                f"kernel={self.kernel!r} has no Triton formula. Use backend='torch', "
                "or add it to _value, _slope and FORMULAS in _kernels/triton/kernels.py."
            )

    @checked(TritonError)
    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        d = x.shape[1]
        t = v.shape[1]
        # Triton 3.1 has no float64 matrix product, which is most of the work when t is large.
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
            # Few rows would not fill the card, so the centres are shared out too.
            spans_wanted = _PROGRAMS // (tiles * len(strips))
            span = max(_span(centres.n, spans_wanted, tiling), _LEAST_SPAN)
            spans = math.ceil(centres.n / span)
            out = block.new_empty(spans, len(strips), points.n, sides, dtype=torch.float64)
            grid = (tiles, len(strips), spans)
            launch("matmul", grid, *points, *centres, strips, out, d, span, **constants)
            return out.sum(0).transpose(0, 1).flatten(1)[: len(block), :t]

        return torch.cat(list(self._over_rows(multiply, x, row_bytes=24 * v.shape[1])))

    @checked(TritonError)
    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        if _empty(x, z):
            return super().normal(x, z, v, y, weight)
        tiling, origin, centres = self._centres(z)
        v = tiling.padded(v.to(self.device, x.dtype))
        constants = tiling.constants | {"KERNEL": self.kernel}

        def multiply(block: Tensor, rows: slice) -> Tensor:
            points = Points.of(block, tiling, origin)
            targets = tiling.padded(self._here(y[rows]))
            weights = tiling.padded(self._here(weight[rows]))
            span = _span(points.n, _PROGRAMS, tiling)
            spans = math.ceil(points.n / span)
            residual = block.new_empty(points.n)
            out = targets.new_empty(spans, centres.n)
            inputs = (*points, *centres, v, targets, weights)
            launch("normal", (spans,), *inputs, residual, out, x.shape[1], span, **constants)
            return out.sum(0)[: len(z)]

        return functools.reduce(torch.add, self._over_rows(multiply, x, row_bytes=48))

    @checked(TritonError)
    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        if _empty(x, z):
            return super().gradient(x, z, v)
        tiling, origin, centres = self._centres(z, on_cores=False)
        v = tiling.padded(v.to(self.device, x.dtype))
        constants = {"KERNEL": self.kernel, "ROWS": tiling.rows, "COLUMNS": tiling.columns}

        def differentiate(block: Tensor, _: slice) -> Tensor:
            points = Points.of(block, tiling, origin)
            out = torch.zeros_like(points.coordinates, dtype=torch.float64)
            inputs = (points.coordinates, points.n, centres.coordinates, centres.n, v)
            launch("gradient", (points.n // tiling.rows,), *inputs, out, x.shape[1], **constants)
            return out.T[: len(block)]

        return torch.cat(list(self._over_rows(differentiate, x, row_bytes=16 * x.shape[1])))

    def _centres(self, z: Tensor, on_cores: bool = True) -> tuple[Tiling, Tensor, Points]:
        z = z.to(self.device)
        tiling = Tiling.of(z, on_cores)
        origin = central_point(z)
        return tiling, origin, Points.of(z, tiling, origin)

    def _over_rows(
        self,
        work: Callable[[Tensor, slice], Tensor],
        x: Tensor,
        row_bytes: int,
    ) -> Iterator[Tensor]:
        """``work`` gets each block of x here, and takes ``row_bytes`` a row beside its `Points`."""
        point_bytes = 32 * (x.shape[1] + 32)

        def here(rows: slice) -> Tensor:
            return work(x[rows].to(self.device), rows).to(x.device)

        return over_blocks(here, len(x), self.device, row_bytes + point_bytes, BLOCK_ROWS)


def _empty(*operands: Tensor) -> bool:
    return any(each.numel() == 0 for each in operands)


def _span(n: int, programs: int, tiling: Tiling) -> int:
    """The points that each of about this many programs takes, in whole tiles."""
    tile = max(tiling.rows, tiling.columns)
    return tile * math.ceil(n / tile / max(programs, 1))


def require_triton(device: torch.device) -> None:
    if (fault := _fault(device)) is not None:
        raise TritonError(
            f"Triton cannot run on {device}: {fault}. It comes with CUDA builds of torch on Linux, "
            "and needs a C compiler and Python's headers. Install what is missing, or use backend='auto'."
        )


@functools.cache
def _fault(device: torch.device) -> str | None:
    """Why Triton cannot run on this device, or None if one small product compiles and is right."""
    if not triton_installed():
        return "it is not installed"
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(100, 8, generator=generator, dtype=torch.float32, device=HOST) / 4
    try:
        if device.type != "cuda" and not interpreted():
            return "it runs only on CUDA devices"
        TritonProducts("laplace", device).matmul(x, x[80:], x[:20, :1])
    except TritonError as error:
        return error.fault
    except Exception as error:  # importing it can fail in any way
        if is_card_error(error):
            raise
        return f"a trial {raised(error)}"
    return None
