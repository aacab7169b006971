"""The average gradient outer product (Radhakrishnan, Beaglehole, Pandit and Belkin, 2024)."""

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._shards import Rows, Shards, reduce_with


def agop(
    products: Products,
    shards: Shards[Rows],
    centres: Tensor,
    alpha: Tensor,
    centred: bool,
) -> Tensor:
    """(d, d) on the host: the weighted mean of ∇f ∇f' over the rows, for f = Σⱼ αⱼ k(·, centreⱼ).

    With ``centred``, the mean gradient is removed first, which makes this the gradients'
    covariance. One pass, at O(n m d + n d²). For α of shape (m, t), it is (t, d, d).
    """
    if alpha.ndim == 2:
        return torch.stack([agop(products, shards, centres, each, centred) for each in alpha.T])
    # A smooth kernel's coefficients are huge and cancel, which is more than float32 can carry.
    dtype = centres.dtype if products.kernel == "laplace" else torch.float64

    def moments(rows: Rows, function: tuple[Tensor, Tensor]) -> Tensor:
        """A column of ones makes one product give Σ w ∇f ∇f', Σ w ∇f and Σ w."""
        gradient = products.gradient(rows.x.to(dtype), *function)
        extended = torch.cat([gradient, torch.ones_like(rows.weight)[:, None]], 1)
        return extended.T * rows.weight @ extended

    sums = reduce_with(shards, (centres.to(dtype), alpha), moments).cpu()
    total_weight = sums[-1, -1]
    second_moment = sums[:-1, :-1] / total_weight
    mean = sums[-1, :-1] / total_weight
    return second_moment - torch.outer(mean, mean) if centred else second_moment
