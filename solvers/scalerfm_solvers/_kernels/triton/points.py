"""Points as the Triton kernels read them, and the tiles in which they do."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalerfm_solvers._kernels.triton.launching import has_tensor_cores, interpreted

_WIDEST_STRIP = 32  # coordinates in one tensor-core product. At 64, the kernels spill registers
# Of a coordinate from the origin: well inside float16, and well beyond what the kernels trust.
FURTHEST = 1e4
_ORIGIN_ROWS = 1_024  # of which the median is taken: arbitrary


class Tiling(NamedTuple):
    """The shape of the block of pairs that a kernel holds in registers."""

    rows: int
    columns: int
    width: int  # of a strip of coordinates on tensor cores, or 0 for differences
    wide: bool  # whether there are several strips

    @classmethod
    def of(cls, points: Tensor, on_cores: bool = True) -> "Tiling":
        """For points of this width, dtype and device. Only float32 can go to tensor cores."""
        d = points.shape[1]
        single = points.dtype == torch.float32
        if interpreted():
            rows = columns = 256  # the interpreter's time goes by the number of tiles
        else:
            rows = 64  # 64 × 64 was the fastest float32 tile on an H200
            columns = 64 if single else 32
        if not (on_cores and single and has_tensor_cores(points.device)):
            return cls(rows, columns, width=0, wide=False)
        width = 16 if d <= 16 else _WIDEST_STRIP
        return cls(rows, columns, width, wide=d > width)

    @property
    def constants(self) -> dict[str, Any]:
        """As a launch takes them."""
        shape = {"ROWS": self.rows, "COLUMNS": self.columns, "WIDTH": self.width, "WIDE": self.wide}
        return shape | {"num_warps": self.rows // 16}  # a warp's tensor cores take 16 rows

    def padded(self, values: Tensor) -> Tensor:
        """With zeros, up to a whole number of tiles along the first axis."""
        missing = -len(values) % max(self.rows, self.columns)
        padding = (0, 0) * (values.ndim - 1) + (0, missing)
        return torch.nn.functional.pad(values, padding).contiguous()


class Points(NamedTuple):
    """The three arguments that stand for a set of points in a launch."""

    coordinates: Tensor  # (d + 1, n) as they were given, and then the squared norms of `halves`
    halves: Tensor  # (strips, 2, n, width) float16 high and low halves of the centred coordinates
    n: int  # with the padding

    @classmethod
    def of(cls, x: Tensor, tiling: Tiling, origin: Tensor, scale: Tensor | float = 1.0) -> "Points":
        """Tensor cores see (x - origin) · scale, to 22 bits."""
        raw = tiling.padded(x)
        if not tiling.width:
            coordinates = raw.T.contiguous()
            return cls(coordinates, coordinates, len(raw))
        centred = tiling.padded(((x - origin) * scale).clamp_(-FURTHEST, FURTHEST))
        centred = torch.nn.functional.pad(centred, (0, -x.shape[1] % tiling.width))
        high = centred.half()
        low = (centred - high).half()
        norms = (high.float() + low).square_().sum(1)
        coordinates = torch.cat([raw.T, norms[None]]).contiguous()
        strips = torch.stack([high, low]).view(2, len(raw), -1, tiling.width)
        return cls(coordinates, strips.permute(2, 0, 1, 3).contiguous(), len(raw))


def central_point(x: Tensor) -> Tensor:
    """A median, since one absurd row would drag a mean far from all the others."""
    return x[:: 1 + len(x) // _ORIGIN_ROWS].median(0).values
