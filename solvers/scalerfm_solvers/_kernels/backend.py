"""What a back end provides: products with K = k(x, z), of shape (n, m), on one device, that never hold K."""

from typing import Protocol

from torch import Tensor


class Backend(Protocol):
    """x is (n, d) and z is (m, d), of one dtype. Sums are float64. Results come back to the device of x."""

    def matrix(self, x: Tensor, z: Tensor) -> Tensor:
        """K itself, in the dtype of x, for blocks that are known to be small."""

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        """K v: (m, t) -> (n, t)."""

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        """K' diag(weight) (K v - y): (m,) -> (m,)."""

    def gram(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        """K' diag(weight) K, of shape (m, m), wholly in float64. Costs n m²."""

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        """Σⱼ vⱼ ∇ₓ k(xᵢ, zⱼ): (m,) -> (n, d)."""
