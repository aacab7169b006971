"""A sum of kernels over one embedding, each with its own smoothness and its own scales.

    k(z, z') = Σ_c share_c · κ_c(|scales_c ∘ (z - z')|),    Σ_c share_c = 1

So k(z, z) is 1, as it is for each κ.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from scalerfm_solvers._kernels.profiles import value

_WHOLE = torch.ones(1, dtype=torch.float64)


@dataclass(frozen=True)
class Component:
    """One term of the sum."""

    kernel: str
    scales: (
        Tensor  # (r,) float64 inverse lengthscales of the first r coordinates. It reads no others
    )
    share: Tensor  # () float64, of the prior variance

    def __call__(self, z: Tensor) -> Tensor:
        """(..., r) the coordinates in which this kernel has unit lengthscale, in z's precision."""
        return z[..., : len(self.scales)] * self.scales.to(z)


class KernelSum(NamedTuple):
    """The sum as a local GP's steps take it: each kernel reads columns of its own, side by side."""

    names: tuple[str, ...]
    widths: tuple[int, ...]
    shares: Tensor

    @classmethod
    def of(
        cls, name: str, components: Sequence[Component], offsets: Tensor
    ) -> tuple["KernelSum", Tensor]:
        """With those columns of the (q, k, d) offsets. Without components, it is the kernel ``name``."""
        if not components:
            return cls((name,), (offsets.shape[2],), _WHOLE), offsets
        names = tuple(each.kernel for each in components)
        widths = tuple(len(each.scales) for each in components)
        if len(components) == 1:
            return cls(names, widths, _WHOLE), components[0](offsets)
        shares = torch.stack([each.share for each in components])
        return cls(names, widths, shares), torch.cat([each(offsets) for each in components], 2)

    @property
    def is_sum(self) -> bool:
        return len(self.names) > 1

    def value(self, distances: Sequence[Tensor]) -> Tensor:
        """Entry by entry, from the distances in each kernel's columns."""
        first, *others = map(value, self.names, distances)
        if not others:
            return first
        shares = self.shares.detach()
        first.mul_(shares[0])
        for other, share in zip(others, shares[1:], strict=True):
            first.addcmul_(other, share)
        return first
