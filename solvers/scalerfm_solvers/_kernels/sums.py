"""A sum of kernels over one embedding, each with its own smoothness and its own scales.

    k(z, z') = Σ_c share_c · κ_c(|scales_c ∘ (z - z')|),    Σ_c share_c = 1

So k(z, z) is 1, as it is for each κ.
"""

from dataclasses import dataclass

from torch import Tensor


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
