"""The size and the skew of the errors around a query, for the noise model and the quantiles.

The constants are arbitrary, but saved noise models were trained on them: a change is a new format.
"""

import torch
from torch import Tensor

from scalerfm_solvers._neighbours import Local
from scalerfm_solvers._shards import Rows

_NEAR_RANKS = 6  # over which one window's weight falls by e,
_WIDE_RANKS = 40  # and the other's
_EXTREME_RANKS = 24  # the neighbours whose least and greatest targets count


def local_error_features(local: Local, near: Rows, mean: Tensor) -> Tensor:
    """(n, 6): the logarithms of three sizes, a skew, and the two extremes."""
    present = (near.weight > 0).double()
    rank = torch.arange(near.y.shape[1], dtype=mean.dtype, device=mean.device)
    windows = torch.stack([(-rank / _NEAR_RANKS).exp(), (-rank / _WIDE_RANKS).exp()], 1)
    windows[0].fill_(1e-3)  # the first innovation shows only the distance from the prior mean
    counts = present @ windows + 1e-3
    sizes = (local.innovations.abs() @ windows + 1e-6) / counts

    deviation = (near.y - mean[:, None]) * present
    share = local.weights.abs() + 1e-12
    spread = (share * deviation.abs()).sum(1, keepdim=True) / share.sum(1, keepdim=True) + 1e-6
    standardised = deviation / spread
    skew = standardised.tanh() @ windows[:, 1:] / counts[:, 1:]
    extremes = torch.stack(standardised[:, :_EXTREME_RANKS].aminmax(dim=1), 1).asinh()
    return torch.cat([sizes.log(), spread.log(), skew, extremes], 1)


def tree_error_features(trees: Tensor, residuals: Tensor, local: Tensor) -> Tensor:
    """(n, 4): how far the trees are from the local GP, their neighbours' residuals, and their mean."""
    gap = trees - local
    return torch.stack(
        [(5 * gap).asinh(), (gap.abs() + 0.01).log(), (residuals.abs() + 0.01).log(), trees], 1
    )
