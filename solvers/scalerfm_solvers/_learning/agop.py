"""The average gradient outer product (Radhakrishnan, Beaglehole, Pandit and Belkin, 2024)."""

import torch
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._shards import Rows, Shards, reduce_with


def agop(products: Products, shards: Shards[Rows], centres: Tensor, alpha: Tensor, centred: bool) -> Tensor:
    """The weighted mean of ∇f ∇f' over the rows, for f = Σⱼ αⱼ k(·, centreⱼ). One pass, O(n m d), to the host.

    With ``centred``, the mean gradient is removed first, which makes this the gradients' covariance.
    """
    dtype = centres.dtype if products.kernel == "laplace" else torch.float64

    def moments(rows: Rows, function: tuple[Tensor, Tensor]) -> Tensor:
        gradient = products.gradient(rows.x.to(dtype), *function)
        extended = torch.cat([gradient, torch.ones_like(rows.weight)[:, None]], 1)
        return extended.T * rows.weight @ extended

    sums = reduce_with(shards, (centres.to(dtype), alpha), moments).cpu()
    second, mean = sums[:-1, :-1] / sums[-1, -1], sums[-1, :-1] / sums[-1, -1]
    return second - torch.outer(mean, mean) if centred else second
