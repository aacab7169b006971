"""What a back end provides: products with K = k(x, z) on one device, without holding K."""

from typing import Protocol

from torch import Tensor


class Backend(Protocol):
    """x is (n, d) and z is (m, d), of one dtype and at unit lengthscale, so K is (n, m).

    Sums are float64, and results come back to the device of x. Each method evaluates the kernel
    afresh, in O(n m d) time. A back end for cards inherits from `TorchProducts`, and overrides the
    methods that it can do faster.
    """

    def matrix(self, x: Tensor, z: Tensor) -> Tensor:
        """K itself, in the dtype of x, for blocks that are known to be small."""

    def matmul(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        """K v: (m, t) -> (n, t). Costs n m (d + t)."""

    def normal(self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        """K' diag(weight) (K v - y): (m,) -> (m,), with y and weight of shape (n,).

        This is one step on the normal equations of a Nyström regression.
        """

    def normal_of_several(
        self, x: Tensor, z: Tensor, v: Tensor, y: Tensor, weight: Tensor
    ) -> Tensor:
        """The same for several outputs: (m, t) -> (m, t), with y of shape (n, t)."""

    def gram(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        """K' diag(weight) K, of shape (m, m), wholly in float64. Costs n m²."""

    def gradient(self, x: Tensor, z: Tensor, v: Tensor) -> Tensor:
        """Σⱼ vⱼ ∇ₓ k(xᵢ, zⱼ): (m,) -> (n, d)."""
